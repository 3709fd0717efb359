"""Our attacks beside those of torchattacks: python benchmarks/attack_strength.py FOLDER

torchattacks pins old libraries, so install it with `pip install --no-deps torchattacks`.
"""

import sys

import torch
import torchattacks
from speed import header, row
from torchvision.transforms import Normalize

import bicam
from bicam.adversarial.attacking import perturb
from bicam.adversarial.attacks import margin, to_8_bit
from bicam.images import Inputs, find_images

model = bicam.load("deit_tiny_patch16_224.fb_in1k", device="cpu")
steps = model.require_preprocess()
pixels = torch.stack([steps.pixels(steps.read(path))[0] for path in find_images(sys.argv[1])[:8]])
network = (
    torch.nn.Sequential(Normalize(steps.mean, steps.std), model.module).eval().requires_grad_(False)
)
labels = network(pixels / 255).argmax(1)
truth = torch.nn.functional.one_hot(labels, 1000).bool()
theirs = {
    "pgd": torchattacks.PGD(network, eps=2 / 255, alpha=0.5 / 255, steps=10),
    "mi-fgsm": torchattacks.MIFGSM(network, eps=2 / 255, alpha=0.2 / 255, steps=10),
    "cw": torchattacks.CW(network, c=1, steps=50, lr=0.01),
}
torch.manual_seed(0)
header("Attack", "By", "Fooled, of 8", "Mean logit margin", "Mean L2 change")
for kind, attack in theirs.items():
    ours = perturb(model, kind, Inputs(pixels), truth, 2, None, list(range(8))) / 255
    for name, found in (
        ("bicam", ours),
        ("torchattacks", to_8_bit(attack(pixels / 255, labels)).detach()),
    ):
        lead, change = margin(network(found), truth), (found - pixels / 255).flatten(1).norm(dim=1)
        row(kind, name, int((lead < 0).sum()), f"{lead.mean():.1f}", f"{change.mean():.2f}")
