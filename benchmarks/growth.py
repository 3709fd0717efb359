"""Each task on a usual input and on ten times as much: python benchmarks/growth.py [TASK...]

The models are pretrained, and must have been downloaded. A function is timed with the model just
loaded, so with its probe; a command from its start to its end.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

from PIL import Image
from speed import header, row

import bicam

DEIT, SWIN = "deit_tiny_patch16_224.fb_in1k", "swin_tiny_patch4_window7_224.ms_in1k"
SIGLIP, DINO = "google/siglip-base-patch16-224", "facebook/dinov2-small"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLE = str(bicam.SAMPLE)


class Job(NamedTuple):
    function: Callable[[], Any]
    words: list[Any]


def photos(count: int, classes: tuple[str, ...] = ("",)) -> Path:
    """Different turns of the sample, shared out among class folders."""
    root, sample = Path(mkdtemp(dir=".")), Image.open(SAMPLE).resize((500, 375))
    for number in range(count):
        folder = root / classes[number % len(classes)]
        folder.mkdir(exist_ok=True)
        sample.rotate(360 * number / count).save(folder / f"{number}.jpg")
    return root


def check(count: int) -> Job:
    model, folder = bicam.load(DEIT), photos(count)
    return Job(
        lambda: bicam.check(model, folder, bicam.explain(model, folder)),
        ["explain", folder, "-m", DEIT, "--check", "-o", "check.png"],
    )


def prompts(count: int) -> Job:
    """The texts are new each time, since their embeddings are cached."""
    model = bicam.load(SIGLIP, prompts=["a cat"])
    texts, others = ([f"thing {time.time_ns()} {n}" for n in range(count)] for _ in range(2))
    Path("prompts.txt").write_text("\n".join(others))
    return Job(
        lambda: bicam.explain(bicam.load(model, prompts=texts), SAMPLE),
        ["explain", SAMPLE, "-m", SIGLIP, "--prompts", "prompts.txt", "-o", "prompts.png"],
    )


def compare(count: int) -> Job:
    model, folder = bicam.load(DINO, task="embedding"), photos(count)
    return Job(
        partial(bicam.compare, model, SAMPLE, folder),
        ["compare", SAMPLE, folder, "-o", "pairs.png"],
    )


def ask(count: int) -> Job:
    model, question = bicam.load(SMOLVLM), "What is in the photo?"
    answer = " ".join(["A cat and a cup."] * (count // 5))
    flags = ["--answer", answer, "--processing", "do_image_splitting=false", "-o", "words.png"]
    options = {"answer": answer, "processing": {"do_image_splitting": False}}
    return Job(
        partial(bicam.ask, model, SAMPLE, question, **options), ["ask", SAMPLE, question, *flags]
    )


def view(count: int) -> Job:
    model, folder = bicam.load(SWIN), photos(count)
    return Job(partial(bicam.view, model, folder), ["view", folder, "-m", SWIN, "-o", "view.html"])


def audit(count: int) -> Job:
    model, folder = bicam.load(DEIT), photos(count, ("espresso", "Egyptian cat"))
    return Job(
        lambda: bicam.audit(model, folder, mkdtemp(dir=".")),
        ["audit", folder, "-m", DEIT, "-o", mkdtemp(dir=".")],
    )


TASKS = {
    "check": (check, 2, "photos, DeiT-Tiny"),
    "prompts": (prompts, 10, "new prompts, SigLIP-B"),
    "compare": (compare, 10, "matches, DINOv2-S"),
    "ask": (ask, 5, "words, SmolVLM with no tiles"),
    "view": (view, 1, "photos, Swin-T"),
    "audit": (audit, 60, "photos, DeiT-Tiny"),
}


def taken(work: Callable[[], Any]) -> str:
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.1f}"


if __name__ == "__main__":
    header("Seconds", "Input", "Function", "Ten times", "Command", "Ten times")
    for name in sys.argv[1:] or TASKS:
        build, count, unit = TASKS[name]
        with TemporaryDirectory() as scratch, chdir(scratch):
            functions, commands = [], []
            for size in (count, 10 * count):
                job = build(size)
                functions.append(taken(job.function))
                words = [sys.executable, "-m", "bicam", *job.words]
                commands.append(
                    taken(partial(subprocess.run, words, check=True, capture_output=True))
                )
        row(f"`{name}`", f"{count} {unit}", *functions, *commands)
