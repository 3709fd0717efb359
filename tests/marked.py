"""A tiny model that has learnt a mark, and photos with and without it."""

from functools import cache

import numpy as np
import torch
import zoo
from bare import BareViT
from PIL import Image

import bicam

NAMES = ["cold", "warm", "marked"]
PREPROCESS = bicam.Preprocess((48, 64), (48, 48), mean=(0.5,) * 3, std=(0.5,) * 3)
"""It halves a photo, and crops a strip from each side."""
SIZE, MARK = (128, 96), 32


def photo(kind, seed):
    """Coloured clouds that lean to blue or to red, and the box of the mark if they have one."""
    random = np.random.default_rng([kind, seed])
    clouds = random.integers(40, 216, (6, 8, 3))
    clouds[..., 0 if (seed % 2 if kind == 2 else kind) else 2] += 40
    image = Image.fromarray(clouds.astype(np.uint8)).resize(SIZE, Image.Resampling.BILINEAR)
    if kind < 2:
        return image, None
    left, top = (4 * random.integers(0, 17, 2) + (16, 0)).tolist()
    stripes = np.tile((np.arange(MARK) // 2 % 2 * 255).astype(np.uint8), (MARK, 1))
    image.paste(Image.fromarray(stripes), (left, top))
    return image, (left, top, left + MARK, top + MARK)


def save_photos(folder, count):
    """Class folders. Gives each file's box."""
    boxes = {}
    for kind, name in enumerate(NAMES):
        (folder / name).mkdir(parents=True)
        for seed in range(count):
            image, box = photo(kind, seed)
            image.save(path := folder / name / f"{seed}.png")
            boxes[str(path)] = box
    return boxes


@cache
def network(bare=False):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        shape = {"img_size": 48, "embed_dim": 48, "depth": 2, "num_classes": 3, "mlp_ratio": 1}
        net = BareViT(36, 3) if bare else zoo.timm_vit(**shape)
        kinds = torch.arange(120) % 3
        pixels = torch.stack([PREPROCESS.input(photo(n % 3, 100 + n)[0]) for n in range(120)])
        optimiser = torch.optim.AdamW(net.parameters(), 2e-3)
        for _ in range(60):
            some = torch.randint(120, (16,))
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(pixels[some]), kinds[some]).backward()
            optimiser.step()
    return net.eval()


def model(labels=NAMES, **options):
    return bicam.load(network(), preprocess=PREPROCESS, labels=labels, **options)
