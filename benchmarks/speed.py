"""Time and memory, as Markdown tables: python benchmarks/speed.py [SECTION...]

The sides of a comparison take turns in one process, after a warm-up, on preprocessed tensors,
and the median counts. Weights are random, since they do not change these times.
"""

import argparse
import ctypes
import gc
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers as tf
from torch import nn
from usual import eager_copy, grad_cam, usual

import bicam
from bicam.adversarial.calibration import Scale
from bicam.methods import parse_method
from bicam.models.networks import TsCam, VitShapley

Sides = dict[str, Callable[[], Any]]
VIT_B = {
    "timm": lambda: timm.create_model("vit_base_patch16_224"),
    "transformers": lambda: tf.ViTForImageClassification(tf.ViTConfig(num_labels=1000)),
}
POOLED = {
    "ViT-B, mean-pooled": lambda: timm.create_model("vit_base_patch16_224", global_pool="avg"),
    "Swin-T, timm": lambda: timm.create_model("swin_tiny_patch4_window7_224"),
    "Swin-T, transformers": lambda: tf.SwinForImageClassification(tf.SwinConfig(num_labels=1000)),
}
OWN = {
    "ViT-B on `nn.TransformerEncoder`": lambda: OwnViT(),
    "PVTv2-B2, the fine map": lambda: timm.create_model("pvt_v2_b2"),
    "CaiT-XXS24, the fine map": lambda: timm.create_model("cait_xxs24_224"),
}
MEASURED = {
    "ViT-B": VIT_B["timm"],
    "DeiT-Tiny": lambda: timm.create_model("deit_tiny_patch16_224"),
    "Swin-T": POOLED["Swin-T, timm"],
    "DINOv2-S with a head": lambda: tf.Dinov2ForImageClassification(
        tf.Dinov2Config(hidden_size=384, num_attention_heads=6, num_labels=20)
    ),
}
OURS = ("bicam", "bicam+")
BASELINES = (
    "bicam+:thorough",
    "attention",
    "rollout",
    "cdam",
    "gradcam",
    "legrad",
    "agcam",
    "libragrad",
    "reslrp",
    "lrp",
)


class OwnViT(nn.Module):
    """ViT-B as a tutorial writes it."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 768, 16, 16)
        self.start = nn.Parameter(torch.randn(1, 197, 768))
        layer = nn.TransformerEncoderLayer(
            768, 12, 3072, activation="gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 1000))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        tokens = nn.functional.pad(self.patches(pixels).flatten(2).mT, (0, 0, 1, 0))
        return self.head(self.blocks(tokens + self.start)[:, 0])


def seconds(sides: Sides, rounds: int, warm: bool = True) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + warm):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[warm:]) for name, each in times.items()}


@torch.no_grad()
def predict(module: nn.Module, inputs: torch.Tensor) -> list[Any]:
    return [module(batch) for batch in inputs.split(256)]


def megabytes(side: Callable[[], Any]) -> float:
    """The peak above what is held already: on the GPU, or of the process on Linux."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        side()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
            * 1024e-6
        )

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    side()
    return status("VmHWM") - before


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def setup(
        self, build: Any, batch: int, methods: Any = OURS, **question: Any
    ) -> tuple[Any, Any, Sides]:
        torch.manual_seed(0)
        model = bicam.load(build().eval(), device=self.options.device, dtype=self.options.dtype)
        inputs = model.place(torch.randn(batch, 3, 224, 224))
        sides: Sides = {"forward": torch.no_grad()(partial(model.module, inputs))}
        for method in methods:
            name, settings = parse_method(method)
            sides[method] = partial(
                bicam.explain, model, inputs, method=name, **question, **settings
            )
        return model.module, inputs, sides

    def compare(self, title: str, sides: Sides, batch: int = 1) -> None:
        times = seconds(sides, max(3, self.options.rounds // batch))
        forward = times.pop("forward")
        row(title, f"{1000 * forward / batch:.3g}", *(f"{t / forward:.2f}" for t in times.values()))

    def passes(self) -> None:
        header(
            "One class, in forward passes",
            "Forward, ms per image",
            *OURS,
            "Usual",
            "pytorch-grad-cam",
        )
        for library, build in VIT_B.items():
            for batch in self.options.batches:
                module, inputs, sides = self.setup(build, batch)
                sides["usual"] = partial(usual, "bicam", eager_copy(module), inputs)
                sides["grad-cam"] = partial(grad_cam(module), inputs, None)
                self.compare(f"ViT-B, {library}, batch {batch}", sides, batch)

    def throughput(self) -> None:
        header("Images a second", "Forward", *OURS)
        for library, build in VIT_B.items():
            for count in (256, 2560):
                module, inputs, sides = self.setup(build, count)
                sides["forward"] = partial(predict, module, inputs)
                rates = (f"{count / taken:.0f}" for taken in seconds(sides, 5).values())
                row(f"ViT-B, {library}, {count} images", *rates)

    def others(self) -> None:
        header("One image, in forward passes", "Forward, ms", *OURS)
        for library, build in VIT_B.items():
            self.compare(f"ViT-B, {library}, 1000 classes", self.setup(build, 1, classes="all")[2])
        for title, build in ({"DeiT-Tiny": MEASURED["DeiT-Tiny"]} | POOLED | OWN).items():
            self.compare(title, self.setup(build, 1)[2])

    def report(self) -> None:
        header("A report with all 1000 classes", "Forward, ms", "Forward passes")
        for title in ("Swin-T, timm", "Swin-T, transformers"):
            module, inputs, sides = self.setup(POOLED[title], 1, ())
            times = seconds(sides | {"view": partial(bicam.view, module, inputs)}, 3)
            row(title, f"{1000 * times['forward']:.3g}", f"{times['view'] / times['forward']:.0f}")

    def encoders(self) -> None:
        """These two are pretrained, for the tokenizer. The text tower is cut to one layer."""
        place = {"device": self.options.device, "dtype": self.options.dtype}
        header("In passes of the image tower", "Forward, ms", "bicam+")
        siglip = tf.AutoModel.from_pretrained("google/siglip-base-patch16-224")
        del siglip.text_model.encoder.layers[1:]
        for count in (1, 1000):
            model = bicam.load(siglip, prompts=[f"thing {n}" for n in range(count)], **place)
            inputs = model.place(torch.randn(2, 3, 224, 224))
            sides = {
                "forward": torch.no_grad()(partial(model.module.model.vision_model, inputs[:1])),
                "bicam+": partial(bicam.explain, model, inputs[:1], classes="all"),
            }
            self.compare(f"SigLIP-B, {count} of {count} prompts", sides)
        model = bicam.load("facebook/dinov2-small", task="embedding", **place)
        sides = {
            "forward": torch.no_grad()(partial(model.module, inputs[:1])),
            "bicam+": partial(bicam.compare, model, *inputs),
        }
        self.compare("DINOv2-S, a pair", sides)

    def memory(self) -> None:
        header("Peak above the weights, MB", *OURS, "Usual")
        for library, build in VIT_B.items():
            for title, batch, question in (
                ("1000 classes", 1, {"classes": "all"}),
                ("batch 32", 32, {}),
            ):
                module, inputs, sides = self.setup(build, batch, **question)
                bicam.explain(module, inputs[:1], **question)
                ours = [f"{megabytes(sides[method]):.0f}" for method in OURS]
                theirs = partial(usual, "bicam", eager_copy(module), inputs)
                row(
                    f"ViT-B, {library}, {title}",
                    *ours,
                    "" if question else f"{megabytes(theirs):.0f}",
                )

    def methods(self) -> None:
        header("ViT-B, one image", "ms", "Forward passes", "Peak MB", "Usual, forward passes")
        slow = ("beyond-intuition",)
        module, inputs, sides = self.setup(VIT_B["timm"], 1, (*OURS, *BASELINES, *slow))
        eager = eager_copy(module)
        sides |= {
            f"usual {m}": partial(usual, m, eager, inputs) for m in ("bicam", "rollout", "agcam")
        }
        times = seconds({name: side for name, side in sides.items() if name not in slow}, 5)
        for method in (*OURS, *BASELINES, *slow):
            start, peak = time.perf_counter(), megabytes(sides[method])
            taken = times.get(method) or time.perf_counter() - start
            plain = (
                f"{times[key] / times['forward']:.2f}"
                if (key := f"usual {method}") in times
                else ""
            )
            row(
                f"`{method}`",
                f"{1000 * taken:.0f}",
                f"{taken / times['forward']:.2f}",
                f"{peak:.0f}",
                plain,
            )

    def thorough(self) -> None:
        header("In forward passes", "Forward, ms", "bicam+", "Thorough", "Each further class")
        for title, build in MEASURED.items():
            sides = self.setup(build, 1, ("bicam+", "bicam+:thorough"))[2]
            sides["three"] = partial(sides["bicam+:thorough"], top=3)
            forward, plus, one, three = seconds(sides, self.options.rounds).values()
            ratios = (f"{taken / forward:.2f}" for taken in (plus, one, (three - one) / 2))
            row(title, f"{1000 * forward:.3g}", *ratios)

    def tools(self) -> None:
        header("ViT-B, in forward passes", "Forward, ms per image", "Tool")
        module, inputs, sides = self.setup(VIT_B["timm"], 8, ())
        detector = bicam.Detector(
            bicam.load(module), 0, Scale(torch.zeros(2), torch.ones(2)), 0, 0.05, {}
        )
        self.compare("Detector, batch 8", sides | {"tool": partial(detector.score, inputs)}, 8)
        maps = torch.rand(1, 14, 14)  # Four steps on two curves, and their two ends, are 8 passes.
        curves = partial(bicam.faithfulness, module, inputs[:1], maps, steps=4)
        self.compare("Faithfulness, per pass that it needs", sides | {"tool": curves}, 8)

    def trained(self) -> None:
        header("DeiT-Tiny, batch 8", "ms per image")
        sides = {}
        for method, network in (
            ("bicam", None),
            ("bicam+", None),
            ("tscam", TsCam),
            ("vit-shapley", VitShapley),
        ):
            module = timm.create_model("deit_tiny_patch16_224", num_classes=10)
            module = network(module, 192, 10, [14, 14]) if network else module
            sides[method] = self.setup(lambda module=module: module, 8, [method])[2][method]
        for method, taken in seconds(sides, 7).items():
            row(f"`{method}`", f"{1000 * taken / 8:.0f}")

    def startup(self) -> None:
        header("Command", "Seconds")
        run = partial(
            subprocess.run,
            [sys.executable, "-m", "bicam", "--help"],
            capture_output=True,
            check=True,
        )
        row("`bicam --help`", f"{seconds({'help': run}, 9)['help']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        default=[
            "passes",
            "others",
            "report",
            "encoders",
            "memory",
            "methods",
            "thorough",
            "tools",
            "trained",
            "startup",
        ],
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    for section in options.sections:
        getattr(Bench(options), section)()
