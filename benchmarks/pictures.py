"""Draw the documentation's pictures from public-domain photos.

python benchmarks/pictures.py [gallery] [prompts] [similarity] [check] [ask]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from skimage import data

import bicam
from bicam.drawing import Row, draw_maps
from bicam.explanation.plotting import panels

FOLDER = Path(__file__).parent.parent / "docs" / "images"
METHODS = ("rollout", "lrp", "agcam", "bicam", "bicam+")
MODELS = {
    "ViT-B": "google/vit-base-patch16-224",
    "DeiT-Tiny": "deit_tiny_patch16_224.fb_in1k",
    "Swin-T": "microsoft/swin-tiny-patch4-window7-224",
}


def two_by_two(*photos: np.ndarray) -> Image.Image:
    canvas = Image.new("RGB", (448, 448))
    for number, photo in enumerate(photos):
        tile = ImageOps.fit(Image.fromarray(photo), (224, 224))
        canvas.paste(tile, (224 * (number % 2), 224 * (number // 2)))
    return canvas


def four_objects() -> Image.Image:
    return two_by_two(data.chelsea(), data.coffee(), data.rocket(), data.astronaut())


def side_by_side(name: str, results: list[list[bicam.Explanation]]) -> None:
    rows = [Row(row[0].photos[0], "", [panels(r, named=True)[0] for r in row]) for row in results]
    draw_maps(rows).savefig(FOLDER / name, dpi=80, pil_kwargs={"quality": 85})


def gallery() -> None:
    models = {title: bicam.load(name) for title, name in MODELS.items()}
    vit, four = models["ViT-B"], four_objects()
    bicam.explain(vit, bicam.SAMPLE, top=2).plot().savefig(
        FOLDER / "sample.jpg", pil_kwargs={"quality": 90}
    )
    cases = [
        (data.coffee(), "espresso"),
        (bicam.SAMPLE, "espresso"),
        (bicam.SAMPLE, "Egyptian cat"),
    ]
    cases += [(four, target) for target in ("espresso", "Egyptian cat", "space shuttle")]
    side_by_side(
        "methods.jpg",
        [[bicam.explain(vit, p, target=t, method=m) for m in METHODS] for p, t in cases],
    )

    squashed = [
        bicam.load(
            m, preprocess=bicam.Preprocess((224, 224), mean=m.preprocess.mean, std=m.preprocess.std)
        )
        for m in models.values()
    ]
    rows = [
        Row(
            results[0].photos[0],
            "",
            [
                panels(r)[0]._replace(subtitle=title)
                for r, title in zip(results, MODELS, strict=True)
            ],
        )
        for target in ("espresso", "Egyptian cat")
        for results in [
            [bicam.explain(m, bicam.SAMPLE, target=target, method="bicam") for m in squashed]
        ]
    ]
    draw_maps(rows).savefig(FOLDER / "models.jpg", dpi=90, pil_kwargs={"quality": 85})


def prompts() -> None:
    texts = ["a cat", "an espresso", "an astronaut"]
    model = bicam.load("google/siglip-base-patch16-224", prompts=texts)
    figure = bicam.explain(model, four_objects(), classes="all").plot()
    figure.savefig(FOLDER / "prompts.jpg", dpi=90, pil_kwargs={"quality": 85})


def similarity() -> None:
    match = two_by_two(data.brick(), data.grass(), data.gravel(), data.chelsea()[:, ::-1])
    result = bicam.compare("facebook/dinov2-small", four_objects(), match)
    result.plot().savefig(FOLDER / "similarity.jpg", dpi=90, pil_kwargs={"quality": 85})


def check() -> None:
    model = bicam.load("google/vit-base-patch16-224")
    figure = bicam.check(model, bicam.SAMPLE, bicam.explain(model, bicam.SAMPLE)).plot()
    figure.savefig(FOLDER / "check.jpg", dpi=90, pil_kwargs={"quality": 85})


def ask() -> None:
    model = bicam.load("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="bfloat16")
    options = {"words": ["cat", "cup", "spoon", "dog"], "processing": {"do_image_splitting": False}}
    answer = "There is a cat, a cup, a spoon and a dog."
    result = bicam.ask(model, bicam.SAMPLE, "What is in the photo?", answer=answer, **options)
    result.plot().savefig(FOLDER / "ask.jpg", dpi=90, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    for draw in (gallery, prompts, similarity, check, ask):
        if draw.__name__ in sys.argv or len(sys.argv) == 1:
            draw()
