"""The model gets the input that the user's own pipeline gives, and the map lies where it looked."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers as tf
import zoo
from conftest import noise_photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from layouts import make_voc
from PIL import Image, ImageChops, ImageFilter, ImageOps
from ray import cloudpickle
from torch import nn
from torchvision import transforms as T
from torchvision.models import ViT_B_16_Weights
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_tensor
from zoo import assert_same

import bicam
from bicam import BicamError, Preprocess
from bicam.datasets import cases_of, open_dataset
from bicam.images.fingerprint import fingerprint
from bicam.models.identity import mismatch, weights_digest

RESIZE, TENSOR = T.Resize((32, 48)), T.ToTensor()
NORMALISE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])
SQUARE, SHORTER = {"height": 32, "width": 32}, {"shortest_edge": 32}


def compose(*steps):
    return T.Compose(steps)


def grainy(width=150, height=110, bands=3):
    """Noise shows any other filter, or an offset of one pixel."""
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (height, width, bands), "u1"))


def original(source, photo):
    output = source(photo)
    return output if torch.is_tensor(output) else torch.as_tensor(output["pixel_values"][0])


def assert_as_original(steps, photo, expected):
    found = steps.apply(photo).input
    assert found.shape == expected.shape
    levels = (found - expected).abs() * 255 * torch.tensor(steps.std)[:, None, None]
    assert levels.max() < 0.01


def padded(photo):
    return to_tensor(ImageOps.pad(photo.convert("RGB"), (48, 32)))


def standardised(photo):
    pixels = to_tensor(RESIZE(photo.convert("RGB")))
    return (pixels - pixels.mean()) / pixels.std()


def detail(photo):
    photo = photo.convert("RGB").resize((224, 224))
    return to_tensor(photo) - to_tensor(photo.filter(ImageFilter.GaussianBlur(10)))


def on_green(photo):
    return Image.alpha_composite(Image.new("RGBA", photo.size, "lime"), photo.convert("RGBA"))


def gamma(power):
    return compose(RESIZE, TENSOR, T.Lambda(lambda pixels: pixels**power))


SOURCES = {
    "levit": lambda: tf.LevitImageProcessor(size=SHORTER, crop_size=SQUARE),
    "efficientnet": lambda: tf.EfficientNetImageProcessor(size=SQUARE),
    "convnext": lambda: tf.ConvNextImageProcessor(size=SHORTER, crop_pct=0.8),
    "vit": lambda: tf.ViTImageProcessor(),
    "clip": lambda: tf.CLIPImageProcessor(size={"shortest_edge": 41}, crop_size=SQUARE),
    "siglip": lambda: tf.SiglipImageProcessor(size=SQUARE),
    "bgr": lambda: tf.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=SQUARE),
    "preset": ViT_B_16_Weights.DEFAULT.transforms,
    "nearest": lambda: compose(T.Resize(40, 0), T.CenterCrop(32), TENSOR),
    "nearest on a tensor": lambda: compose(TENSOR, T.Resize((32, 48), 0)),
    "no antialias": lambda: compose(TENSOR, T.Resize((32, 48), antialias=False), NORMALISE),
    "longest side": lambda: compose(T.Resize(32, max_size=100), TENSOR),
    "nested": lambda: compose(compose(RESIZE, TENSOR), NORMALISE),
    "three greys": lambda: compose(RESIZE, T.Grayscale(3), TENSOR, NORMALISE),
    "lambda": lambda: compose(T.Lambda(lambda photo: photo.convert("RGB")), RESIZE, TENSOR),
    "v2": lambda: v2.Compose(
        [v2.Resize((20, 30), 3), v2.Grayscale(), v2.ToImage(), v2.ToDtype(torch.float32, True)]
    ),
    "timm": lambda: timm.data.create_transform(32, crop_pct=0.9, interpolation="bicubic"),
    "function": lambda: standardised,
    "no resize": lambda: compose(TENSOR, NORMALISE),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_input_is_the_originals(name):
    source = SOURCES[name]()
    steps = Preprocess.convert(source)
    for photo in (grainy(301, 250), grainy(90, 333), grainy(25, 21)):
        assert_as_original(steps, photo, original(source, photo))


@given(st.integers(8, 60), st.integers(0, 9), st.sampled_from([0, 2, 3]), st.integers(9, 200))
def test_a_resize_and_crop_converts_exactly(crop, margin, interpolation, width):
    source = compose(T.Resize(crop + margin, interpolation), T.CenterCrop(crop), TENSOR, NORMALISE)
    steps = Preprocess.convert(source)
    assert (steps.size, steps.crop) == (crop + margin, (crop, crop))
    assert (steps.pipeline is None) == (steps.interpolation != "nearest")
    assert_as_original(steps, grainy(width), source(grainy(width)))


def test_a_large_size_is_measured_to_the_pixel():
    assert Preprocess.convert(timm.data.create_transform(518, crop_pct=1.0)).size == 518


@pytest.mark.parametrize(
    ("source", "feed"),
    [
        (nn.Sequential(RESIZE, T.ConvertImageDtype(torch.float32), NORMALISE), pil_to_tensor),
        (nn.Sequential(RESIZE, NORMALISE), to_tensor),
        (lambda pixels: RESIZE(pixels / 255), pil_to_tensor),
    ],
)
def test_a_pipeline_of_tensors_gets_the_kind_that_it_takes(source, feed):
    assert_as_original(Preprocess.convert(source), grainy(), source(feed(grainy())))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (32, 48)])
def test_timms_own_transform_at_the_size_that_the_module_takes(size, mode):
    module, photo = zoo.lively(zoo.timm_vit(img_size=size)), noise_photo(size=(70, 110))
    module.pretrained_cfg["crop_mode"] = mode
    settings = timm.data.resolve_model_data_config(module) | {"input_size": (3, *size)}
    expected = module(timm.data.create_transform(**settings)(photo)[None]).detach()
    assert_same(bicam.explain(module, photo).logits, expected)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (compose(T.RandomResizedCrop(32), TENSOR), "random.*RandomResizedCrop"),
        (compose(RESIZE, T.RandomHorizontalFlip(0.01), TENSOR), "random.*RandomHorizontalFlip"),
        (compose(RESIZE, T.ColorJitter(0.2), TENSOR), "random.*ColorJitter"),
        (compose(RESIZE, T.RandomVerticalFlip(1.0), TENSOR), "flips"),
        (lambda photo: TENSOR(RESIZE(photo)).mT, "turns"),
        (lambda photo: TENSOR(RESIZE(photo.crop(photo.getbbox()))), "crops by the photo's content"),
        (lambda photo: np.array(photo.convert("RGB"), "f4"), r"\[1 or 3, H, W\]"),
        (lambda pixels: (pixels - 0.5) / 0.5, "up to 1 or up to 255"),
        (lambda photo: TENSOR(photo) / 4095, "value_range"),
        (lambda photo: TENSOR(photo) / 0, "NaN"),
        (lambda photo: photo.colour, "preprocess failed.*colour"),
        ("imagenet", "cannot use str"),
    ],
)
def test_a_pipeline_is_refused_with_the_cause(source, cause):
    with pytest.raises(BicamError, match=cause):
        Preprocess.convert(source)


def test_a_pipelines_fields_cannot_be_changed():
    with pytest.raises(BicamError, match="run as it is"):
        replace(Preprocess.convert(padded), mean=(0.1, 0.2, 0.3))


@pytest.mark.parametrize("source", [Preprocess(224), lambda p: TENSOR(T.Resize(224)(p))])
def test_a_photo_of_too_many_tokens_is_refused(source, model, tmp_path):
    Image.new("RGB", (20_000, 100)).save(tmp_path / "strip.png")
    with pytest.raises(BicamError, match=r"strip.png: a 20000 x 100 photo.*too many tokens"):
        bicam.explain(bicam.load(model, preprocess=source), tmp_path / "strip.png")


@pytest.mark.parametrize(
    ("source", "background"),
    [
        (compose(RESIZE, TENSOR), None),
        (standardised, None),
        (detail, None),
        (lambda photo: TENSOR(RESIZE(photo).convert("RGB")), "black"),  # Resizing premultiplies.
        (lambda photo: TENSOR(RESIZE(on_green(photo).convert("RGB"))), "lime"),
        (lambda photo: standardised(on_green(photo)), "lime"),
    ],
)
def test_transparency_is_treated_as_the_pipeline_treats_it(source, background):
    photo, steps = grainy(bands=4), Preprocess.convert(source)
    shown = photo
    if background:
        shown = Image.alpha_composite(Image.new("RGBA", photo.size, background), photo)
    assert_as_original(steps, photo, source(photo if background else photo.convert("RGB")))
    if (steps.pipeline and steps.pipeline.converts) or not background:
        assert np.array_equal(steps.apply(photo).photo, shown.convert("RGB"))


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_the_shown_copy_is_what_a_processor_saw(name):
    source, photo = SOURCES[name](), grainy(bands=4)
    model = bicam.load(zoo.lively(zoo.timm_vit(img_size=32)), preprocess=source)
    assert_as_original(model.preprocess, photo, original(source, photo))
    shown = Image.fromarray(bicam.explain(model, photo).photos[0])
    assert_same(original(source, shown), original(source, photo), 0.02)


@pytest.mark.parametrize(
    ("source", "view"),
    [
        (padded, (-15, 0, 120, 180)),
        (compose(T.CenterCrop((32, 48)), TENSOR), (29, 66, 32, 48)),
        (lambda photo: TENSOR(photo.resize((60, 60)))[:, :30, 20:], (0, 60, 45, 120)),
        (timm.data.create_transform(32, crop_pct=1.0, crop_mode="border"), (-45, 0, 180, 180)),
        (compose(T.Resize(45), T.CenterCrop(40), T.RandomEqualize(1.0), TENSOR), (4, 50, 80, 80)),
        (standardised, (0, 0, 90, 180)),
        (detail, (0, 0, 90, 180)),
        (TENSOR, (0, 0, 90, 180)),
    ],
)
def test_the_map_lies_where_the_pipeline_looked(source, view):
    steps = Preprocess.convert(source)
    assert steps.pipeline
    assert steps.apply(grainy(180, 90)).geometry.view == pytest.approx(view, abs=3)


def test_explain_draws_a_padded_view_on_the_photo(model):
    result = bicam.explain(bicam.load(model, preprocess=padded), photo := grainy(40, 80))
    assert_same(result.logits, model.predict(padded(photo)))
    across = result.geometry[0].grid
    assert (across.left, across.width) == pytest.approx((-40, 120), abs=1)
    assert result.heatmap().shape == (80, 40)


@pytest.mark.parametrize("source", [zoo.PREPROCESS, compose(RESIZE, TENSOR), gamma(2), None])
def test_a_value_range_goes_with_any_preprocessing(source):
    model = bicam.load(zoo.lively(zoo.timm_vit()), preprocess=source)
    grey = np.array(noise_photo().convert("L"))
    steps = Preprocess.convert(source or model.preprocess, value_range=(0, 4080))
    deep = bicam.load(model, preprocess=steps)
    assert_same(deep.predict(grey.astype("u2") * 16), model.predict(grey), 0.02)
    assert_same(deep.predict(grey), model.predict(grey))


@pytest.mark.parametrize("wrong", [(5, 5), (9, 0), 4095, (0, 1, 2), (0, np.inf), "ab"])
def test_a_wrong_value_range(wrong):
    with pytest.raises(BicamError, match="two finite numbers"):
        Preprocess(32, value_range=wrong)


def test_a_float_tensor_far_outside_the_preprocessing_is_refused(model):
    raw = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(0)) * 255
    with pytest.raises(BicamError, match=r"reach 255.*normalise it"):
        bicam.explain(model, raw)
    unscaled = bicam.load(model, preprocess=Preprocess((32, 48), mean=[0] * 3, std=[1 / 255] * 3))
    unknown = bicam.load(nn.Sequential(model.module))
    assert_same(unscaled.predict(raw), unknown.predict(raw))


def test_a_scan_is_reused_until_the_pipeline_changes(model, folders, tmp_path):
    def dark_corner(side):
        """Nothing that a probe shows."""
        return lambda photo: padded(ImageChops.invert(photo) if photo.width == side else photo)

    sources = gamma(2), gamma(2), gamma(3), dark_corner(1), dark_corner(1), dark_corner(60)
    for source, reused in zip(sources, (0, 12, 0, 0, 12, 0), strict=True):
        run = bicam.scan(bicam.load(model, preprocess=source), folders, tmp_path / "run")
        assert run.reused == reused
    row = next(iter(run.rows()))
    assert_same(run.explanation(row).logits, model.predict(source(Image.open(row["path"]))))
    run.report(bicam.load(model, preprocess=source), tmp_path / "report.html")


def test_a_scan_with_no_resize(model, tmp_path):
    photo = save_photo(tmp_path / "photos" / "a.png", size=(48, 32))
    run = bicam.scan(bicam.load(model, preprocess=TENSOR), photo.parent, tmp_path / "run")
    explained = run.explanation(next(iter(run.rows())))
    assert_same(explained.logits, model.predict(TENSOR(Image.open(photo))))


def test_a_fingerprint_follows_what_a_function_uses():
    def function(**names):
        return eval("lambda photo: [band * gain for band in photo]", names)

    gains = 1, 1, 2, torch.ones(3), torch.ones(3), torch.zeros(3)
    prints = [fingerprint(function(gain=gain)) for gain in gains]
    assert [prints.index(value) for value in prints] == [0, 0, 2, 3, 3, 5]


def test_a_pipeline_reaches_a_worker():
    steps = Preprocess.convert(gamma(2))
    copy = cloudpickle.loads(cloudpickle.dumps(steps))
    assert copy.stored() == steps.stored()
    assert copy.apply(grainy()).geometry == steps.apply(grainy()).geometry


def test_evaluate_moves_masks_through_a_pipeline(model, tmp_path):
    source = compose(T.Pad((0, 0, 60, 0)), RESIZE, TENSOR)  # The photo fills the left half.
    steps, root = Preprocess.convert(source), make_voc(tmp_path)
    regions = cases_of(open_dataset(root, masks=True), slice(1))[0].regions()
    cat, dog, _ = steps.masks(regions, (32, 48)).all(1)
    assert (cat.nonzero()[0].tolist(), dog.nonzero()[0].tolist()) == ([*range(8)], [20, 21, 22, 23])
    padding = bicam.load(model, preprocess=steps)
    result = bicam.evaluate(padding, root, steps=2, limit=1, output=tmp_path / "run")
    assert result.mean("whole image", "iou") == pytest.approx(8 / 48, abs=0.01)


@pytest.mark.parametrize("kind", ["deep", "transparent"])
def test_evaluate_gives_the_model_what_explain_does(kind, model, tmp_path):
    if kind == "deep":
        photo = Image.fromarray(np.array(grainy().convert("L"), "u2") * 15)
        steps = replace(model.preprocess, value_range=(0, 4095))
    else:
        photo, steps = grainy(bands=4), lambda photo: TENSOR(RESIZE(photo).convert("RGB"))
    (tmp_path / "data/dog").mkdir(parents=True)
    photo.save(tmp_path / "data/dog/a.png")
    model, seen = bicam.load(model, preprocess=steps), []
    model.module.register_forward_pre_hook(lambda _, given: seen.extend(given[0].detach()))
    bicam.evaluate(model, tmp_path / "data", steps=2, output=tmp_path / "run")
    assert any(torch.equal(model.preprocess.apply(photo).input, pixels) for pixels in seen)


def test_an_attack_survives_a_pipeline_or_says_why_not(model, photo):
    source = SOURCES["no antialias"]()
    (attacked,) = bicam.attack(bicam.load(model, preprocess=source), [photo], budget=32)
    assert attacked.fooled
    assert model.labels[model.predict(source(attacked.image)).argmax()] == attacked.after
    with pytest.raises(BicamError, match="would not survive"):
        bicam.attack(bicam.load(model, preprocess=gamma(2)), [photo])


@pytest.mark.parametrize("name", ["lambda", "bgr", "border", "function"])
def test_a_trained_model_reopens_with_its_pipeline(name, folders, tmp_path):
    module = zoo.hf("ViT") if name == "bgr" else zoo.timm_vit()
    source = SOURCES[name]() if name in SOURCES else None
    if name == "border":
        module.pretrained_cfg["crop_mode"] = "border"
    model = bicam.load(zoo.lively(module), preprocess=source)
    model = bicam.load(model, preprocess=Preprocess.convert(model.preprocess, (0, 4095)))
    bicam.train("head", model, folders, tmp_path / "trained", epochs=1)
    reopened = bicam.load(tmp_path / "trained")
    assert reopened.preprocess.value_range == (0, 4095)
    if name == "function":
        with pytest.raises(BicamError, match=r"standardised.*give the same one"):
            bicam.explain(reopened, grainy())
        reopened = bicam.load(tmp_path / "trained", preprocess=source)
    assert_as_original(reopened.preprocess, grainy(), model.preprocess.apply(grainy()).input)


def test_a_detector_opens_for_a_pipeline_that_does_the_same(model, tmp_path):
    photos, path = [noise_photo(seed) for seed in range(20)], tmp_path / "detector.safetensors"
    fitted = bicam.Detector.fit(
        bicam.load(model, preprocess=gamma(2)), photos, false_alarm_rate=0.1
    )
    fitted.save(path)
    alike = bicam.load(model, preprocess=lambda photo: TENSOR(RESIZE(photo)).square() + 1e-6)
    assert_same(bicam.Detector.load(path, alike).score(photos[:2]), fitted.score(photos[:2]), 1e-2)
    for other in (gamma(2.2), zoo.PREPROCESS, TENSOR):
        with pytest.raises(BicamError, match="other preprocessing"):
            bicam.Detector.load(path, bicam.load(model, preprocess=other))


@pytest.mark.parametrize(
    ("source", "size", "crop", "interpolation"),
    [
        (Preprocess(40, 32, mean=[0.5] * 3, std=[0.5] * 3), 40, [32, 32], "bilinear"),
        (timm.data.create_transform(32, mean=[0.5] * 3, std=[0.5] * 3), 36, [32, 32], "bilinear"),
        (tf.ViTImageProcessor(), [224, 224], None, "bilinear"),
        (tf.SiglipImageProcessor(), [224, 224], None, "bicubic"),
    ],
)
def test_what_version_1_stored_still_matches(source, size, crop, interpolation, model):
    steps = {"size": size, "crop": crop, "interpolation": interpolation, "floor_crop": not crop}
    steps |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    model, weights = bicam.load(model, preprocess=source), weights_digest(model)
    assert mismatch({"weights": weights, "preprocess": steps}, model) is None
    for change in ({"interpolation": "nearest"}, {"mean": [0.49] * 3}, {"value_range": [0, 9]}):
        stored = {"weights": weights, "preprocess": steps | change}
        assert mismatch(stored, model) == "other preprocessing"


@pytest.mark.parametrize("size", [(200, 320), (640, 320), (112, 84)])
def test_nearest_resizing_keeps_its_librarys_ties(size):
    processor = tf.ViTImageProcessor(size={"height": 56, "width": 56}, resample=0)
    photo = Image.effect_noise(size, 90).convert("RGB")
    wanted = processor(photo, return_tensors="pt")["pixel_values"][0]
    assert_same(bicam.Preprocess.convert(processor).apply(photo).input, wanted)
