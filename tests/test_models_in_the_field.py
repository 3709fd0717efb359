"""Models as people really hand them over."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import plain
import pytest
import timm
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import Wrapper, assert_same

import bicam

METHODS = ["bicam", "bicam+", "agcam", "rollout", "libragrad", "legrad", "cdam", "beyond-intuition"]


def probe(self, x):
    return self.head(self.backbone(x))


def under(context):
    def forward(self, x):
        with context():
            features = self.backbone(x)
        return self.head(features)

    return forward


@pytest.fixture
def inputs():
    return zoo.build()[1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "forward",
    [
        under(torch.no_grad),
        under(torch.inference_mode),
        lambda self, x: self.head(self.backbone(x).detach()),
        lambda self, x: self.head(checkpoint(self.backbone, x, use_reentrant=False)),
        lambda self, x: {"logits": probe(self, x)},
    ],
)
def test_a_users_module_gives_the_map_of_its_plain_form(forward, method, inputs):
    expected = bicam.explain(Wrapper(probe), inputs, method=method).values
    assert_same(bicam.explain(Wrapper(forward), inputs, method=method).values, expected)


def checkpointed(module):
    module.set_grad_checkpointing()
    return module.train()


def compiled_inside(module):
    module.blocks[1] = torch.compile(module.blocks[1])
    module.blocks[2].compile()
    return nn.Sequential(nn.DataParallel(module))


@pytest.mark.parametrize("method", ["bicam+", "agcam"])
@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        nn.DataParallel,
        checkpointed,
        compiled_inside,
        lambda m: m.requires_grad_(False),
    ],
)
def test_wrappers_change_nothing(wrap, method):
    module, inputs = zoo.build()
    expected = bicam.explain(copy.deepcopy(module), inputs, method=method).values
    assert_same(bicam.explain(wrap(module), inputs, method=method).values, expected)


@pytest.mark.parametrize("method", [*METHODS, "lrp"])
def test_lora_gives_the_map_of_the_merged_weights(method):
    import peft

    module, inputs = zoo.build()
    config = peft.LoraConfig(
        r=2, target_modules=["qkv", "attn.proj", "fc1"], init_lora_weights=False
    )
    lora = peft.get_peft_model(module.double(), config)
    merged = copy.deepcopy(lora).merge_and_unload()
    maps = [bicam.explain(m, inputs.double(), top=3, method=method).values for m in (lora, merged)]
    assert_same(*maps, 2e-2 if method == "lrp" else 1e-4)


@pytest.mark.parametrize("method", [*METHODS, "lrp"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_works(context, method):
    module, inputs = zoo.build()
    with context():
        result = bicam.explain(module, inputs + 0, top=2, method=method)
        assert not torch.is_grad_enabled()
    assert_same(result.values, bicam.explain(module, inputs, top=2, method=method).values)


def state_of(module):
    return (
        [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in module.modules()],
        [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in module.parameters()],
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_training_model_is_explained_in_eval_mode_and_left_as_it_was(method, inputs):
    module = zoo.lively(zoo.timm_vit(drop_rate=0.5, drop_path_rate=0.5))
    expected = bicam.explain(module, inputs, method=method).values
    module.train()(inputs).sum().backward()
    module.blocks[0].eval().requires_grad_(False)
    before = state_of(module)
    assert_same(bicam.explain(module, inputs, method=method).values, expected)
    with pytest.raises(bicam.BicamError):
        bicam.explain(module, inputs, method=method, target=99)
    assert state_of(module) == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("method", [*METHODS, "lrp", "flow"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_low_precision_gives_nearly_the_float32_map(precision, method):
    module, inputs = zoo.build()
    expected = bicam.explain(module, inputs, classes=[1, 2], method=method).values
    model = module if precision == "autocast" else bicam.load(module, dtype=precision)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        values = bicam.explain(model, inputs, classes=[1, 2], method=method).values
    assert values.dtype == torch.float32
    assert torch.cosine_similarity(values.flatten(), expected.flatten(), 0) > (
        0.7 if method == "lrp" else 0.98
    )


@pytest.mark.parametrize("rows", ["token", "mean"])
def test_a_head_that_reads_several_layers(rows, inputs):
    def forward(self, x):
        x, seen = self.backbone._pos_embed(self.backbone.patch_embed(x)), []
        for block in self.backbone.blocks:
            seen.append(x := block(x))
        earlier = seen[1][:, 0] if rows == "token" else seen[1].mean(1)
        return self.head(torch.cat([earlier, self.backbone.norm(x)[:, 0]], 1))

    module = Wrapper(forward, features=48)
    result = bicam.explain(module, inputs, target=3, method="bicam")
    assert_same(result.values[0, 0], plain.bicam(module, inputs[0], 3, rows))


@pytest.mark.parametrize(
    ("change", "fast"),
    [(lambda x: x * 1.5, True), (lambda x: x + x[:, :1], False)],
)
def test_tokens_changed_between_blocks(change, fast):
    module, inputs = zoo.build()
    module.blocks[1].register_forward_hook(lambda _, args, output: change(output))
    result = bicam.explain(module, inputs, target=3, method="bicam")
    assert result.fast_path or not fast
    assert_same(result.values[0, 0], plain.bicam(module, inputs[0], 3))


def test_a_change_of_pooling_between_calls_is_followed(inputs):
    share = [0]

    def forward(self, x):
        tokens = self.backbone.forward_features(x)
        return self.head(tokens[:, 0] + tokens.mean(1) if share[0] else tokens[:, 0])

    hidden, (switched, _) = Wrapper(forward), zoo.build()
    for pooling, modules in (
        ("token", [switched, hidden]),
        ("mean", [switched, hidden]),
        ("token", [switched]),
    ):
        share[0], switched.global_pool = pooling == "mean", pooling.replace("mean", "avg")
        for module in modules:
            result = bicam.explain(module, inputs, target=3, method="bicam")
            assert_same(result.values[0, 0], plain.bicam(module, inputs[0], 3, pooling))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: Wrapper(lambda s, x: s.backbone.forward_features(x)), "no classification head"),
        (lambda: Wrapper(lambda s, x: probe(s, x) * torch.nan), "NaN"),
        (lambda: zoo.timm_vit(num_classes=0), "bicam train head"),
        (lambda: zoo.hf("ViT", head="Model"), "no classification head"),
        (lambda: timm.create_model("test_resnet"), "not CNNs"),
        (lambda: zoo.timm_vit(img_size=64), r"failed on an input of shape \[3, 32, 48\]"),
    ],
)
def test_a_model_that_cannot_be_explained_says_why(module, message, inputs):
    with pytest.raises(bicam.BicamError, match=message):
        bicam.explain(module(), inputs)


@pytest.mark.parametrize("size", [(20, 20), (100, 77)])
def test_a_forward_may_resize_and_normalise(size):
    def forward(self, x):
        return probe(self, F.interpolate(x / x.std(), (32, 48), mode="bilinear"))

    image = torch.randn(1, 3, *size)
    expected = bicam.explain(
        Wrapper(probe), F.interpolate(image / image.std(), (32, 48), mode="bilinear")
    )
    result = bicam.explain(Wrapper(forward), image)
    assert_same(result.values, expected.values)
    assert result.heatmap().all()


def test_a_model_made_under_inference_mode():
    with torch.inference_mode():
        result = bicam.explain(*zoo.build())
    assert_same(result.values, bicam.explain(*zoo.build()).values)


def test_a_batch_that_runs_out_of_memory_is_halved(inputs):
    def small_gpu(self, x):
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return probe(self, x)

    expected = bicam.explain(Wrapper(probe), inputs, target=[1, 2]).values
    assert_same(bicam.explain(Wrapper(small_gpu), inputs, target=[1, 2]).values, expected)


def test_nan_in_the_input_is_an_error():
    module, inputs = zoo.build()
    inputs[1, 0, 0, 0] = torch.nan
    with pytest.raises(bicam.BicamError, match="input holds NaN"):
        bicam.explain(module, inputs)


@pytest.mark.parametrize("squeeze", [False, True])
def test_one_logit_is_two_classes_with_a_sigmoid(squeeze, inputs):
    module = Wrapper(lambda s, x: probe(s, x).squeeze() if squeeze else probe(s, x), classes=1)
    result = bicam.explain(
        bicam.load(module, labels=["sick"]), inputs, classes=["not sick", "sick"]
    )
    assert bicam.explain(module, inputs).task == "one-output"
    z = module(inputs).detach().flatten()
    assert_same(result.probabilities, torch.stack([-z, z], 1).sigmoid())
    assert_same(result.values[:, 0], -result.values[:, 1])


def test_a_multi_label_head_uses_the_sigmoid_and_the_plain_logit():
    module = zoo.lively(zoo.hf("ViT", problem_type="multi_label_classification"))
    inputs = torch.randn(3, 32, 32)
    result = bicam.explain(module, inputs, target=1)
    assert_same(result.probabilities, result.logits.sigmoid())
    single = bicam.load(module, task="single-label")
    assert_same(result.values, bicam.explain(single, inputs, target=1, rivals=0).values)


def test_one_input_channel(photo):
    module = zoo.lively(zoo.timm_vit(in_chans=1))
    model = bicam.load(module, preprocess=bicam.Preprocess((32, 48), mean=0.5, std=0.25))
    for image in (photo, torch.randn(1, 1, 32, 48)):
        assert bicam.explain(model, image)._repr_png_().startswith(b"\x89PNG")


def test_threads_share_a_model_with_each_other_and_with_plain_inference():
    module, inputs = zoo.build(images=8)
    expected, logits = bicam.explain(module, inputs).values, module(inputs).detach()
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            (pool.submit(bicam.explain, module, x), pool.submit(module, x[None])) for x in inputs
        ]
    assert_same(torch.cat([job.result().values for job, _ in jobs]), expected)
    assert_same(torch.cat([job.result().detach() for _, job in jobs]), logits)


@pytest.mark.parametrize("method", ["bicam+", "lrp", "libragrad"])
def test_a_loop_holds_on_to_no_tensors_even_without_the_garbage_collector(method):
    module, inputs = zoo.build()

    def live_after(calls):
        for _ in range(calls):
            bicam.explain(module, inputs, top=2, method=method)
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.disable()
    try:
        assert live_after(2) == live_after(5)
    finally:
        gc.enable()
