"""How good are `compare`'s maps? python benchmarks/similarity.py IMAGENETTE VOC [--split train]

Removal: each of 100 photos is paired with its nearest neighbour, and the reddest quarter of each
is taken away in turn. Halves: a photo is put beside one of another class, and compared with
itself. Objects: a VOC photo of one class alone is compared with the nearest one of that class,
with the next one of that class, and with itself.
"""

import argparse
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from speed import header, row
from torch import Tensor, nn

import bicam
from bicam.datasets import Case, open_dataset
from bicam.methods import parse_method
from bicam.statistics import interval

PAIRS = 100


class ClassToken(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels).pooler_output


def grad_cam_maps(model: bicam.Model, pair: Tensor, embeddings: Tensor) -> Tensor:
    """pytorch-grad-cam on the last block's first norm, as its docs advise for a ViT."""
    from pytorch_grad_cam import GradCAM

    def on_grid(tokens: Tensor) -> Tensor:
        return tokens[:, 1:].mT.unflatten(2, (16, 16))

    layer = model.module.encoder.layer[-1].norm1
    with GradCAM(ClassToken(model.module), [layer], on_grid) as cam:
        targets = [partial(F.cosine_similarity, x2=other, dim=0) for other in embeddings.flip(0)]
        return F.adaptive_avg_pool2d(torch.from_numpy(cam(pair, targets)), 16)


def drop(model: bicam.Model, pair: Tensor, embeddings: Tensor, maps: Tensor) -> float:
    """How much the cosine falls without one image's reddest quarter, on average over the two."""
    shuffled = maps.flatten(1) + 1e-9 * torch.rand(2, maps[0].numel(), dtype=torch.float64)
    kept = (shuffled.argsort(1).argsort(1) < 0.75 * maps[0].numel()).view_as(maps)
    after = model.predict(pair * F.interpolate(kept[:, None].float(), pair.shape[2:]))
    before = F.cosine_similarity(*embeddings, dim=0)
    return float(before - F.cosine_similarity(after, embeddings.flip(0)).mean())


def cell(values: list[float]) -> str:
    return "{:.3f} ±{:.3f}".format(*interval(values))


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = bicam.load("facebook/dinov2-small", task="embedding")
    steps = model.require_preprocess()
    samples = open_dataset(options.imagenette, options.split).samples[:200]
    pixels = torch.stack([steps.apply(sample.path).input for sample in samples])
    embeddings = model.predict(pixels)
    alike = F.normalize(embeddings) @ F.normalize(embeddings).T
    pairs = list(enumerate(alike.fill_diagonal_(-1).argmax(1).tolist()))[:PAIRS]

    def removal(maps_of: object) -> list[float]:
        each = ((pixels[list(pair)], embeddings[list(pair)]) for pair in pairs)
        return [drop(model, x, e, maps_of(x, e)) for x, e in each]

    squares = [ImageOps.fit(steps.read(sample.path), (256, 256)) for sample in samples[: PAIRS + 1]]
    alone = [
        s
        for s in open_dataset(options.voc, options.split, masks=True).samples
        if len(s.classes) == 1
    ]
    alone.sort(key=lambda sample: sample.classes)
    shared = [(a, b) for a, b in pairwise(alone) if a.classes == b.classes][:PAIRS]
    found = F.normalize(model.predict([sample.path for sample in alone]))

    def nearest(sample: object) -> object:
        number = alone.index(sample)
        others = [i for i, s in enumerate(alone) if s.classes == sample.classes and i != number]
        return alone[others[int((found[others] @ found[number]).argmax())]]

    def is_red(result: bicam.Explanation, image: int, sample: object) -> bool:
        mask = np.asarray(Case((sample,), sample.classes[0]).regions())[..., 0] > 0
        return bool(result.heatmap(image).numpy()[mask].sum() > 0)

    titles = "Its half is the red one", f"Object red in {len(shared)} pairs: nearest, any, itself"
    header("Map", "Fall in the cosine", *titles)
    for method in options.methods:
        name, settings = parse_method(method)
        compare = partial(bicam.compare, model, method=name, **settings)
        halves = []
        for number, (own, other) in enumerate(pairwise(squares)):  # Neighbours differ in class.
            side = number % 2
            joined = Image.fromarray(np.hstack([other, own] if side else [own, other]))
            heat = compare(joined.resize((256, 256)), own).heatmap()
            sums = [half.sum() for half in heat.chunk(2, 1)]
            halves.append(bool(sums[side] > max(sums[1 - side], 0)))
        red = []
        for a, b in shared:
            shown = [a, nearest(a), a, b, a, a]
            result = compare(a.path, [sample.path for sample in shown[1::2]])
            red.append([is_red(result, image, sample) for image, sample in enumerate(shown)])
        objects = ", ".join(f"{share:.0%}" for share in np.reshape(red, (-1, 3, 2)).mean((0, 2)))
        falls = removal(lambda x, _, compare=compare: compare(*x).values[:, 0])
        row(f"`{method}`", cell(falls), f"{np.mean(halves):.0%}", objects)
    if options.baselines:
        row("pytorch-grad-cam", cell(removal(partial(grad_cam_maps, model))), "", "")
        row("Random", cell(removal(lambda *_: torch.rand(2, 16, 16))), "", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagenette")
    parser.add_argument("voc")
    parser.add_argument("--split", default="val")
    parser.add_argument("--methods", nargs="+", default=["bicam+", "bicam"])
    parser.add_argument("--baselines", action=argparse.BooleanOptionalAction, default=True)
    main(parser.parse_args())
