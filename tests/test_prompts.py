"""Texts as classes, against the libraries' own forward passes on tiny random models."""

import json
import string

import plain
import pytest
import torch
import transformers as tf
import zoo
from conftest import noise_photo
from torch import nn
from zoo import assert_same

import bicam
from bicam.models import prompts as prompting

PROMPTS = ["a cat", "a dog, running", "a photo of an eel."]
SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
LIMIT = 32


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path / "cache")


def letters(names):
    """A tokenizer of single letters, which ends each text with token 2."""
    import tokenizers as tk

    vocabulary = {c: i for i, c in enumerate(["<pad>", "<unk>", "<end>", *string.printable])}
    inner = tk.Tokenizer(tk.models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.post_processor = tk.processors.TemplateProcessing("$A <end>", None, [("<end>", 2)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", model_input_names=names
    )


def saved(family, folder):
    """A checkpoint, and a function that gives its own logits."""
    text = SIZES | {"vocab_size": 110, "max_position_embeddings": LIMIT, "bos_token_id": 1}
    text |= {"pad_token_id": 0, "eos_token_id": 2}
    vision = SIZES | {"patch_size": 8} | ({} if family == "Siglip2" else {"image_size": 32})
    config = getattr(tf, f"{family}Config")(text_config=text, vision_config=vision)
    module = zoo.lively(getattr(tf, f"{family}Model")(config))
    square = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
    options = {"patch_size": 8, "max_num_patches": 30} if family == "Siglip2" else square
    images = getattr(tf, f"{family}ImageProcessor")(**options)
    tokenizer = letters(["input_ids"] + ["attention_mask"] * (family == "CLIP"))
    for part in (module, images, tokenizer):
        part.save_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)

    def logits(texts, photo):
        padding = (
            {"padding": True}
            if family == "CLIP"
            else {"padding": "max_length", "max_length": LIMIT}
        )
        tokens = tokenizer(list(texts), return_tensors="pt", **padding)
        return module(**tokens, **images(photo, return_tensors="pt")).logits_per_image.detach()

    return logits


@pytest.mark.parametrize("family", ["CLIP", "Siglip", "Siglip2"])
def test_logits_and_probabilities_are_the_models_own(family, tmp_path):
    wanted = saved(family, tmp_path)(PROMPTS, noise_photo())
    result = bicam.explain(bicam.load(tmp_path, prompts=PROMPTS), noise_photo(), classes="all")
    assert_same(result.logits, wanted)
    assert_same(result.probabilities, wanted.softmax(1) if family == "CLIP" else wanted.sigmoid())
    assert (result.labels, result.fast_path) == ([PROMPTS], True)
    assert result.values.shape[2:] == ((4, 6) if family == "Siglip2" else (4, 4))


@pytest.fixture
def siglip(tmp_path):
    saved("Siglip", tmp_path / "model")
    return bicam.load(tmp_path / "model", prompts=PROMPTS)


class Score(nn.Module):
    """A prompt's logit less the everyday prompts' mean, with the image's length held."""

    def __init__(self, towers, prompt):
        super().__init__()
        tokens = letters(["input_ids"])(
            [prompt, *prompting.EVERYDAY],
            padding="max_length",
            max_length=LIMIT,
            return_tensors="pt",
        )
        texts = nn.functional.normalize(towers.get_text_features(**tokens).pooler_output.detach())
        self.direction = (texts[:1] - texts[1:].mean(0)) * towers.logit_scale.detach().exp()
        self.tower = towers.vision_model

    def forward(self, pixels):
        embedding = self.tower(pixels).pooler_output
        return embedding / embedding.norm().item() @ self.direction.T


def test_a_prompt_stands_against_everyday_ones_whatever_else_is_asked(siglip):
    image = torch.randn(3, 32, 32)
    result = bicam.explain(siglip, image, target=1, method="bicam")
    score = Score(siglip.module.model, PROMPTS[1])
    record = plain.Recorder(score, image, cut=True, hold_norms=True)
    pool, gradient = record.layers[-1], record.gradients(0, "O")[-1]
    wanted = torch.einsum("whij,whjd,whid->j", (pool.S / 2).softmax(-1), pool.V, gradient)
    assert_same(result.values[0, 0], wanted.view(4, 4))
    alone = bicam.load(siglip, prompts=PROMPTS[1])
    assert_same(bicam.explain(alone, image, method="bicam").values, result.values)
    both = bicam.explain(siglip, image, classes=[0, 1]).values
    contrast = bicam.explain(siglip, image, target=0, versus=1).values
    assert_same(contrast[:, 0], both[:, 0] - both[:, 1])


def test_legrad_pools_each_layers_tokens(siglip):
    image, score = torch.randn(1, 3, 32, 32), Score(siglip.module.model, PROMPTS[0])
    tower, wanted = score.tower, 0
    for tokens in tower(image, output_hidden_states=True).hidden_states[1:]:
        pool = nn.Sequential(tower.post_layernorm, tower.head)
        record = plain.Recorder(pool, tokens[0].detach(), cut=True)
        embedding, layer = record.logits, record.layers[0]
        pull = plain.grad(embedding / embedding.norm().item() @ score.direction[0], layer.O)
        wanted += (pull @ layer.V.mT).relu().mean((0, 1, 2))
    assert_same(
        bicam.explain(siglip, image, target=0, method="legrad").values[0, 0], wanted.view(4, 4)
    )


def test_one_prompt_of_a_softmax_shows_its_logit(tmp_path):
    saved("CLIP", tmp_path)
    result = bicam.explain(bicam.load(tmp_path, prompts=["a cat"]), noise_photo())
    assert (result.logits.shape, bool(result.values.std() > 0)) == ((1, 1), True)
    shown = [text.get_text() for axes in result.plot().axes for text in axes.texts]
    assert not any("p = " in text for text in shown)


def test_texts_are_encoded_once_and_the_everyday_ones_kept(siglip, photo):
    counts = []
    siglip.module.model.text_model.embeddings.register_forward_hook(
        lambda _, args, output: counts.append(len(output))
    )
    before = bicam.explain(siglip, photo).values
    assert counts == []
    assert_same(bicam.explain(bicam.load(siglip, prompts=PROMPTS), photo).values, before)
    assert sum(counts) == len(PROMPTS) + 1
    siglip.module.model.text_model.head.weight.data *= -1
    bicam.load(siglip, prompts=PROMPTS)
    assert sum(counts) > len(prompting.EVERYDAY)


def test_a_comma_is_text_and_a_prompt_is_found_by_its_thing(siglip, photo, tmp_path):
    assert bicam.explain(
        siglip, photo, classes=["Cat", "eel", "a dog, running"]
    ).classes.tolist() == [[0, 2, 1]]
    with pytest.raises(bicam.BicamError, match="unknown class"):
        bicam.explain(siglip, photo, target="running")
    long = bicam.load(siglip, prompts=["a dog, running through snow"])
    bicam.explain(long, photo).save(tmp_path / "e.safetensors")
    figure = bicam.Explanation.load(tmp_path / "e.safetensors").plot()
    assert figure.axes[1].get_title() == "a dog, running through snow"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["x" * LIMIT]}, f"longer than the model's {LIMIT} tokens"),
        ({"prompts": []}, "one or more"),
        ({"prompts": ["a", "a"]}, "twice"),
        ({"prompts": {"a", "b"}}, "no order"),
        ({"prompts": ["a"], "labels": ["b", "c"]}, "2 labels for 1 prompts"),
        ({"prompts": ["a"], "task": "regression"}, "prompts are classes"),
    ],
)
def test_wrong_prompts_say_why(options, message, siglip):
    bicam.load(siglip, prompts=["x" * (LIMIT - 1)])
    with pytest.raises(bicam.BicamError, match=message):
        bicam.load(siglip, **options)


def test_a_model_with_no_text_tower_or_no_prompts_says_so(model, siglip, tmp_path):
    with pytest.raises(bicam.BicamError, match="no text tower"):
        bicam.load(model, prompts=PROMPTS)
    with pytest.raises(bicam.BicamError, match="give prompts"):
        bicam.load(tmp_path / "model")


def test_everything_that_takes_classes_takes_prompts(command, siglip, folders, tmp_path):
    (folders / "kitty").rename(folders / "cat")
    (tmp_path / "prompts.txt").write_text("a cat\n\na dog\r\nan eel\n", "utf-16")

    def run(*words):
        status, out, err = command(*words, "--prompts", "prompts.txt", model="./model")
        assert status == 0, err
        return out

    photo = folders / "cat/2.png"
    maps = json.loads(run("explain", photo, "--prompt", "snow, melting", "--json"))["images"][0][
        "maps"
    ]
    assert {entry["label"] for entry in maps} == {"a cat", "a dog", "an eel", "snow, melting"}
    assert (
        json.loads(run("scan", folders, "-o", "run", "--report", "r.html", "--json"))["labelled"]
        == 12
    )
    assert "an eel" in (tmp_path / "r.html").read_text()
    scores = json.loads(run("evaluate", folders, "--steps", 2, "--metric", "sanity", "--json"))
    assert next(r["mean"] for r in scores if r["score"] == "random_head") < 0.9
    (attacked,) = bicam.attack(siglip, photo, budget=64, steps=20)
    assert bicam.explain(siglip, attacked.image).labels == [[attacked.after]] != [[attacked.before]]


@pytest.mark.parametrize("sigmoid", [False, True])
def test_open_clip(sigmoid, tmp_path):
    import open_clip
    from safetensors.torch import save_model

    config = {
        "embed_dim": 16,
        "vision_cfg": {
            "image_size": 32,
            "layers": 2,
            "width": 24,
            "head_width": 12,
            "patch_size": 8,
        },
        "text_cfg": {"context_length": 12, "width": 8, "heads": 2, "layers": 1},
    } | ({"init_logit_bias": -1.0} if sigmoid else {})
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_model(zoo.lively(open_clip.CLIP(**config)), tmp_path / "open_clip_model.safetensors")
    module, _, pipeline = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    image = pipeline(noise_photo())[None]
    wanted = module.eval().get_logits(image, open_clip.tokenize(PROMPTS, 12))[0].detach()
    for source in (tmp_path, module):
        model = bicam.load(source, prompts=PROMPTS)
        result = bicam.explain(model, noise_photo())
        assert_same(result.probabilities, wanted.sigmoid() if sigmoid else wanted.softmax(1))
        assert result.fast_path
    assert_same(
        bicam.load(module, task="embedding").predict(noise_photo()),
        module.encode_image(image).detach(),
    )
    with pytest.raises(bicam.BicamError, match="longer than"):
        bicam.load(module, prompts=["very " * 11])
    with pytest.raises(bicam.BicamError, match=r"name the weights.*openai"):
        bicam.load("open_clip/ViT-B-32", prompts=PROMPTS)


def test_the_command_adds_a_rival_that_is_no_prompt_yet(command, siglip, photo):
    words = "explain", photo, "--prompt", "a cat", "--json"
    status, out, err = command(*words, "--versus", "a bus", model="./model")
    (found,) = json.loads(out)["images"][0]["maps"]
    assert (status, err.splitlines()[-1]) == (0, "added the prompt 'a bus'")
    both = bicam.load(siglip, prompts=["a cat", "a bus"])
    assert_same(found["values"], bicam.explain(both, photo, target=0, versus=1).values[0, 0])
    for known in ("dog", "1"):
        assert command(*words, "--prompt", "a dog", "--versus", known, model="./model")[2] == ""
