"""Large inputs and whole commands, as Markdown tables: python benchmarks/scale.py [SECTION...]"""

import copy
import io
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest import mock

import timm
import torch
from PIL import Image
from speed import header, megabytes, row, seconds

import bicam
from bicam.cli import run
from bicam.scanning.job import Scanning


def jpegs(scratch: str, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    folder = Path(mkdtemp(dir=scratch))
    Image.open(bicam.SAMPLE).resize(size).save(folder / "0.jpg", quality=90)
    for number in range(1, count):
        (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")
    return folder


def scan(scratch: str) -> None:
    header("Scan", "Result")
    model = bicam.load(timm.create_model("vit_base_patch16_224"))
    folder, inputs = jpegs(scratch, 64), torch.randn(64, 3, 224, 224)
    bicam.explain(model, inputs[:8])
    sides = {"scan": lambda: bicam.scan(model, folder, mkdtemp(dir=scratch))}
    times = seconds(sides | {"explain": partial(bicam.explain, model, inputs)}, 1, warm=False)
    row(
        "ViT-B, 64 JPEG files to Parquet, against `explain` on tensors",
        f"{times['explain'] / times['scan']:.0%} of its speed",
    )
    small = bicam.load(timm.create_model("deit_tiny_patch16_224", depth=1))
    bicam.scan(small, folder, mkdtemp(dir=scratch))
    for count in (400, 4000):
        peak = megabytes(partial(bicam.scan, small, jpegs(scratch, count), mkdtemp(dir=scratch)))
        row(f"Peak memory, {count} files, on a one-layer ViT", f"{peak:.0f} MB")


def resume(scratch: str, count: int = 20_000) -> None:
    """The rows hold noise, as explaining them all would take hours."""
    header(f"`scan` again: {count:,} JPEG files in 1,000 classes, ViT-B", "Seconds", "CPU seconds")
    model = bicam.load(timm.create_model("vit_base_patch16_224"))
    names = [f"class {number}" for number in range(1000)]
    model = bicam.load(model, labels=names)
    photo, root = (jpegs(scratch, 1) / "0.jpg").read_bytes(), Path(mkdtemp(dir=scratch))
    for number in range(count):
        path = root / "photos" / names[number % 1000] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo + str(number).encode())
    time.sleep(2)  # Newer files are read again by the next scan.
    first = next(bicam.scan(model, jpegs(scratch, 1), root / "one").rows())
    copied = {name: first[name] for name in ("predicted_class", "geometry")}

    def noise(_, decoded: list) -> list[dict]:
        sizes = {"logits": (1000,), "map": (14, 14), "true_map": (14, 14)}
        drawn = [
            {name: torch.randn(size).tolist() for name, size in sizes.items()} for _ in decoded
        ]
        return [
            copied | row | {"true_class": true} for row, true in zip(drawn, decoded, strict=True)
        ]

    with mock.patch.multiple(Scanning, read=lambda _, item: item.truth, process=noise):
        bicam.scan(model, root / "photos", root / "run")

    @contextmanager
    def timed(title: str) -> Iterator[None]:
        start, cpu = time.perf_counter(), time.process_time()
        yield
        row(title, f"{time.perf_counter() - start:.1f}", f"{time.process_time() - cpu:.1f}")

    for title, name in (("Unchanged", "photos"), ("Moved", "moved")):
        (root / "photos").rename(root / name)
        model = copy.deepcopy(model)  # As a new process has it: not yet traced.
        with timed(title):
            again = bicam.scan(model, root / name, root / "run")
        assert again.reused == count
    with timed("Its summary"):
        again.summary()


def saving(scratch: str, count: int = 765) -> None:
    header(f"`bicam explain -c all -o FILE.safetensors`, {count} photos", "File, MB", "Peak MB")
    model = bicam.load(timm.create_model("deit_tiny_patch16_224", depth=1))
    folder, file = jpegs(scratch, count, (224, 168)), Path(scratch, "all.safetensors")

    def command(photos: Path) -> None:
        loaded = mock.patch("bicam.cli.options.ModelFlags.load", return_value=model)
        with loaded, redirect_stdout(io.StringIO()):
            assert run(["explain", str(photos), "-c", "all", "-o", str(file)]) == 0

    command(folder / "0.jpg")
    peak = megabytes(partial(command, folder))
    row("One-layer ViT, above the loaded model", f"{file.stat().st_size / 1e6:.0f}", f"{peak:.0f}")


def models(scratch: str) -> None:
    header("`bicam+`, one image", "Forward, ms", "Forward passes", "Peak MB")
    for title, name, side, classes in (
        ("ViT-B, 384 pixels", "vit_base_patch16_384", 384, 1000),
        ("DINOv2-S, 518 pixels", "vit_small_patch14_dinov2", 518, 1000),
        ("ViT-L", "vit_large_patch16_224", 224, 1000),
        ("ViT-B, all of 21,843 classes", "vit_base_patch16_224", 224, 21_843),
    ):
        model, image = (
            bicam.load(timm.create_model(name, num_classes=classes)),
            torch.randn(1, 3, side, side),
        )
        explain = partial(bicam.explain, model, image, classes="all" if classes > 1000 else None)
        times = seconds({"forward": partial(model.predict, image), "explain": explain}, 3)
        row(
            title,
            f"{1000 * times['forward']:.0f}",
            f"{times['explain'] / times['forward']:.2f}",
            f"{megabytes(explain):.0f}",
        )


BARE = """
import sys, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

name = "google/vit-base-patch16-224"
model = AutoModelForImageClassification.from_pretrained(name)
inputs = AutoImageProcessor.from_pretrained(name)(Image.open(sys.argv[1]), return_tensors="pt")
with torch.no_grad():
    print(model.config.id2label[model(**inputs).logits.argmax().item()])
"""


def bare(scratch: str) -> None:
    header("One photo", "A script that only predicts, seconds", "`bicam explain`", "Ratio")
    photo = jpegs(scratch, 1) / "0.jpg"
    start = partial(subprocess.run, cwd=scratch, check=True, capture_output=True)
    sides = {
        "bare": partial(start, [sys.executable, "-c", BARE, photo]),
        "ours": partial(start, [sys.executable, "-m", "bicam", "explain", photo]),
    }
    plain, ours = seconds(sides, 5).values()
    row("ViT-B", f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.2f}")


def commands(scratch: str) -> None:
    """With start-up, on the default model, which must have been downloaded."""
    header("Command", "Seconds")
    small, large = (jpegs(scratch, 1, size) / "0.jpg" for size in ((500, 375), (8000, 6000)))
    for title, words in {
        "`bicam explain`, one photo": ["explain", small],
        "`bicam explain`, 48 megapixels": ["explain", large],
        "`bicam explain`, 16 photos": ["explain", jpegs(scratch, 16)],
        "`bicam explain --method flow`": ["explain", small, "--method", "flow"],
        "`bicam view`, one photo": ["view", small],
        "`bicam view`, 48 megapixels": ["view", large],
        "`bicam scan`, 16 photos": ["scan", jpegs(scratch, 16), "-o", "run"],
        "`bicam attack`, 48 megapixels": ["attack", large],
    }.items():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "bicam", *words], cwd=scratch, check=True, capture_output=True
        )
        row(title, f"{time.perf_counter() - start:.1f}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for section in sys.argv[1:] or ("scan", "resume", "saving", "models", "bare", "commands"):
            globals()[section](scratch)
