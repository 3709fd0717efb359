"""What `audit` costs, as Markdown tables: python benchmarks/audit_cost.py IMAGENETTE [SECTION...]

Times are CPU time. The photos are random crops of Imagenette's, saved as JPEG files.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, mkdtemp

import timm
import torch
from audit_cues import LABELS, PREPROCESS, SIDE, photos_of, pretrained
from speed import header, megabytes, row

import bicam


def crops(data: Path, scratch: str, count: int, side: int) -> list[Path]:
    """They take turns among the ten classes."""
    classes, folder, random = photos_of(data / "train"), Path(mkdtemp(dir=scratch)), Random(0)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        size = random.randint(SIDE * 2 // 3, SIDE)
        left, top = (random.randint(0, SIDE - size) for _ in "xy")
        photo = random.choice(classes[number % len(classes)])
        photo.resize((side, side), box=(left, top, left + size, top + size)).save(path)
    time.sleep(2)  # Newer files are read twice.
    return paths


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def ratio(data: Path, scratch: str) -> None:
    """A scan comes before the audit and one after it, in case the machine's speed drifts."""
    model = bicam.load(pretrained(), preprocess=PREPROCESS, labels=LABELS)
    paths = crops(data, scratch, 2000, SIDE)
    bicam.audit(model, paths[:8], mkdtemp(dir=scratch))
    times, folders = {bicam.scan: [], bicam.audit: []}, {}
    for side in (bicam.scan, bicam.audit, bicam.scan):
        folders[side] = mkdtemp(dir=scratch)
        times[side].append(cpu_seconds(partial(side, model, paths, folders[side])))
    again = [cpu_seconds(partial(bicam.audit, model, paths, folders[bicam.audit]))]
    header("DeiT-Tiny, 2,000 photos in ten classes", "Seconds", "Against the scan")
    scan = sum(times[bicam.scan]) / 2
    for title, each in zip(("scan", "audit", "audit again"), (*times.values(), again), strict=True):
        row(title, ", ".join(f"{t:.0f}" for t in each), f"{sum(each) / len(each) / scan:.2f}")


def tiny(classes: int, paths: list[Path]) -> bicam.Model:
    """Two random layers with DeiT-Tiny's tokens, under a head that uses all its classes alike."""
    torch.manual_seed(0)
    shape = {"img_size": 112, "patch_size": 8, "depth": 2, "mlp_ratio": 0.5, "num_classes": 0}
    net = timm.create_model("deit_tiny_patch16_224", **shape)
    preprocess = bicam.Preprocess((112, 112))
    features = bicam.load(net, preprocess=preprocess, task="regression").predict(paths[:1000])
    _, spreads, axes = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    directions = torch.nn.functional.normalize(torch.randn(classes, 32), dim=1)
    net.reset_classifier(classes)
    net.head.weight.data = 100 * directions / spreads[:32] @ axes[:32]
    net.head.bias.data = -net.head.weight.data @ features.mean(0)
    return bicam.load(net, preprocess=preprocess)


def growth(data: Path, scratch: str) -> None:
    paths = crops(data, scratch, 20_000, 112)
    header("Photos", "Classes", "Seconds", "Peak MB", "Folder, MB", "Page, MB", "Findings")
    models = {classes: tiny(classes, paths) for classes in (10, 1000)}
    for count, classes in ((2000, 10), (10_000, 10), (20_000, 10), (20_000, 1000)):
        bicam.audit(models[classes], paths[:64], mkdtemp(dir=scratch))
        row(f"{count:,}", f"{classes:,}", *measured(models[classes], paths[:count], scratch))


def measured(model: bicam.Model, paths: list[Path], scratch: str) -> list[str]:
    folder, results, start = Path(mkdtemp(dir=scratch)), [], time.process_time()
    peak = megabytes(lambda: results.append(bicam.audit(model, paths, folder)))
    seconds, (result,) = time.process_time() - start, results
    stored = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
    page = result.page.stat().st_size / 1e6
    return [f"{seconds:.0f}", f"{peak:.0f}", f"{stored:.0f}", f"{page:.1f}", len(result.findings)]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for section in sys.argv[2:] or ("ratio", "growth"):
            globals()[section](Path(sys.argv[1]), scratch)
