import copy
import importlib
import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers as tf
import zoo
from conftest import noise_photo
from safetensors.torch import save_file
from torchvision.models import ViT_B_16_Weights
from zoo import assert_same

import bicam
from bicam.cli.options import ModelFlags
from bicam.errors import import_extra
from bicam.labels import Labels, imagenet


def test_a_transformers_folder_brings_its_labels_and_preprocessing(tmp_path):
    module = zoo.lively(zoo.hf("ViT", id2label=dict(enumerate(zoo.NAMES))))
    processor = tf.ViTImageProcessor(size={"height": 32, "width": 32})
    module.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    result = bicam.explain(tmp_path, noise_photo(), target="Kitty")
    assert result.labels == [["cat, kitty"]]
    assert_same(
        result.logits, module(**processor(noise_photo(), return_tensors="pt")).logits.detach(), 2e-2
    )


def test_a_transformers_backbone_is_not_given_a_random_head(tmp_path):
    zoo.hf("Dinov2", head="Model").save_pretrained(tmp_path)
    with pytest.raises(bicam.BicamError, match="bicam train head"):
        bicam.load(tmp_path)


@pytest.mark.parametrize("form", ["state_dict", "save_pretrained"])
def test_transformers_weights_size_the_head(form, tmp_path):
    zoo.hf("ViT").save_pretrained(tmp_path / "base")
    tuned, inputs = zoo.build("hf-vit-sdpa")
    tuned.classifier = torch.nn.Linear(24, 3)
    tuned.save_pretrained(tmp_path)
    if form == "state_dict":
        save_file(tuned.state_dict(), tmp_path / "model.safetensors")
    model = bicam.load(tmp_path / "base", weights=tmp_path / "model.safetensors")
    assert_same(model.predict(inputs), tuned(inputs).logits.detach())


def test_timm_weights_size_the_head_and_drop_imagenets_names(tmp_path):
    tuned = timm.create_model("test_vit", num_classes=3).eval()
    torch.save({"state_dict": torch.nn.DataParallel(tuned).state_dict()}, tmp_path / "w.pt")
    model, inputs = (
        bicam.load("timm/test_vit", weights=tmp_path / "w.pt"),
        torch.randn(1, 3, 160, 160),
    )
    assert model.labels is None
    assert_same(model.predict(inputs), tuned(inputs).detach())
    with pytest.raises(bicam.BicamError, match="do not fit"):
        bicam.load("test_vit2", weights=tmp_path / "w.pt")


def test_a_torchvision_name_takes_weights(tmp_path):
    from torchvision.models import swin_t

    tuned, inputs = swin_t(num_classes=2).eval(), torch.randn(1, 3, 64, 64)
    torch.save(tuned.state_dict(), tmp_path / "w.pth")
    model = bicam.load("torchvision/swin_t", weights=tmp_path / "w.pth", labels=["a", "b"])
    assert model.preprocess.size == 232
    assert_same(model.predict(inputs), tuned(inputs).detach())


def test_id2label_with_gaps(tmp_path):
    module, inputs = zoo.build("hf-vit-sdpa")
    module.config.id2label = {0: "ant", 2: "cat", 6: "gnu"}
    module.save_pretrained(tmp_path)
    for model in (bicam.load(module), bicam.load(tmp_path)):
        assert model.labels == ("ant", "class 1", "cat", "class 3", "class 4", "class 5", "gnu")
        assert_same(model.predict(inputs), module(inputs).logits.detach())


def test_a_timm_model_inside_transformers(tmp_path, folders):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
    steps = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.4] * 3, "crop_pct": 0.8}
    config = tf.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=sizes,
        pretrained_cfg=steps,
        id2label=dict(enumerate(zoo.NAMES)),
    )
    module, saved = zoo.lively(tf.TimmWrapperForImageClassification(config)), tmp_path / "saved"
    module.save_pretrained(saved)
    expected = module(**tf.AutoImageProcessor.from_pretrained(saved)(noise_photo())).logits.detach()
    blank = tf.TimmWrapperForImageClassification(config)
    for model in (bicam.load(module), bicam.load(saved), bicam.load(blank, weights=saved)):
        assert model.labels == tuple(zoo.NAMES)
        assert_same(bicam.explain(model, noise_photo()).logits, expected)
    bicam.train("head", saved, folders, tmp_path / "trained", epochs=1)
    assert bicam.explain(tmp_path / "trained", noise_photo()).logits.shape == (1, 3)


def test_a_processor_that_cannot_be_used_says_why(tmp_path, photo):
    module, inputs = zoo.build("hf-vit-sdpa")
    module.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{")
    model = bicam.load(tmp_path)
    assert_same(model.predict(inputs), module(inputs).logits.detach())
    with pytest.raises(bicam.BicamError, match=r"image processor.*not a valid JSON"):
        bicam.explain(model, photo)
    for size in (32, 48):
        tf.ViTImageProcessor(size=size).save_pretrained(tmp_path)
        assert bicam.load(tmp_path).preprocess.size == (size, size)


def test_flags_change_one_step_of_a_processor(tmp_path):
    zoo.hf("ViT").save_pretrained(tmp_path)
    tf.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    steps = ModelFlags(str(tmp_path), mean="0.1,0.2,0.3").load().preprocess
    assert (steps.size, steps.mean) == ((32, 32), (0.1, 0.2, 0.3))


def test_the_value_range_flag():
    flags = ModelFlags("zoo:small_model", value_range="-1000, 400")
    assert flags.load().preprocess.value_range == (-1000, 400)
    with pytest.raises(bicam.BicamError, match="LOW,HIGH"):
        ModelFlags("zoo:small_model", value_range="4095").load()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_never_runs(tmp_path):
    torch.save({"x": Trap(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(bicam.BicamError, match="pickled code"):
        bicam.load("test_vit", weights=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_remote_code_never_runs(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(bicam.BicamError, match="custom code"):
        bicam.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_photos_are_refused_where_the_preprocessing_is_unknown(photo):
    with pytest.raises(bicam.BicamError, match=r"preprocessing .* is unknown"):
        bicam.explain(torch.nn.Sequential(zoo.timm_vit()), photo)


def test_a_label_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_bytes(b"\xef\xbb\xbf" + " \r\n".join(zoo.NAMES).encode() + b"\r\n\r\n")
    assert bicam.load(zoo.timm_vit(), labels=path).labels == tuple(zoo.NAMES)
    for text, message in (("a\nb\n", r"2 labels, but .* 7 classes"), ("a\n\nb", "line 2")):
        path.write_text(text)
        with pytest.raises(bicam.BicamError, match=message):
            bicam.load(zoo.timm_vit(), labels=path)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("crane", "ambiguous.*5 crane, bird; 6 crane, machine"),
        ("kity", "candidates: 2 cat"),
        (7, "0 to 6"),
        (-1, "0 to 6"),
        (1.0, "an index or a name"),
        (True, "an index or a name"),
    ],
)
def test_a_wrong_class_lists_the_candidates(wanted, message):
    with pytest.raises(bicam.BicamError, match=message):
        Labels(zoo.NAMES).find(wanted)


def test_wordnet_ids_and_synonyms_reach_imagenets_classes():
    labels = Labels(ViT_B_16_Weights.DEFAULT.meta["categories"])
    assert [labels.find(key) for key in imagenet()] == list(range(1000))
    assert labels.find("tinca_tinca") == 0
    assert Labels(["dog", "tench, Tinca tinca"]).find("n01440764") == 1
    assert Labels(["7", "3"]).find("3") == 1


@pytest.mark.parametrize("name", ["held", "get_held"])
def test_a_module_that_is_named_stays_as_its_owner_has_it(name, folders, tmp_path, monkeypatch):
    held = zoo.lively(zoo.timm_vit())
    monkeypatch.setattr(zoo, name, held if name == "held" else lambda: held, raising=False)
    before = copy.deepcopy(held.state_dict())
    assert bicam.load(f"zoo:{name}", dtype="bfloat16").dtype == torch.bfloat16
    bicam.train("head", f"zoo:{name}", folders, tmp_path / "out", epochs=1)
    torch.testing.assert_close(held.state_dict(), before, rtol=0, atol=0)
    assert held.head.weight.requires_grad


def test_a_module_of_mixed_dtypes_is_copied_before_it_is_cast():
    module = zoo.timm_vit()
    module.head.half()
    assert bicam.load(module, dtype="float32").module.head.weight.dtype == torch.float32
    assert module.head.weight.dtype == torch.float16


def test_labels_and_task_stay_with_their_output():
    module = zoo.Wrapper(lambda s, x: {"a": (z := s.head(s.backbone(x))), "b": z.flip(1)})
    first = bicam.load(module, output="a", labels=zoo.NAMES, task="regression")
    for same in (bicam.load(first), bicam.load(first, output="a")):
        assert (same.labels, same.task) == (tuple(zoo.NAMES), "regression")
    for output in ("b", np.int64(1)):
        other = bicam.load(first, output=output)
        assert (other.labels, other.task) == (None, "single-label")
    assert bicam.load(first, output="b", labels=[*"abcdefg"]).labels == tuple("abcdefg")
    named = bicam.load(zoo.hf("ViT", id2label=dict(enumerate(zoo.NAMES))))
    flipped = bicam.load(named, output=lambda out: out.logits.flip(1))
    assert (flipped.labels, bicam.load(flipped, output="logits").labels) == (None, named.labels)


def test_a_config_that_names_classes_beyond_the_head_names_none(tmp_path):
    module, inputs = zoo.build("hf-vit-sdpa")
    module.config.id2label = {0: "ant", 2: "cat", 9: "gnu"}
    module.save_pretrained(tmp_path)
    for model in (bicam.load(module), bicam.load(tmp_path)):
        assert model.labels is None
        assert_same(model.predict(inputs), module(inputs).logits.detach())
    module = zoo.timm_vit()
    module.pretrained_cfg |= {"num_classes": 7, "label_names": {0: "ant", 9: "gnu"}}
    assert bicam.load(module).labels is None


OWN = """
import zoo

def ViT(channels=3):
    return zoo.Wrapper(lambda s, x: s.head(s.backbone(x)), in_chans=channels)

def grey():
    return ViT(1)

def sized(width):
    pass
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A user's folder, with the code of a model and its checkpoint."""
    (tmp_path / "myvit.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(importlib.import_module("myvit").ViT().state_dict(), "ckpt.pt")
    yield
    del sys.modules["myvit"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"name": "ckpt.pt"}, "-m package.module:factory --weights ckpt.pt"),
        ({"name": "myvit.py"}, "as in myvit:NAME"),
        ({"name": "myvit.py:ViT"}, "as in myvit:ViT"),
        ({"name": "./myvit.py:ViT"}, "as in myvit:ViT"),
        ({"name": "myvit:sized"}, "called with no arguments.*'width'"),
        ({"name": "myvit:ViT", "size": "32x48"}, "give --mean and --std too"),
        ({"name": "myvit:ViT", "mean": "0.5", "std": "0.5"}, "give --size too"),
    ],
)
def test_a_slip_in_naming_ones_own_model_says_what_to_write(flags, message, own):
    with pytest.raises(bicam.BicamError, match=message):
        ModelFlags(**flags).load()


@pytest.mark.parametrize(
    ("name", "std", "channels"),
    [
        ("myvit:ViT", ".25", 3),
        ("myvit:ViT", ".25,.25,.25", 3),
        ("myvit:grey", ".25", 1),
        ("zoo:small_model", None, 3),
    ],
)
def test_one_mean_is_for_every_channel_that_the_model_takes(name, std, channels, own):
    model = ModelFlags(name, size="32x48", mean=".4", std=std).load()
    assert model.preprocess.mean == (0.4,) * channels
    assert model.predict(noise_photo()).shape == (1, 7)


def test_a_missing_extra_is_installed_from_the_clone():
    with pytest.raises(bicam.BicamError, match=r'pip install "\.\[ray\]"'):
        import_extra("no_such_module", "ray")
