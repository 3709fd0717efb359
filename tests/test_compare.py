"""The maps of a cosine."""

import json

import plain
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
import zoo
from conftest import noise_photo, save_photo
from torch import nn
from zoo import assert_same

import bicam


class Towards(nn.Module):
    """The cosine with a fixed vector, with the image's own length held."""

    def __init__(self, encoder, other):
        super().__init__()
        self.encoder, self.other = encoder, F.normalize(other.detach())

    def forward(self, pixels):
        embedding = self.encoder(pixels)
        return embedding / embedding.norm().item() @ self.other.T


@pytest.mark.parametrize("pooling", ["token", "avg"])
def test_each_image_gets_the_map_of_the_cosine(pooling):
    encoder = zoo.lively(zoo.timm_vit(num_classes=0, global_pool=pooling))
    images = zoo.build(images=3)[1]
    result = bicam.compare(encoder, images[0], images[1:], method="bicam", batch_size=1)
    embeddings = encoder(images).detach()
    assert_same(result.scores[:, 0], F.cosine_similarity(embeddings[:1], embeddings[[1, 1, 2, 2]]))
    for values, (own, other) in zip(result.values, [(0, 1), (1, 0), (0, 2), (2, 0)], strict=True):
        score = Towards(encoder, embeddings[[other]])
        assert_same(values[0], plain.bicam(score, images[own], 0, "held"))


def test_each_image_is_run_once(model, photo):
    counts = []
    layer = model.module.patch_embed.proj
    layer.register_forward_pre_hook(lambda _, args: counts.append(len(args[0])))
    bicam.compare(model, photo, photo)
    counts.clear()
    result = bicam.compare(model, photo, [noise_photo(seed, (30, 50)) for seed in range(11)])
    assert (sum(counts), len(result), result.fast_path) == (12, 22, True)
    assert [result.heatmap(n).shape for n in (20, 21)] == [(40, 60), (50, 30)]


def test_a_duplicate_has_a_red_map(model, photo):
    result = bicam.compare(model, photo, photo, method="bicam")
    assert result.scores.flatten().tolist() == pytest.approx([1, 1])
    assert_same(result.values[0], result.values[1])
    assert result.values.sum() > 0.05


def test_an_own_module_must_be_declared_an_encoder():
    module, images = zoo.build()
    own = nn.Sequential(module, nn.Linear(module.num_classes, 4))
    with pytest.raises(bicam.BicamError, match="an embedding or logits"):
        bicam.compare(own, *images)
    result = bicam.compare(bicam.load(own, task="embedding"), *images)
    assert_same(result.scores[0], F.cosine_similarity(*own(images)[:, None]))


def test_a_classifier_is_compared_by_its_features():
    module, images = zoo.build()
    features = module.forward_head(module.forward_features(images), pre_logits=True).detach()
    assert_same(bicam.compare(module, *images).scores[0], F.cosine_similarity(*features[:, None]))


def clip_tower():
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    return tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**sizes, image_size=32))


@pytest.mark.parametrize(
    ("build", "pick"),
    [
        (lambda: zoo.hf("Dinov2", head="Model"), lambda m, x: m(x).pooler_output),
        (lambda: zoo.hf("ViT", head="Model"), lambda m, x: m(x).last_hidden_state[:, 0]),
        (lambda: zoo.hf("ViT"), lambda m, x: m.vit(x).last_hidden_state[:, 0]),
        (lambda: zoo.hf("Swin", head="Model"), lambda m, x: m(x).pooler_output),
        (clip_tower, lambda m, x: m(x).image_embeds),
    ],
)
def test_a_checkpoints_embedding(build, pick, tmp_path):
    module, images = zoo.lively(build()), torch.randn(2, 3, 32, 32)
    images = images.repeat(1, 1, 4, 4) if "Swin" in type(module).__name__ else images
    module.save_pretrained(tmp_path)
    wanted = pick(module, images).detach()
    assert_same(bicam.load(tmp_path, task="embedding").predict(images), wanted)
    assert_same(bicam.compare(tmp_path, *images).scores[0], F.cosine_similarity(*wanted[:, None]))


def test_what_needs_classes_refuses_an_embedding(model, folders, tmp_path):
    encoder = bicam.load(model, task="embedding")
    for call in (bicam.explain, bicam.attack, bicam.evaluate, bicam.view):
        with pytest.raises(bicam.BicamError, match="use compare"):
            call(encoder, folders)
    with pytest.raises(bicam.BicamError, match="use compare"):
        bicam.scan(encoder, folders, tmp_path / "run")
    with pytest.raises(bicam.BicamError, match="one query"):
        bicam.compare(model, folders, folders)


def test_the_command(command, model, photo, tmp_path):
    match = save_photo(tmp_path / "found/a.png", 1)
    (tmp_path / "found/broken.png").touch()
    status, out, err = command("compare", photo, "found", "--json")
    (found,) = json.loads(out)["matches"]
    wanted = bicam.compare(model, photo, match)
    assert (status, "broken.png" in err) == (1, True)
    assert found["cosine"] == pytest.approx(wanted.scores[0].item())
    assert_same(found["values"], wanted.values[:, 0])
    assert (tmp_path / "photo-bicam.png").exists()
    assert "cosine" in command("compare", photo, match, "-o", "pair.safetensors")[1]
    assert bicam.Explanation.load("pair.safetensors").labels == [["cosine"]] * 2
    assert command("compare", photo, match, "-o", match)[0] == 1


def test_top_keeps_the_best_matches_in_order(model, photo, folders):
    every = bicam.compare(model, photo, folders)
    best = 2 * every.scores[::2, 0].topk(3).indices
    wanted = every[torch.stack([best, best + 1], 1).flatten()]
    (folders / "broken.png").touch()
    found = bicam.compare(model, photo, folders, top=3, failures=(failures := []))
    assert (found.sources, len(failures)) == (wanted.sources, 1)
    assert_same(found.values, wanted.values)
    with pytest.raises(bicam.BicamError, match="top must"):
        bicam.compare(model, photo, folders, top=0)


def test_a_figure_has_a_line_for_each_pair_and_counts_pairs(model, photo, folders):
    figure = bicam.compare(model, photo, folders).plot()
    assert figure.texts[0].get_text() == "The first 6 of 12 pairs."
    assert len(figure.axes) == 6 * (4 + 2)  # Two photos and two maps, which have colour bars.


def test_the_difference_of_the_querys_maps_explains_why_one_match_won():
    encoder, images = zoo.lively(zoo.timm_vit(num_classes=0)), zoo.build(images=3)[1]
    pairs = bicam.compare(encoder, images[0], images[1:], method="bicam")
    first, second = F.normalize(encoder(images[1:]).detach()).split(1)
    lead = plain.bicam(Towards(encoder, first - second), images[0], 0, "held")
    assert_same(pairs.values[0, 0] - pairs.values[2, 0], lead * (first - second).norm())


def test_the_command_ranks_and_checks(command, model, photo, folders):
    every = json.loads(command("compare", photo, folders, "--json")[1])["matches"]
    cosines = [match["cosine"] for match in every]
    assert (len(every), cosines) == (12, sorted(cosines, reverse=True))
    words = "compare", photo, folders, "--top", 2, "--check"
    best = json.loads(command(*words, "--json")[1])["matches"]
    assert [match["match"] for match in best] == [match["match"] for match in every[:2]]
    pair = bicam.compare(model, photo, best[1]["match"])
    found = [best[1]["check"][side]["without_red"] for side in ("query", "match")]
    assert_same(found, bicam.check(model, pair.sources, pair).without_red[:, 0])
    assert command(*words)[1].count(" without red, ") == 4
