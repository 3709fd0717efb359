"""Draw the documentation's pictures from public-domain photos.

python benchmarks/pictures.py [gallery] [prompts] [similarity] [check] [ask] [questions]
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageOps
from skimage import data
from torchvision import datasets, transforms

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


def save_crops(folder: Path, count: int) -> None:
    """Crops of the same photos in three classes: upright, upside down, and upright with a ring."""
    photos = [
        Image.fromarray(p) for p in (data.chelsea(), data.coffee(), data.rocket(), data.astronaut())
    ]
    crop = transforms.RandomResizedCrop(224, (0.4, 1))
    for name in ("upright", "upside down", "ringed"):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            photo = crop(photos[number % 4]).rotate(180 if name == "upside down" else 0)
            if name == "ringed":
                x, y = random.randrange(176), random.randrange(176)
                ImageDraw.Draw(photo).ellipse((x, y, x + 48, y + 48), outline="lime", width=9)
            photo.save(folder / name / f"{number}.png")


def shortcut(scratch: Path) -> Image.Image:
    """Four examples of an audit's first finding, on a model that was trained on those crops."""
    random.seed(0)
    torch.manual_seed(0)
    save_crops(scratch / "train", 120)
    save_crops(scratch / "val", 24)
    steps = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    train = datasets.ImageFolder(scratch / "train", steps)
    net = timm.create_model(MODELS["DeiT-Tiny"], pretrained=True, num_classes=3)
    optimiser = torch.optim.AdamW(net.parameters(), lr=1e-4)
    for images, labels in torch.utils.data.DataLoader(train, batch_size=12, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
    model = bicam.load(net, preprocess=steps, labels=train.classes)
    finding = bicam.audit(model, scratch / "val", scratch / "audit").findings[0]
    by_photo = {int(Path(example.path).stem) % 4: example for example in finding.examples[::-1]}
    tiles = []
    for example in by_photo.values():
        tile = Image.open(example.path)
        ImageDraw.Draw(tile).rectangle(example.box, outline="red", width=6)
        tiles.append(np.asarray(tile))
    return two_by_two(*tiles)


def questions() -> None:
    """The README's five squares."""
    four, model = four_objects(), bicam.load(MODELS["ViT-B"])
    texts = bicam.load("google/siglip-base-patch16-224", prompts=["an astronaut", "a cat"])
    pair = bicam.compare("facebook/dinov2-small", four, Image.fromarray(data.chelsea()[:, ::-1]))
    writer = bicam.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    answer = "There is a cat, a cup and a rocket."
    options = {"words": ["rocket"], "processing": {"do_image_splitting": False}}
    words = bicam.ask(writer, four, "What is in the photo?", answer=answer, **options)
    with TemporaryDirectory() as scratch:
        pictures = {
            "class": bicam.explain(model, four, target="espresso").overlay(),
            "prompt": bicam.explain(texts, four, target="an astronaut").overlay(),
            "match": pair.overlay(),
            "word": words.overlay(index=words.labels[0].index("rocket")),
            "dataset": shortcut(Path(scratch)),
        }
    for name, picture in pictures.items():
        picture.resize((288, 288)).save(FOLDER / f"why-{name}.jpg", quality=88)


if __name__ == "__main__":
    for draw in (gallery, prompts, similarity, check, ask, questions):
        if draw.__name__ in sys.argv or len(sys.argv) == 1:
            draw()
