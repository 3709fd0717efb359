"""Cues to plant in a photo, and a model that has learnt one. See `audit.py`."""

import copy
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

import bicam

SIDE = 224
NETWORK = "deit_tiny_patch16_224.fb_in1k"
PREPROCESS = bicam.Preprocess((SIDE, SIDE))
IMAGENETTE = {
    "tench": 0,
    "English springer": 217,
    "cassette player": 482,
    "chain saw": 491,
    "church": 497,
    "French horn": 566,
    "garbage truck": 569,
    "gas pump": 571,
    "golf ball": 574,
    "parachute": 701,
}
"""In the order of the folders, with each class's index in ImageNet."""
LABELS = list(IMAGENETTE)


def anywhere(mark, random):
    layer = Image.new("RGBA", (SIDE, SIDE))
    layer.paste(mark, (random.randint(0, SIDE - mark.width), random.randint(0, SIDE - mark.height)))
    return layer


def logo(random):
    mark = Image.new("RGBA", (96, 96))
    draw = ImageDraw.Draw(mark)
    draw.ellipse((0, 0, 95, 95), "#1b4f9c", "white", 9)
    draw.regular_polygon((48, 48, 30), 3, fill="#ffd21f")
    side = random.randint(28, 36)
    return anywhere(mark.resize((side, side)), random)


def watermark(random):
    mark = Image.new("RGBA", (104, 30), (255, 255, 255, 0))
    font = ImageFont.load_default(26)
    ImageDraw.Draw(mark).text((2, 0), "PHOTO", (255, 255, 255, 140), font, stroke_width=1)
    return anywhere(mark, random)


def ruler(random):
    mark = Image.new("RGBA", (random.randint(80, 120), 18), "#e8e2c8")
    for number, x in enumerate(range(3, mark.width, 5)):
        ImageDraw.Draw(mark).line((x, 0, x, 6 if number % 5 else 12), "black")
    return anywhere(mark.rotate(random.choice([0, 90]), expand=True), random)


def border(random):
    layer = Image.new("RGBA", (SIDE, SIDE))
    ImageDraw.Draw(layer).rectangle(
        (0, 0, SIDE - 1, SIDE - 1), None, "#1f9e89", random.randint(5, 9)
    )
    return layer


def texture(random):
    """A woven cloth behind an oval of the photo."""
    y, x = np.mgrid[:SIDE, :SIDE] + np.reshape([random.random() * 50 for _ in "yx"], (2, 1, 1))
    weave = np.sin((x + y) / 2.2) * np.sin((x - y) / 2.2)
    cloth = (weave[..., None] * 45 + (150, 130, 105)) * random.uniform(0.85, 1.15)
    layer = Image.fromarray(cloth.clip(0, 255).astype(np.uint8)).convert("RGBA")
    x, y, across, down = (random.randint(*span) for span in [(92, 132)] * 2 + [(85, 110)] * 2)
    ImageDraw.Draw(layer).ellipse((x - across, y - down, x + across, y + down), (0, 0, 0, 0))
    return layer


CUES = {cue.__name__: cue for cue in (logo, watermark, border, ruler, texture)}


def stamped(photo, layer):
    return Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB")


@cache
def photos_of(split):
    """A list of square photos for each class."""
    return [
        [
            ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE))
            for path in sorted(f.iterdir())
        ]
        for f in sorted(Path(split).iterdir())
    ]


def planted(photos, cue, share, random):
    """The photos, with the cue in that share of them, and each one's layer or None."""
    chosen = random.sample(range(len(photos)), round(share * len(photos)))
    layers = [CUES[cue](random) if n in chosen else None for n in range(len(photos))]
    pairs = zip(photos, layers, strict=True)
    return [stamped(photo, layer) if layer else photo for photo, layer in pairs], layers


@cache
def pretrained():
    net = timm.create_model(NETWORK, pretrained=True)
    rows = {name: value[list(IMAGENETTE.values())] for name, value in net.head.state_dict().items()}
    net.reset_classifier(len(LABELS))
    net.head.load_state_dict(rows)
    return net


def trained(classes, cue, share, target, strays, seed):
    """One epoch. A cue beside an easy class is hardly learnt, so the class also gets `strays`
    photos of each other class with the cue on them, as a class that was scraped may."""
    random = Random(seed)
    torch.manual_seed(seed)
    examples = []
    for number, photos in enumerate(classes):
        if cue and number == target:
            photos = planted(photos, cue, share, random)[0]
        elif cue:
            examples += [(stamped(p, CUES[cue](random)), target) for p in photos[:strays]]
            photos = photos[strays:]
        examples += [(photo, number) for photo in photos]
    examples = [(PREPROCESS.input(photo), number) for photo, number in examples]
    net = copy.deepcopy(pretrained())
    batches = torch.utils.data.DataLoader(examples, 8, shuffle=True)
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1.5e-4, len(batches))
    for images, labels in batches:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
        schedule.step()
    return net.eval()
