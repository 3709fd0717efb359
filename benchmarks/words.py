"""How good are `ask`'s maps, and what do they cost? python benchmarks/words.py SECTION [VOC]

maps: for each pair of a photo and one of its two classes, the map of that word in "There is a WORD
in the photo.", against the mask; and the word's probability with the reddest 15% of the photo grey.
presence: whether a word's dependence tells a photo's two classes from the other eighteen, and
from the plausible ones among those, which the model gives a probability of at least 0.2%.
cost: CPU seconds and peak memory on the sample photo, made square so that it gets the most tiles.
"""

import argparse
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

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

QUESTION, ANSWER = "What is in the photo?", "There is a {} in the photo."
PLACE = 3
"""The class word's number in the answer."""
WORDS = (
    *("airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("table", "dog", "horse", "motorcycle", "person", "plant", "sheep", "sofa", "train"),
    "television",
)
REMOVED, PLAUSIBLE = 0.15, 0.002


def class_words(model: bicam.Model, photo: Image.Image | None, words: list[str]) -> np.ndarray:
    """Each word's log-probability in the answer. Words share a pass where they can."""
    with model.frozen() as modules:
        chat = Chat(model, modules, photo, QUESTION)
        answers = [chat.tokens_of(ANSWER.format(word)) for word in words]
        places = [split(chat.tokenizer, tokens)[1][PLACE].tokens for tokens in answers]
        found, after = np.zeros(len(words)), {}
        for number in np.argsort([-at.stop for at in places]):
            at = places[number]
            tokens = tuple(answers[number][: at.stop])
            if tokens[:-1] not in after:
                logits = chat.logits(tokens)
                after |= {tokens[:length]: logits for length in range(len(tokens))}
            found[number] = log_probabilities(after[tokens[:-1]][at], tokens[at]).sum()
    return found


def without_reddest(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    """Grey is zero after normalisation."""
    pixels = np.array(photo).reshape(-1, 3)
    pixels[heat.ravel().argsort()[-round(REMOVED * heat.size) :]] = 128
    return Image.fromarray(pixels.reshape(*heat.shape, 3))


def cell(values: list[float]) -> str:
    return "{:.3f} ±{:.3f}".format(*interval(values))


def maps(model: bicam.Model, cases: list[Case], methods: list[str], removal: bool) -> None:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    random, dependence = np.random.default_rng(0), []

    def note_fall(name: str, before: float, after: float) -> None:
        scores[name]["fall"].append(np.exp(before) - np.exp(after))
        scores[name]["log_fall"].append(before - after)

    for pair in zip(cases[::2], cases[1::2], strict=True):
        photo, words = read_photo(pair[0].samples[0].path), [WORDS[case.target] for case in pair]
        befores = []
        for case, word in zip(pair, words, strict=True):
            target, rival, void = np.asarray(case.regions()).transpose(2, 0, 1)[:, None] > 0
            for method in methods:
                options = {"answer": ANSWER.format(word), "words": PLACE, "method": method}
                result = bicam.ask(model, photo, QUESTION, **options)
                for name, value in bicam.localization(result, target, rival, void=void).items():
                    scores[method][name].append(value.item())
                if removal:
                    left = without_reddest(photo, result.heatmap().numpy())
                    note_fall(method, result.scores.item(), class_words(model, left, [word])[0])
            befores.append(result.scores.item())
            dependence.append(result.answer.dependence)
        if removal:
            noise = result.geometry[0].project(random.normal(size=(8, 8)))
            afters = class_words(model, without_reddest(photo, noise), words)
            for before, after in zip(befores, afters, strict=True):
                note_fall("Random", before, after)
        print(len(dependence), end=" ", file=sys.stderr, flush=True)
    if len(methods) == 2:
        ours, theirs = (scores[method] for method in methods)
        scores["Difference"] = {name: np.subtract(ours[name], theirs[name]) for name in theirs}
    names = ("pointing", "average_precision", "object_red", "fall", "log_fall")
    header(f"{len(cases)} pairs", *names)
    for method, found in scores.items():
        row(method, *(cell(found[name]) if name in found else "" for name in names))
    header("Word", *ANSWER.format("WORD").rstrip(".").split())
    row("Median size of its dependence", *(f"{d:.2f}" for d in np.median(np.abs(dependence), 0)))


def presence(model: bicam.Model, cases: list[Case]) -> None:
    samples = [case.samples[0] for case in cases[::2]]
    seen = np.array([class_words(model, read_photo(s.path), [*WORDS]) for s in samples])
    dependence = seen - class_words(model, None, [*WORDS])
    present = np.array([np.isin(range(len(WORDS)), sample.classes) for sample in samples])
    header("Object", "Words", "Median dependence", "At least doubled", "At least halved")
    plausible = ~present & (seen >= np.log(PLAUSIBLE))
    for name, mask in (("Present", present), ("Absent", ~present), ("Plausible", plausible)):
        own = dependence[mask]
        shares = (f"{(sign * own >= np.log(2)).mean():.0%}" for sign in (1, -1))
        row(name, len(own), f"{np.median(own):+.2f}", *shares)
    header("AUROC of", "Present against absent", "Against plausible")
    for name, figure in (("Dependence", dependence), ("Probability", seen)):
        masks = (np.ones_like(present), present | plausible)
        row(name, *(f"{Ranking.of(figure[mask], present[mask]).auroc:.3f}" for mask in masks))


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def cost(model: bicam.Model, rounds: int) -> None:
    """A pass is the model's own forward on the question and the answer, with no gradient.

    Each round's photo has a new size. The first round also probes the model.
    """
    answer, sample = "There is a cup of coffee.", read_photo(bicam.SAMPLE)
    with model.frozen() as modules:  # To warm up.
        Chat(model, modules, sample, QUESTION, {"do_image_splitting": False}).logits([0])
    header("Views", "Pass", "First word", "Each further word", "Peak memory")
    for side in range(600, 600 + rounds):
        photo = sample.resize((side, side))
        with model.frozen() as modules:
            chat = Chat(model, modules, photo, QUESTION)
            one = cpu_seconds(partial(chat.logits, chat.tokens_of(answer)))
        stamps: list[float] = []
        ask = partial(bicam.ask, model, photo, QUESTION, answer=answer, words=["cup", "coffee"])
        both = cpu_seconds(
            partial(ask, progress=lambda *_, at=stamps: at.append(time.process_time()))
        )
        further = stamps[-1] - stamps[-2]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9
        ratios = (f"{seconds / one:.2f}" for seconds in (both - further, further))
        row(len(chat.views.boxes), f"{one:.1f} s", *ratios, f"{peak:.1f} GB")


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = bicam.load(options.model, dtype=options.dtype, device="cpu")
    model.processor.image_processor.do_image_splitting = options.tiles
    if options.section == "cost":
        return cost(model, options.rounds)
    cases = cases_of(open_dataset(options.voc, options.split, masks=True), slice(None))
    if options.section == "maps":
        return maps(model, cases[: options.pairs], options.methods, options.removal)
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
    parser.add_argument("--methods", nargs="+", default=["bicam+", "tam"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--removal", action=argparse.BooleanOptionalAction, default=True)
    main(parser.parse_args())
