import math
import shutil
from functools import partial
from itertools import product

import numpy as np
import plain
import pytest
import torch
import zoo
from layouts import make_voc
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook
from zoo import assert_same

import bicam
from bicam.explanation import model_structure
from bicam.images import Inputs
from bicam.models.identity import identify
from bicam.tracing import MaskedPass
from bicam.training.shapley import masked_logits, random_masks, shapley_kernel

SQUARE = bicam.Preprocess((32, 32), mean=(0.5,) * 3, std=(0.25,) * 3)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Grey noise with one red or blue quarter."""
    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for number in range(80):
        pixels, (y, x) = (
            random.integers(126, 130, (32, 32, 3), dtype=np.uint8),
            16 * random.integers(0, 2, 2),
        )
        pixels[y : y + 16, x : x + 16, 2 * (number % 2)] = 255
        (folder := root / ("red", "blue")[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return root


def backbone(**options):
    return bicam.load(zoo.lively(zoo.timm_vit(img_size=32, **options)), preprocess=SQUARE)


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: zoo.timm_vit("deit_tiny_distilled_patch16_224", img_size=32),
        lambda: zoo.hf("Dinov2"),
        lambda: zoo.hf("Swin"),
    ],
)
def test_a_trained_head_opens_with_load_and_has_learnt(build, finetune, colours, tmp_path):
    model = bicam.load(
        zoo.lively(build()),
        preprocess=bicam.Preprocess((64, 64)) if "Swin" in type(build()).__name__ else SQUARE,
    )
    before = identify(model).fields
    report = bicam.train(
        "head", model, colours, tmp_path, finetune=finetune, epochs=2 if finetune else None
    )
    paths = sorted(colours.rglob("*.png"))
    labels = bicam.explain(tmp_path, paths).labels
    assert report["accuracy"] >= 0.8
    assert (
        np.mean([label == [path.parent.name] for label, path in zip(labels, paths, strict=True)])
        >= 0.8
    )
    assert (report["train_photos"], report["held_out_photos"], identify(model).fields) == (
        64,
        16,
        before,
    )


def test_the_reported_accuracy_is_the_saved_models_on_the_held_out_photos(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data" / "train").parent
    shutil.copytree(colours, data / "val")
    for path in sorted(data.glob("val/red/*"))[:12]:  # So that it differs from training's.
        path.rename(data / "val/blue" / path.name)
    report = bicam.train("head", backbone(), data, tmp_path / "model")
    paths = sorted(data.glob("val/*/*"))
    labels = bicam.explain(tmp_path / "model", paths).labels
    right = [label == [path.parent.name] for label, path in zip(labels, paths, strict=True)]
    assert 0.6 < report["accuracy"] == pytest.approx(np.mean(right))
    assert report["accuracy"] < 0.9


def test_the_learning_rate_warms_up_and_then_follows_a_cosine(colours, tmp_path):
    rates = []
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        bicam.train("head", backbone(), colours, tmp_path, epochs=5, learning_rate=0.1)
    cosine = [0.05 * (1 + math.cos(math.pi * step / 20)) for step in range(20)]
    assert rates == pytest.approx([cosine[0] / 2, *cosine[1:]])


def test_hiding_patches_keeps_the_models_own_boolean_mask():
    seen = torch.ones(17, 17, dtype=torch.bool)
    seen[:, 9:] = False
    net, inputs = backbone().module, torch.randn(2, 3, 32, 32)
    for block in net.blocks:
        block.attn.forward = partial(lambda own, x, **_: own(x, attn_mask=seen), block.attn.forward)
    structure = model_structure(bicam.load(net), Inputs(inputs), "bicam")
    with torch.no_grad():
        nothing_hidden = MaskedPass(structure, torch.ones(2, 16, dtype=torch.bool))
        assert_same(nothing_hidden.run(lambda: net(inputs)), net(inputs))


def test_a_broken_photo_is_left_out_and_an_unsavable_model_refused_at_once(folders, tmp_path):
    (folders / "eel" / "empty.png").touch()
    assert (
        "empty.png"
        in bicam.train("head", backbone(), folders, tmp_path / "a", epochs=1)["failed"][0]
    )
    with pytest.raises(bicam.BicamError, match="could not be saved"):
        bicam.train(
            "head", backbone(act_layer=torch.nn.SiLU), folders, tmp_path / "b", progress=pytest.fail
        )


def test_the_command_fits_a_multi_label_head_and_keeps_what_exists(command, tmp_path):
    words = "train", "head", "--data", make_voc(tmp_path / "voc"), "-o", "out"
    status, out, _ = command(*words)
    assert (status, "mAP" in out, bicam.load("out").task) == (0, True, "multi-label")
    assert "not empty" in command(*words)[2]


@pytest.mark.parametrize("kind", ["tscam", "shapley"])
def test_a_stopped_training_ends_where_an_unbroken_one_does(kind, colours, tmp_path):
    steps = []

    def stop(done, total, stage):
        if (done, total) == (6, 8):
            raise KeyboardInterrupt

    bicam.train(kind, backbone(), colours, tmp_path / "whole", epochs=2)
    with pytest.raises(KeyboardInterrupt):
        bicam.train(kind, backbone(), colours, tmp_path / "broken", epochs=2, progress=stop)
    bicam.train(
        kind,
        backbone(),
        colours,
        tmp_path / "broken",
        epochs=2,
        progress=lambda *a: steps.append(a),
    )
    assert next(done for done, total, _ in steps if total == 8) == 5
    broken, whole = (identify(bicam.load(tmp_path / name)).fields for name in ("broken", "whole"))
    assert broken == whole


def test_tscam_matches_its_formula(colours, tmp_path):
    assert bicam.train("tscam", backbone(), colours, tmp_path, learning_rate=1e-3)["accuracy"] > 0.9
    network, image = bicam.load(tmp_path).module, torch.randn(3, 32, 32)
    run = plain.HandViT(network.backbone, image)
    patches = network.backbone.norm(run.layers[-1].result)[1:].T.reshape(1, 24, 4, 4)
    semantic = network.head(patches)[0].detach()
    result = bicam.explain(tmp_path, image, classes="all", method="tscam")
    assert_same(result.logits[0], semantic.mean((1, 2)))
    assert_same(
        result.values[0],
        semantic * plain.on_grid(sum(n.A[:, 0].mean(0) for n in run.layers), image),
    )


def test_mask_sizes_follow_the_shapley_kernel():
    torch.manual_seed(0)
    masks = random_masks(shapley_kernel(4), 20_000)
    assert masks.sum(1).bincount(minlength=5) / 20_000 == pytest.approx(
        [0, 4 / 11, 3 / 11, 4 / 11, 0], abs=0.015
    )
    assert masks.float().mean(0) == pytest.approx([0.5] * 4, abs=0.015)


def test_vit_shapley_approaches_the_exact_values_on_four_patches(colours, tmp_path):
    bicam.train(
        "shapley",
        backbone(patch_size=16, depth=2),
        colours,
        tmp_path,
        epochs=10,
        learning_rate=1e-3,
    )
    model, paths = bicam.load(tmp_path), sorted(colours.rglob("*.png"))[2::5]
    inputs = torch.stack([SQUARE.normalise(SQUARE.pixels(Image.open(path))[0]) for path in paths])
    surrogate = model.module.surrogate

    def value(shown):
        tokens = surrogate._pos_embed(surrogate.patch_embed(inputs))[:, [True, *map(bool, shown)]]
        return surrogate.head(surrogate.norm(surrogate.blocks(tokens))[:, 0]).softmax(1).detach()

    worth = {shown: value(shown) for shown in product((0, 1), repeat=4)}
    hidden = masked_logits(
        model.module, inputs, torch.tensor([[True, False, False, True]] * len(paths))
    )
    assert_same(hidden.softmax(1).detach(), worth[1, 0, 0, 1])
    exact = torch.zeros(len(paths), 2, 4)
    for shown, patch in product(worth, range(4)):
        if not shown[patch]:
            gain = worth[(*shown[:patch], 1, *shown[patch + 1 :])] - worth[shown]
            exact[..., patch] += gain / (4 * math.comb(3, sum(shown)))
    values = bicam.explain(model, paths, classes="all", method="vit-shapley").values.flatten(2)
    assert_same(values.sum(2), worth[1, 1, 1, 1] - worth[0, 0, 0, 0])
    assert (values - exact).norm() < 0.15 * (exact - exact.mean(2, keepdim=True)).norm()
