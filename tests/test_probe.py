"""What a model does around its backbone, and changes to it, against the plain backbone's map."""

import copy
import gc
import random
import weakref
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torchvision.transforms import v2
from zoo import assert_same

import bicam

IMAGES = torch.randn(3, 3, 32, 48, generator=torch.Generator().manual_seed(1))
TABLE = torch.linspace(0, 1, 256) ** 2


class Around(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.net, self.function = zoo.build()[0], function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, **extras):
        return self.function(self, x, **extras)


def after(step):
    return Around(lambda s, x: s.net(step(x)))


def maps(module=None, images=IMAGES, **options):
    return bicam.explain(module or zoo.build()[0], images, target=1, **options).values


def encoder(layers=1):
    layer = nn.TransformerEncoderLayer(24, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, layers).eval()


@pytest.mark.filterwarnings("ignore")
def test_a_device_with_a_kernel_of_its_own_for_linear_layers():
    """As on Apple's GPU, where `linear` is not broken up into `addmm`."""

    def linear(x, weight, bias=None):
        return x @ weight.T + (0 if bias is None else bias)

    def backward(x, gradient, weight, wanted):
        return gradient @ weight, torch.zeros_like(weight), weight.new_zeros(len(weight))

    expected = maps()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", linear, "CPU")
        library.impl("linear_backward", backward, "CPU")
        assert zoo.build()[0](IMAGES).grad_fn.name() == "LinearBackward0"
        assert_same(maps(), expected)


def with_decoder(self, x):
    tokens = self.net.forward_features(x)
    return {"logits": self.net.forward_head(tokens), "image": self.other(tokens)}


def with_masked_decoder(self, x):
    tokens = self.net.forward_features(x)
    kept = tokens[:, torch.randperm(25)[:12]]
    return {"logits": self.net.forward_head(tokens), "image": self.other(kept)}


def with_branch(self, x):
    return {"side": self.other(self.stem(x).flatten(2).mT), "logits": self.net(x)}


@pytest.mark.parametrize("forward", [with_decoder, with_masked_decoder, with_branch])
def test_attention_that_the_output_does_not_need_is_passed_over(forward):
    model = Around(forward, other=encoder(3), stem=nn.Conv2d(3, 24, 4, 4))
    for method in ("bicam+", "rollout"):
        assert_same(maps(model, method=method), maps(method=method))


def test_a_head_may_attend_over_its_best_tokens():
    def forward(self, x):
        tokens = self.net.forward_features(x)
        best = tokens[..., 0].topk(4).indices[..., None].expand(-1, -1, 24)
        return self.net.head(self.pool(tokens.gather(1, best)).mean(1))

    def evenly(x):
        return F.scaled_dot_product_attention(0 * x, x, x)

    expected = maps(Around(forward, pool=lambda x: x), method="bicam")
    assert_same(maps(Around(forward, pool=evenly), method="bicam"), expected)
    with pytest.raises(bicam.BicamError, match="picks its tokens"):
        maps(Around(forward, pool=encoder(2)))


class Flip(nn.Module):
    axes = ()

    def forward(self, x):
        return x.flip(self.axes) if self.axes else x


@pytest.mark.parametrize(
    ("name", "value"),
    [("axes", (3,)), ("axes", [3]), ("axes", 3), ("forward", lambda x: x.flip(3))],
)
def test_a_change_to_a_leaf_module_is_noticed(name, value):
    model = nn.Sequential(Flip(), zoo.build()[0])
    maps(model)
    setattr(model[0], name, value)
    assert_same(maps(model), maps(images=IMAGES.flip(3)).flip(3))


def test_a_changed_float_is_noticed():
    model = Around(lambda s, x: s.net(x.flip(3) if s.turn > 0.5 else x), turn=0.0)
    maps(model)
    model.turn = 1.0
    assert_same(maps(model), maps(copy.deepcopy(model)))


def test_a_counter_causes_no_probe_and_the_model_is_not_kept_alive():
    def forward(self, x):
        self.steps += 1
        return self.net(x)

    model = Around(forward, steps=0)
    model.own = model.forward
    maps(model)
    steps = model.steps
    maps(model)
    assert model.steps == steps + 1
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def clipped(x):
    x = x.clone()
    x[x < 0] = 0
    return x


def resampled(x, across=1):
    matrix = torch.tensor([[across, 0, 0], [0, 1.0, 0]]).expand(len(x), 2, 3)
    grid = F.affine_grid(matrix, x.shape, align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def checked(x):
    assert x.abs().max() < 100
    return x


STEPS = {
    "mask": clipped,
    "table": lambda x: TABLE[(x.clamp(0, 1) * 255).long()],
    "palette": lambda x: TABLE.view(-1, 4)[(x[:, 0].clamp(0, 1) * 63).long()].movedim(3, 1)[:, :3],
    "samples": resampled,
    "statistic": lambda x: x / float(x.detach().numpy().std() > 0),
    "assertion": checked,
}


@pytest.mark.parametrize("step", STEPS)
def test_preprocessing_in_forward(step):
    for method in ("bicam+", "libragrad"):
        expected = maps(images=STEPS[step](IMAGES), method=method)
        assert_same(maps(after(STEPS[step]), method=method), expected)


def test_a_model_that_refuses_noise():
    def forward(self, x):
        assert x.min() < 0, "normalise the image"
        return self.net(x)

    assert_same(maps(Around(forward)), maps())
    with pytest.raises(bicam.BicamError, match="normalise the image"):
        maps(Around(forward), IMAGES.abs())


def test_a_mirror_by_sampling_is_undone():
    assert_same(maps(after(lambda x: resampled(x, -1))), maps(images=IMAGES.flip(3)).flip(3), 1e-3)


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy()[..., ::-1].copy())


@pytest.mark.parametrize(
    "forward",
    [lambda s, x: s.net(through_numpy(x)), lambda s, x: s.net(through_numpy(x)) + s.net(x)],
)
def test_an_image_that_leaves_torch_has_no_places(forward):
    with pytest.raises(bicam.BicamError, match=r"cannot tell where .* through NumPy"):
        maps(Around(forward))


@pytest.mark.parametrize("margin", [-0.5, 0.5])
def test_a_flip_that_depends_on_the_image(margin):
    def facing_right(x):
        return torch.stack([i.flip(2) if i[..., :24].mean() > i.mean() + margin else i for i in x])

    model, left = after(facing_right), IMAGES + 2 * (torch.arange(48) < 24)
    right = left.flip(3)
    expected = maps(images=right)
    assert_same(maps(model, left), expected.flip(3))
    assert_same(maps(model, right), expected)
    mixed = torch.stack([left[0], right[1]])
    assert_same(maps(model, mixed), torch.stack([expected[0].flip(2), expected[1]]))


def test_a_flip_that_differs_between_two_images_of_noise():
    def forward(self, x):
        return self.net(torch.stack([i.flip(2) if i[0, 0, 0] > 0.5 else i for i in x]))

    noise = torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    image = IMAGES[:1].clone()
    image[0, 0, 0, 0] = 1
    assert (noise[:, 0, 0, 0] > 0.5).tolist() == [False, True]
    assert_same(maps(Around(forward), image), maps(images=image.flip(3)).flip(3))


@pytest.mark.parametrize("read", [torch.Tensor.tolist, list])
def test_a_crop_that_another_input_chooses(read):
    def forward(self, x, left):
        crops = [i[..., at : at + 48] for i, at in zip(x, read(left), strict=True)]
        return self.net(torch.stack(crops))

    model, wide = Around(forward), torch.cat([IMAGES, IMAGES.flip(0)], 3)[:1]
    for left in (0, 48, 24):
        result = bicam.explain(model, wide, target=1, inputs={"left": [left]})
        assert result.geometry[0].grid.left == left
        assert_same(result.values, maps(images=wide[..., left : left + 48]))
    both = bicam.explain(model, wide[[0, 0]], target=1, inputs={"left": [48, 8]})
    assert [geometry.grid.left for geometry in both.geometry] == pytest.approx([48, 8])


@pytest.mark.parametrize(("patch", "width"), [(8, 16), (8, 32), (4, 32)])
def test_patches_with_shifted_copies(patch, width):
    def forward(self, x):
        shifts = (1, -1, 0, 0), (-1, 1, 0, 0), (0, 0, 1, -1), (0, 0, -1, 1)
        x = torch.cat([x, *(F.pad(x, shift) for shift in shifts)], 1)
        tokens = self.embed(F.unfold(x, patch, stride=patch).mT)
        return self.net.head(self.blocks(tokens).mean(1))

    model = Around(forward, embed=nn.Linear(15 * patch**2, 24), blocks=encoder())
    result = bicam.explain(model, IMAGES[..., :width], target=1)
    grid = result.geometry[0].grid
    assert result.values.shape[2:] == (32 // patch, width // patch)
    assert (grid.left, grid.top, grid.width, grid.height) == pytest.approx((0, 0, width, 32))


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_that_splits_its_batch(size):
    model = Around(lambda s, x: torch.cat([s.net(part) for part in x.split(size)]))
    assert_same(maps(model), maps())


@pytest.mark.parametrize(
    "step", [v2.RandomHorizontalFlip(), lambda x: x.flip(2) if random.random() < 0.5 else x]
)
def test_a_random_flip_is_refused(step):
    torch.manual_seed(0)
    random.seed(0)
    with pytest.raises(bicam.BicamError, match="at random"):
        maps(after(step))


def test_random_numbers_that_move_nothing_are_harmless():
    assert_same(maps(after(lambda x: x + 0 * torch.rand(x.shape))), maps())


@pytest.mark.parametrize("kind", [dict, Namespace])
def test_a_changed_configuration_is_noticed(kind):
    config = kind(flip=False)
    entries = config if kind is dict else vars(config)
    module = Around(lambda s, x: s.net(x.flip(3) if entries["flip"] else x), config=config)
    assert_same(maps(module), maps())
    entries["flip"] = True
    assert_same(maps(module), maps(images=IMAGES.flip(3)).flip(3))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: F.prelu(x, x.new_full((1,), 0.25)),
        lambda x: F.rms_norm(x.movedim(1, -1), (3,)).movedim(-1, 1),
        lambda x: x.log_softmax(1),
        lambda x: x.flatten(2).unflatten(2, (32, 48)),
    ],
    ids=["prelu", "rms_norm", "log_softmax", "reshape"],
)
def test_pixels_are_followed_through_operations_that_torch_names_privately(step):
    assert_same(maps(after(step)), maps(images=step(IMAGES)))
