"""How good are `ask`'s maps, and what do they cost? python benchmarks/words.py SECTION [VOC]

maps: for each pair of a photo and one of its two classes, the map of that word in "There is a
WORD.", against the mask; and the word's probability with the reddest 15% of the photo grey.
presence: whether a word's dependence tells a photo's two classes from the other eighteen.
cost: CPU seconds and peak memory on the sample photo, made square so that it gets the most tiles.
"""

import argparse
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from speed import header, row

import bicam
from bicam.asking.chat import Chat, log_probabilities
from bicam.asking.words import split
from bicam.datasets import Case, cases_of, open_dataset
from bicam.images import read_photo
from bicam.statistics import Ranking, interval

QUESTION, ANSWER = "What is in the photo?", "There is a {}."
WORDS = (
    *("airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("table", "dog", "horse", "motorcycle", "person", "plant", "sheep", "sofa", "train"),
    "television",
)
METHODS, REMOVED = ("bicam+", "tam"), 0.15


def last_words(model: bicam.Model, photo: Image.Image | None, words: list[str]) -> np.ndarray:
    """Each word's log-probability in the answer. Words of one token share a pass."""
    with model.frozen() as modules:
        chat = Chat(model, modules, photo, QUESTION)
        after = cache(lambda earlier: chat.logits([*earlier, 0]))
        found = []
        for word in words:
            tokens = chat.tokens_of(ANSWER.format(word))
            at = split(chat.tokenizer, tokens)[1][-1].tokens
            found.append(log_probabilities(after(tuple(tokens[: at.stop - 1]))[at], tokens[at]))
    return np.array([each.sum().item() for each in found])


def without_reddest(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    """Grey is zero after normalisation."""
    pixels = np.array(photo).reshape(-1, 3)
    pixels[heat.ravel().argsort()[-round(REMOVED * heat.size) :]] = 128
    return Image.fromarray(pixels.reshape(*heat.shape, 3))


def cell(values: list[float]) -> str:
    return "{:.3f} ±{:.3f}".format(*interval(values))


def maps(model: bicam.Model, cases: list[Case], removal: bool) -> None:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    random, small_words = np.random.default_rng(0), []
    for case in cases:
        photo, word = read_photo(case.samples[0].path), WORDS[case.target]
        target, rival, void = np.asarray(case.regions()).transpose(2, 0, 1)[:, None] > 0
        heats = {}
        for method in METHODS:
            options = {"answer": ANSWER.format(word), "words": -1, "method": method}
            result = bicam.ask(model, photo, QUESTION, **options)
            heats[method] = result.heatmap().numpy()
            for name, value in bicam.localization(result, target, rival, void=void).items():
                scores[method][name].append(value.item())
        small_words.append(result.answer.dependence[:3])
        noise = random.normal(size=(8, 8)).astype(np.float32)
        heats["random"] = result.geometry[0].project(noise)
        before = result.scores.item()
        for name, heat in heats.items() if removal else ():
            (after,) = last_words(model, without_reddest(photo, heat), [word])
            scores[name]["fall"].append(np.exp(before) - np.exp(after))
            scores[name]["log_fall"].append(before - after)
    ours, theirs = (scores[method] for method in METHODS)
    scores["Difference"] = {name: np.subtract(ours[name], theirs[name]) for name in theirs}
    names = ("pointing", "average_precision", "object_red", "fall", "log_fall")
    header(f"{len(cases)} pairs", *names)
    for method, found in scores.items():
        row(method, *(cell(found[name]) if name in found else "" for name in names))
    print("Median size of the dependence of There, is, a:", np.median(np.abs(small_words), 0))


def presence(model: bicam.Model, cases: list[Case]) -> None:
    samples = [case.samples[0] for case in cases[::2]]
    seen = np.array([last_words(model, read_photo(s.path), [*WORDS]) for s in samples])
    dependence = seen - last_words(model, None, [*WORDS])
    present = np.array([np.isin(range(len(WORDS)), sample.classes) for sample in samples])
    header("Object", "Words", "Median dependence", "At least doubled", "At least halved")
    for name, mask in (("Present", present), ("Absent", ~present)):
        own = dependence[mask]
        shares = (f"{(sign * own >= np.log(2)).mean():.0%}" for sign in (1, -1))
        row(name, len(own), f"{np.median(own):+.2f}", *shares)
    header("Figure", "AUROC")
    for name, figure in (("Dependence", dependence), ("Probability", seen)):
        row(name, f"{Ranking.of(figure.ravel(), present.ravel()).auroc:.3f}")


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def cost(model: bicam.Model, rounds: int) -> None:
    """A pass is the model's own forward on the question and the answer, with no gradient."""
    answer, times = "There is a cup of coffee.", defaultdict(list)
    for side in range(600, 601 + rounds):  # Each is a photo of a new size.
        photo = read_photo(bicam.SAMPLE).resize((side, side))
        with model.frozen() as modules:
            chat = Chat(model, modules, photo, QUESTION)
            times["pass"].append(cpu_seconds(partial(chat.logits, chat.tokens_of(answer))))
        ask = partial(bicam.ask, model, photo, QUESTION, answer=answer)
        times["first"].append(cpu_seconds(partial(ask, words="cup")))
        stamps: list[float] = []
        ask(words=[3, 4, 5], progress=lambda *_, at=stamps: at.append(time.process_time()))
        times["further"].append((stamps[-1] - stamps[-3]) / 2)
    one, first, further = (statistics.median(each[1:]) for each in times.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9
    header("Views", "Pass", "First word", "With the probe", "Each further word", "Peak memory")
    ratios = (f"{seconds / one:.2f}" for seconds in (first, times["first"][0], further))
    row(len(chat.views.boxes), f"{one:.1f} s", *ratios, f"{peak:.1f} GB")


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = bicam.load(options.model, dtype=options.dtype, device="cpu")
    model.processor.image_processor.do_image_splitting = options.tiles
    if options.section == "cost":
        return cost(model, options.rounds)
    cases = cases_of(open_dataset(options.voc, options.split, masks=True), slice(None))
    if options.section == "maps":
        return maps(model, cases[: options.pairs], options.removal)
    return presence(model, cases[: options.pairs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["maps", "presence", "cost"])
    parser.add_argument("voc", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tiles", action="store_true")
    parser.add_argument("--split", default="val")
    parser.add_argument("--pairs", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--removal", action=argparse.BooleanOptionalAction, default=True)
    main(parser.parse_args())
