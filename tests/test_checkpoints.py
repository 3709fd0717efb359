"""Weights as training scripts, `save_pretrained` and PEFT write them."""

import argparse
import collections
import copy
import json
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as tf
import zoo
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from zoo import assert_same

import bicam
from bicam.models.registry import unwrap

INPUTS = torch.randn(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
SQUARES = INPUTS[..., :32]


def vit(seed=1, classes=3, **options):
    return zoo.lively(zoo.timm_vit(num_classes=classes, **options), seed)


def hf_vit(seed=1, names=("a", "b", "c"), family="ViT"):
    config = zoo.hf(family).config
    config.id2label = dict(enumerate(names))
    return zoo.lively(tf.AutoModelForImageClassification.from_config(config), seed)


def prefixed(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def assert_is(model, module, inputs=INPUTS):
    assert_same(model.predict(inputs), zoo.logits(module, inputs).detach())


@pytest.fixture
def reload(tmp_path):
    def call(saved, base=None, **options):
        torch.save(saved, tmp_path / "last.ckpt")
        return bicam.load(base or zoo.timm_vit(), weights=tmp_path / "last.ckpt", **options)

    return call


class HyperParameters(dict):
    def __setstate__(self, state):
        raise AssertionError("the file's code ran")


def test_what_lies_beside_the_weights_is_passed_over(reload):
    tuned, settings = vit(), HyperParameters(rate=0.1)
    settings.note = "kept as state"
    extras = {
        "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu")),
        "best": np.float64(0.9),
        "random": (np.random.default_rng(0), np.random.get_state()),
        "hyper_parameters": settings,
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "optimizer": torch.optim.Adam(tuned.parameters()).state_dict(),
        "step": torch.tensor(3),
        "discriminator": nn.Linear(2, 2).state_dict(),
    }
    extras["itself"] = extras
    assert_is(reload({"net": tuned.state_dict(), **extras}), tuned)


def test_the_format_before_torch_1_6_loads_once_it_is_converted_as_the_error_says(tmp_path):
    saved = {"model": vit().state_dict(), "args": argparse.Namespace(rate=0.1)}
    torch.save(saved, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(bicam.BicamError, match=r"before 1\.6"):
        bicam.load(zoo.timm_vit(), weights=tmp_path / "w.pth")
    torch.save(torch.load(tmp_path / "w.pth", weights_only=False), tmp_path / "new.pth")
    assert_is(bicam.load(zoo.timm_vit(), weights=tmp_path / "new.pth"), vit())


def test_a_compiled_model_is_unwrapped_and_so_is_its_checkpoint(reload):
    """Both rest on names that are private to torch."""
    module = vit()
    compiled = torch.compile(module)
    assert unwrap(compiled) is module
    assert_is(reload(compiled.state_dict()), module)


def test_a_pickled_module_is_refused(reload):
    with pytest.raises(bicam.BicamError, match="pickled code"):
        reload({"model": nn.Linear(2, 2)})


LEVELS = st.lists(st.sampled_from(["model", "net", "module", "_orig_mod", "head", "0"]), max_size=3)


@given(nesting=LEVELS, prefix=LEVELS)
def test_any_nesting_and_prefix(tmp_path_factory, nesting, prefix):
    path, tuned = tmp_path_factory.getbasetemp() / "nested.pt", vit(depth=1)
    saved = prefixed("".join(f"{level}." for level in prefix), tuned)
    for level in nesting:
        saved = {level: saved, "epoch": 3}
    torch.save(saved, path)
    assert_is(bicam.load(zoo.timm_vit(depth=1), weights=path), tuned)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_buffers_of_losses_and_metrics_are_passed_over(reload, prefix):
    scoring = {"criterion.weight": torch.ones(3), "val_f1.confmat": torch.ones(3, 3)}
    assert_is(reload({"state_dict": prefixed(prefix, vit()) | scoring}), vit())


def test_a_layer_is_never_passed_over(reload):
    with pytest.raises(bicam.BicamError, match=r"unexpected \(norm_pre"):
        reload(vit(pre_norm=True).state_dict() | {"patch_embed.proj.bias": torch.ones(24)})
    saved = prefixed("backbone.", vit()) | prefixed("top.", nn.Linear(3, 2))
    with pytest.raises(bicam.BicamError, match=r"outside this architecture \(top.weight"):
        reload(saved)
    assert_is(reload(saved, weights_key="backbone"), vit())
    with pytest.raises(bicam.BicamError, match="another shape"):
        reload(vit(mlp_ratio=2).state_dict())


@pytest.mark.parametrize(
    ("layout", "plain", "average"),
    [
        (lambda a, b: {"model": a.state_dict(), "model_ema": b.state_dict()}, "model", "model_ema"),
        (
            lambda a, b: {"state_dict": a.state_dict(), "state_dict_ema": prefixed("module.", b)},
            "state_dict",
            "state_dict_ema",
        ),
        (lambda a, b: {"net": a.state_dict(), "ema": {"module": b.state_dict()}}, "net", "ema"),
        (lambda a, b: {"state_dict": prefixed("net.", a) | prefixed("ema.", b)}, "net", "ema"),
        (
            lambda a, b: a.state_dict() | prefixed("ema.", torch.optim.swa_utils.AveragedModel(b)),
            ".",
            "ema",
        ),
    ],
)
def test_plain_and_averaged_weights_need_a_choice(reload, layout, plain, average):
    saved = layout(vit(1), vit(2))
    with pytest.raises(bicam.BicamError, match=f"several sets.*{plain}.*{average}.*weights_key"):
        reload(saved)
    assert_is(reload(saved, weights_key=plain), vit(1))
    assert_is(reload(saved, weights_key=average), vit(2))
    with pytest.raises(bicam.BicamError, match=f"must be one of.*{average}"):
        reload(saved, weights_key="best")
    assert_is(reload(layout(vit(1), vit(1))), vit(1))


def test_the_command_takes_the_choice(command, photo):
    torch.save({"model": vit(classes=7).state_dict(), "ema": vit(0, 7).state_dict()}, "w.pt")
    assert "--weights-key" in command("explain", photo, "--weights", "w.pt")[2]
    words = ("explain", photo, "--json", "--weights", "w.pt", "--weights-key", "ema")
    top = json.loads(command(*words)[1])["images"][0]["top"][0]
    expected = bicam.explain(zoo.small_model(), photo).logits.softmax(1).max()
    assert top["probability"] == pytest.approx(float(expected), abs=1e-5)


class TwoHeads(nn.Module):
    def __init__(self, backbone, classes):
        super().__init__()
        self.first, self.second = nn.Linear(24, classes), nn.Linear(24, classes)
        self.backbone = backbone

    def forward(self, inputs):
        features = self.backbone(inputs)
        features = getattr(features, "pooler_output", features)
        return self.first(features) + self.second(features)


@pytest.mark.parametrize(
    "build",
    [
        lambda count: zoo.timm_vit("deit_tiny_distilled_patch16_224", num_classes=count),
        lambda count: nn.Sequential(
            zoo.timm_vit("deit_tiny_distilled_patch16_224", num_classes=count)
        ),
        lambda count: TwoHeads(zoo.timm_vit(num_classes=0), count),
    ],
)
def test_every_head_takes_its_size(reload, build):
    base, tuned = build(7).double(), zoo.lively(build(4))
    before = copy.deepcopy(base.state_dict())
    assert_is(reload(tuned.state_dict(), base), tuned)
    assert all(torch.equal(before[key], tensor) for key, tensor in base.state_dict().items())


def test_a_backbone_gains_a_head_and_a_wrapper_takes_its_networks_file(reload):
    assert_is(reload(vit().state_dict(), zoo.timm_vit(num_classes=0)), vit())
    assert_is(reload(vit().state_dict(), nn.Sequential(zoo.timm_vit())), vit())


@pytest.mark.parametrize("family", ["hf-deit-teacher", "hf-swinv2", "hf-beit-sdpa", "hf-clip"])
def test_save_pretraineds_file_fits_a_module_and_a_folder(tmp_path, family):
    tuned, inputs = zoo.build(family)
    tuned.save_pretrained(tmp_path / "tuned")
    base = zoo.lively(copy.deepcopy(tuned), seed=5)
    base.save_pretrained(tmp_path / "base")
    for source in (base, tmp_path / "base"):
        assert_is(bicam.load(source, weights=tmp_path / "tuned/model.safetensors"), tuned, inputs)


def test_a_transformers_backbone_in_a_users_module_takes_the_keys_of_its_files(tmp_path, reload):
    tuned = zoo.lively(TwoHeads(zoo.hf("ViT", head="Model"), 3))
    tuned.backbone.save_pretrained(tmp_path)
    saved = {f"backbone.{k}": v for k, v in load_file(tmp_path / "model.safetensors").items()}
    saved |= prefixed("first.", tuned.first) | prefixed("second.", tuned.second)
    assert_is(reload(saved, TwoHeads(zoo.hf("ViT", head="Model"), 7)), tuned, SQUARES)
    del saved[min(key for key in saved if "query" in key)]
    with pytest.raises(bicam.BicamError, match="1 missing"):
        reload(saved, TwoHeads(zoo.hf("ViT", head="Model"), 7))


def test_a_folder_of_shards_brings_its_labels_and_processor(tmp_path):
    hf_vit().save_pretrained(tmp_path, max_shard_size="20KB")
    tf.ViTImageProcessor(size=32, image_mean=[0.25] * 3).save_pretrained(tmp_path)
    base = hf_vit(2, zoo.NAMES)
    model = bicam.load(base, weights=tmp_path)
    assert_is(model, hf_vit(), SQUARES)
    assert model.labels == ("a", "b", "c")
    assert model.preprocess.mean == pytest.approx([0.25] * 3)
    assert bicam.load(base).labels == tuple(zoo.NAMES)


def lora(module, folder, targets, head=None):
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=head)
    wrapped = peft.get_peft_model(module, config).eval()
    for weight in wrapped.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    wrapped.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the hub.
    return wrapped


@pytest.mark.parametrize("has_head", [True, False])
def test_a_peft_folder_as_the_model_or_as_weights(tmp_path, has_head):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    (hf_vit(names=zoo.NAMES) if has_head else hf_vit().vit).save_pretrained(base)
    module = tf.ViTForImageClassification.from_pretrained(
        base, num_labels=4, ignore_mismatched_sizes=True
    )
    tuned = lora(module, adapter, "all-linear", ["classifier"])
    tf.ViTImageProcessor(size=32).save_pretrained(adapter)
    for model in (bicam.load(adapter), bicam.load(base, weights=adapter)):
        assert_is(model, tuned, SQUARES)
        assert model.labels is None
        assert bicam.explain(model, bicam.SAMPLE).logits.shape == (1, 4)


def test_an_adapter_made_with_transformers_4(tmp_path):
    tuned = lora(hf_vit(), tmp_path, r".*\.(q_proj|query)")
    path = tmp_path / "adapter_model.safetensors"
    old = {
        re.sub(r"vit\.layers(.*)q_proj", r"vit.encoder.layer\1attention.query", key): tensor.clone()
        for key, tensor in load_file(path).items()
    }
    path.unlink()
    save_file(old, path)
    peft.LoraConfig(r=2, target_modules=["query"]).save_pretrained(tmp_path)
    assert_is(bicam.load(hf_vit(), weights=tmp_path), tuned, SQUARES)


def test_an_adapter_without_a_head_keeps_the_labels_or_is_refused(tmp_path):
    hf_vit().save_pretrained(tmp_path / "base")
    module = tf.ViTForImageClassification.from_pretrained(tmp_path / "base")
    tuned = lora(module, tmp_path / "adapter", "all-linear")
    model = bicam.load(tmp_path / "adapter")
    assert_is(model, tuned, SQUARES)
    assert model.labels == ("a", "b", "c")
    hf_vit().vit.save_pretrained(tmp_path / "base")
    with pytest.raises(bicam.BicamError, match="no classification head"):
        bicam.load(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_for_timm(tmp_path):
    base = vit(classes=7)
    module = copy.deepcopy(base)
    module.reset_classifier(3)
    tuned = lora(module, tmp_path, ["qkv"], ["head"])
    assert_is(bicam.load(base, weights=tmp_path / "adapter_model.safetensors"), tuned)
    assert_is(bicam.load(base), vit(classes=7))
    with pytest.raises(bicam.BicamError, match="does not name its base"):
        bicam.load(tmp_path)
    with pytest.raises(bicam.BicamError, match="missing"):
        bicam.load(vit(depth=4), weights=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "zoo:small_model"}, "unknown model"),
        ({"megatron_config": {"a": 1}, "megatron_core": "zoo"}, "code to be imported"),
    ],
)
def test_an_adapters_config_names_no_code(tmp_path, change, message):
    lora(vit(), tmp_path, ["qkv"])
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(bicam.BicamError, match=message):
        bicam.load(tmp_path)
