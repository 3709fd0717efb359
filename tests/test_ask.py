"""`ask`, on tiny vision-language models."""

import gc
import io
import json
from concurrent.futures import ThreadPoolExecutor

import chatty
import numpy as np
import plain_words as plain
import pytest
import torch
import transformers as tf
import zoo
from conftest import noise_photo, save_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from zoo import assert_same

import bicam
from bicam.asking.words import encode, split
from bicam.explanation.answer import Answer, times
from bicam.images import measure_views

PHOTO, QUESTION, ANSWER = noise_photo(), "What is here?", "There is a cat on the zebra."
RAW = {"depths": (0, 1), "smoothing": 0}
PANNING = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
PANNING |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
each_family = pytest.mark.parametrize("family", chatty.FAMILIES)


def ask(family="smolvlm", photo=PHOTO, **options):
    model = chatty.model(family) if isinstance(family, str) else family
    return bicam.ask(model, photo, QUESTION, **{"answer": ANSWER} | options)


def predicting(family, word, photo=PHOTO, before="There is a"):
    model = chatty.model(family)
    return plain.last_word(model.module, model.processor, photo, QUESTION, before, word)


def chance(*where, **options):
    """The word's log-probability."""
    return plain.log_probability(*predicting(*where, **options)).detach()


def plain_maps(family, score):
    return plain.layer_maps(family, plain.tower_terms(chatty.model(family).module, score))


@each_family
def test_the_answer_is_the_models_own_greedy_one(family):
    model = chatty.model(family)
    inputs, length = plain.inputs_of(model.processor, PHOTO, QUESTION)
    tokens = model.module.generate(**inputs, do_sample=False, max_new_tokens=6)[0, length:]
    result = ask(family, answer=None, max_tokens=6)
    assert result.text == model.processor.decode(tokens, skip_special_tokens=True).strip()
    assert result.answer.cut_short
    assert result.labels == [[result.text[start:end] for start, end in result.answer.spans]]


def test_an_answer_stops_at_its_end_and_is_never_sampled():
    module, processor = chatty.build("llava")
    inputs, length = plain.inputs_of(processor, PHOTO, QUESTION)
    tokens = module.generate(**inputs, do_sample=False, max_new_tokens=9)[0, length:].tolist()
    module.generation_config.update(do_sample=True, temperature=9.0, eos_token_id=[tokens[-1]])
    result = ask(bicam.load(module, preprocess=processor), answer=None)
    assert result.text == processor.decode(tokens[: tokens.index(tokens[-1])]).strip()
    assert not result.answer.cut_short


@each_family
@pytest.mark.parametrize("word", ["cat", "zebra"])
def test_a_words_map_and_numbers_follow_the_plain_formula(family, word):
    result = ask(family, answer=f"There is a {word}.", words=word, **RAW)
    layers = plain_maps(family, lambda: plain.word_score(*predicting(family, word)))
    assert_same(result.values[0], layers.sum(0)[None], 1e-3)
    assert result.values.min() < 0 < result.values.max()

    assert (len(predicting(family, word)[1]) > 1) == (word == "zebra")
    seen, unseen = chance(family, word), chance(family, word, photo=None)
    assert_same(result.scores, [[seen]])
    assert_same(result.probabilities[0, 3], seen.exp(), 1e-3)
    assert result.dependence.item() == pytest.approx((seen - unseen).item(), abs=1e-4)


def test_depths_choose_layers_and_smoothing_blurs():
    layers = plain_maps("gemma", lambda: plain.word_score(*predicting("gemma", "cat")))
    middle = ask("gemma", words="cat", depths=(1 / 3, 2 / 3), smoothing=0)
    assert_same(middle.values[0, 0], layers[1])
    total, weights = (
        ndimage.gaussian_filter(each, 1.5, mode="constant", truncate=9)
        for each in (layers.sum(0).numpy(), np.ones((8, 8)))
    )
    blurred = ask("gemma", words="cat", depths=(0, 1), smoothing=1.5)
    assert_same(blurred.values[0, 0], total / weights)


@pytest.mark.parametrize(
    ("family", "word", "other"),
    [
        ("smolvlm", "cat", "dog"),
        ("qwen", "cat", "yak"),
        ("llava", "zebra", "zebu"),
        ("gemma", "3", "dog"),
    ],
)
def test_versus_maps_the_difference_of_two_log_probabilities(family, word, other):
    result = ask(family, answer=f"There is a {word}.", words=3, versus=other, **RAW)
    own, rival = (
        plain_maps(family, lambda each=each: plain.log_probability(*predicting(family, each)))
        for each in (word, other)
    )
    assert_same(result.values[0, 0], (own - rival).sum(0), 1e-3)
    assert_same(result.scores, [[chance(family, word) - chance(family, other)]], 1e-3)
    assert result.names[result.versus[0]] == other


def test_versus_alone_takes_the_place_where_it_is_likeliest():
    words = ["There", "is", "a", "cat"]
    chances = [chance("gemma", "dog", before=" ".join(words[:number])) for number in (1, 2, 3)]
    first = ask("gemma", answer="dog").scores[0, 0]
    result = ask("gemma", answer=" ".join(words), versus="dog")
    assert result.classes.tolist() == [[torch.stack([first, *chances]).argmax()]]


@each_family
def test_tam_follows_the_plain_formula(family):
    model, answer = chatty.model(family), "There is a cat"
    result = ask(family, answer=answer, words=-1, method="tam")
    expected = plain.tam(family, model.module, model.processor, PHOTO, QUESTION, answer)
    assert_same(result.values[0, 0], expected, 1e-3)
    assert not result.signed
    assert_same(result.dependence, ask(family, answer=answer, words=-1).dependence, 1e-3)


@each_family
def test_the_grid_covers_what_the_processor_kept(family):
    result = ask(family, noise_photo(size=(240, 160)), words=0)
    expected = (0, 40, 160, 160) if family == "llava" else (0, 0, 160, 240)
    assert result.geometry[0].seen == pytest.approx(expected, abs=1)
    assert result.heatmap().shape == (160, 240)


@pytest.mark.parametrize("family", [*chatty.FAMILIES, "llava_next", "panned gemma"])
@pytest.mark.parametrize("size", [(150, 64), (70, 130)])
def test_a_spot_changes_the_map_where_it_lies(family, size):
    """With no positions and no biases, a patch of the mean colour has no value in layer one."""
    module, processor = chatty.build(family.removeprefix("panned "))
    processing = {"image_mean": [1e-9] * 3}  # SmolVLM would drop a tile of zeros.
    processing |= PANNING if family == "panned gemma" else {}
    for name, weight in module.named_parameters():
        if "position_embedding" in name or name.endswith("bias"):
            weight.data.zero_()
    x, y = size[0] // 2 + 19, size[1] // 2 - 17
    photo = Image.new("RGB", size)
    photo.paste((250, 90, 30), (x - 2, y - 2, x + 2, y + 2))
    model = bicam.load(module, preprocess=processor)
    result = ask(model, photo, words=3, depths=(0, 0.3), smoothing=0, processing=processing)
    heat = result.heatmap().abs().numpy()
    assert ndimage.center_of_mass(heat) == pytest.approx((y, x), abs=max(size) / 16)


@settings(max_examples=10)
@given(st.integers(40, 200), st.integers(40, 200))
def test_tiles_part_the_photo_and_the_overview_spans_it(height, width):
    images = chatty.model().processor.image_processor
    views = measure_views(lambda p: images(p, return_tensors="pt").pixel_values, height, width)
    *tiles, overview = views.boxes
    assert overview == pytest.approx((0, 0, height, width), abs=1.5)
    rows, cols = round(height / tiles[0].height), round(width / tiles[0].width)
    for number, tile in enumerate(tiles):
        row, col = divmod(number, cols)
        expected = row * height / rows, col * width / cols, height / rows, width / cols
        assert tile == pytest.approx(expected, abs=1.5)


def test_a_changed_processor_is_measured_again():
    module, processor = chatty.build("smolvlm")
    model = bicam.load(module, preprocess=processor)
    assert ask(model, words=0).values.shape[2:] == (16, 24)
    processor.image_processor.do_image_splitting = False
    assert ask(model, words=0).values.shape[2:] == (8, 8)
    assert ask("gemma", words=0).values.shape[2:] == (8, 8)
    assert ask("gemma", words=0, processing=PANNING).values.shape[2:] == (8, 16)


def test_chosen_words_have_the_maps_of_the_whole_answer():
    steps = []
    whole = ask(answer="A cat, a dog.")
    some = ask(answer="A cat, a dog.", words=[-1, "a"], progress=lambda *s: steps.append(s))
    assert whole.labels == [["A", "cat", "a", "dog"]]
    assert some.classes.tolist() == [[3, 0, 2]]
    assert_same(some.values, whole.values[:, [3, 0, 2]])
    assert_same(some.dependence, whole.dependence[:, [3, 0, 2]])
    assert steps == [(done, 4) for done in range(5)]


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]) | st.just(" "), max_size=20))
def test_each_words_tokens_spell_it(text):
    tokenizer = chatty.model().processor.tokenizer
    tokens = encode(tokenizer, text)
    found, words = split(tokenizer, tokens)
    assert found == text.strip()
    for word in words:
        assert found[slice(*word.span)] == word.text
        assert word.text in tokenizer.decode(tokens[word.tokens])
    answer = Answer("", found, tuple(word.span for word in words), ())
    assert "".join(piece for piece, _ in answer.pieces()) == found


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('It\'s a "t-shirt" - 3.5%, or -2.', ["It's", "a", "t-shirt", "3.5%", "or", "-2"]),
        ("猫がいる。", ["猫", "が", "い", "る"]),
        ("1. café\n2. **tea**", ["1", "café", "2", "tea"]),
    ],
)
def test_what_a_word_is(text, expected):
    tokenizer = chatty.model().processor.tokenizer
    assert [word.text for word in split(tokenizer, encode(tokenizer, text))[1]] == expected


@each_family
def test_eager_attention_gives_the_same_map(family):
    module, processor = chatty.build(family, "eager")
    result = ask(bicam.load(module, preprocess=processor), words=3)
    assert_same(result.values, ask(family, words=3).values, 1e-3)


@each_family
def test_attention_by_rows_keeps_the_map(family, monkeypatch):
    expected = ask(family, words=3).values
    monkeypatch.setattr("bicam.tracing.passes.tower._ROWS", 3)
    by_rows = ask(family, words=3).values
    assert_same(by_rows, expected)
    assert not torch.equal(by_rows, expected)


def test_a_large_activations_halved_slopes_keep_the_map(monkeypatch):
    expected = ask(words=3).values
    monkeypatch.setattr("bicam.tracing.passes.tower._LARGE", 0)
    halved = ask(words=3).values
    assert_same(halved, expected, 2e-3)
    assert not torch.equal(halved, expected)


def test_a_model_in_training_or_bfloat16_works_and_is_left_as_it_was():
    module, processor = chatty.build("smolvlm")
    module.train()
    model, expected = bicam.load(module, preprocess=processor), ask(words=3).values
    with torch.inference_mode():
        assert_same(ask(model, words=3).values, expected)
    assert module.training
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert_same(ask(bicam.load(model, dtype="bfloat16"), words=3).values, expected, 0.15)


def test_lora_gives_the_map_of_its_merged_weights():
    import peft

    module, processor = chatty.build("llava")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(module, config)
    result = ask(bicam.load(tuned, preprocess=processor), words=3)
    merged = bicam.load(tuned.merge_and_unload(), preprocess=processor)
    assert_same(result.values, ask(merged, words=3).values, 1e-3)


def test_no_tensor_waits_for_the_garbage_collector():
    module, processor = chatty.build("smolvlm")
    model = bicam.load(module, preprocess=processor)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        ask(model, words=3)
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_two_threads_share_a_model():
    photos = [noise_photo(seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda photo: ask("qwen", photo, words=3), photos))
    for photo, result in zip(photos, results, strict=True):
        assert_same(result.values, ask("qwen", photo, words=3).values)


def test_a_turned_photo_is_asked_about_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert_same(ask(photo=tmp_path / "turned.png", words=3).values, ask(words=3).values)


def test_a_saved_answer_opens_whole(tmp_path):
    result = ask(words="cat", versus="dog")
    result.save(tmp_path / "answer.safetensors")
    opened = bicam.Explanation.load(tmp_path / "answer.safetensors")
    assert (opened.answer, opened.names) == (result.answer, result.names)
    assert (opened.settings, opened.geometry) == (result.settings, result.geometry)
    assert torch.equal(opened.heatmap(), result.heatmap())
    assert torch.equal(opened.scores, result.scores)


def titles(figure):
    return [text.get_text() for axes in figure.axes for text in (axes.title, *axes.texts)]


def test_the_figure_has_the_answer_and_a_panel_per_word_that_depends_on_the_photo():
    result = chatty.with_dependence(ask(answer="A $cat$ on dog"), [0.1, 3, -0.2, -1])
    figure = result.plot()
    assert [title for title in titles(figure) if title in result.names] == ["$cat$", "dog"]
    assert any("\u00d720 with the photo" in title for title in titles(figure))
    assert "A $cat$ on dog" in "".join(text.get_text() for text in figure.texts)
    fills = [box.get_facecolor() for box in figure.artists]
    assert [red > blue for red, _, blue, _ in fills] == [True, True, False, False]
    assert fills[0][3] < 0.05 < fills[3][3] < fills[1][3]
    assert Image.open(io.BytesIO(result._repr_png_())).width > 500


def test_the_figure_shows_a_chosen_word_whatever_its_dependence():
    result = chatty.with_dependence(ask(answer="A cat", words="A"), [0, 3])
    assert "A" in titles(result.plot())


def test_a_dependence_reads_as_a_factor():
    assert [*map(times, np.log([1, 2, 1 / 8, 1234]))] == ["×1", "×2", "÷8", "×1200"]  # noqa: RUF001


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"photo": [PHOTO, PHOTO]}, "one image, not 2"),
        ({"photo": np.zeros((5, 32, 32, 3), np.uint8)}, "video's frames"),
        ({"photo": torch.zeros(3, 32, 32)}, "float tensor"),
        ({"answer": " "}, "answer must be a text"),
        ({"answer": "..."}, "holds no word"),
        ({"answer": "caf\udce9"}, "not valid Unicode"),
        ({"answer": "a <image>"}, "control token"),
        ({"answer": "cat " * 2100}, "reads at most 2048"),
        ({"words": "horse"}, "no word 'horse'; its words: There is a cat"),
        ({"words": 7}, "use 0 to 6"),
        ({"words": []}, "words is empty"),
        ({"words": 1.5}, "a text or a number"),
        ({"words": [1, 2], "versus": "dog"}, "against one word"),
        ({"words": "cat", "versus": "cat"}, "which is the word"),
        ({"method": "rollout"}, "bicam., tam"),
        ({"method": "tam", "versus": "dog"}, "unsigned"),
        ({"temperature": 2}, "no setting 'temperature'"),
        ({"depths": (1, 0)}, "lower share first"),
        ({"smoothing": -1}, "positive"),
        ({"processing": "fast"}, "a dict"),
        ({"processing": {"size": "large"}}, "the processor failed"),
        ({"max_tokens": 0}, "at least 1"),
        ({"family": "llava", "depths": (0.9, 1)}, "reads none of the tower's layers"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(bicam.BicamError, match=cause):
        ask(**options)


def test_a_video_is_refused(tmp_path):
    PHOTO.save(tmp_path / "clip.gif", save_all=True, append_images=[noise_photo(1)])
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    with Image.open(tmp_path / "clip.gif") as opened:
        for video in (tmp_path / "clip.gif", tmp_path / "clip.mp4", opened):
            with pytest.raises(bicam.BicamError, match="is a video"):
                ask(photo=video)


def test_the_wrong_kind_of_model_is_refused(tmp_path):
    writer = tf.LlamaForCausalLM(tf.LlamaConfig(**chatty.TEXT, vocab_size=9))
    writer.save_pretrained(tmp_path)
    for model in (writer, tmp_path):
        with pytest.raises(bicam.BicamError, match="text-only model"):
            bicam.ask(model, PHOTO, QUESTION)
    with pytest.raises(bicam.BicamError, match="use explain"):
        ask(zoo.small_model())
    with pytest.raises(bicam.BicamError, match="use ask"):
        bicam.explain(chatty.model(), PHOTO)
    with pytest.raises(bicam.BicamError, match="of an answer's words"):
        bicam.check(zoo.small_model(), PHOTO, ask())
    module, processor = chatty.build("llava")
    with pytest.raises(bicam.BicamError, match="comes with no processor"):
        ask(module)
    with pytest.raises(bicam.BicamError, match="its whole processor"):
        bicam.load(module, preprocess=processor.image_processor)


def test_nan_is_an_error():
    module, processor = chatty.build("llava")
    module.lm_head.weight.data[5] = torch.nan
    with pytest.raises(bicam.BicamError, match="NaN"):
        ask(bicam.load(module, preprocess=processor))


@each_family
def test_the_command_reads_a_saved_model_and_gives_the_functions_numbers(family, command, tmp_path):
    photo, folder = save_photo(tmp_path / "photo.png"), chatty.saved(family, tmp_path / "model")
    flags = "--answer", ANSWER, "-w", "cat", "-w", "0", "--json", "-o", "out.safetensors"
    status, out, _ = command("ask", photo, QUESTION, *flags, model=folder)
    words, expected = json.loads(out)["words"], ask(family, words=["cat", 0])
    assert status == 0
    assert_same([words[3]["values"], words[0]["values"]], expected.values[0])
    assert_same([word["dependence"] for word in words], expected.answer.dependence)
    assert words[1]["values"] is None
    assert bicam.Explanation.load("out.safetensors").text == ANSWER


def test_the_command_prints_the_answer_and_writes_a_figure_or_a_page(command, photo, tmp_path):
    def run(*flags):
        return command("ask", photo, QUESTION, *flags, model="chatty:model")

    status, out, _ = run("--answer", "A [red]cat\x1b.", "-w", "0", "--versus", "dog")
    assert status == 0
    assert all(part in out for part in ("A [red]cat\ufffd.", "with the photo", "versus", "dog"))
    assert Image.open(tmp_path / "photo-bicam.png").width > 500
    assert "cut short" in run("--max-tokens", "3", "-o", "page.html")[1]
    assert QUESTION in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("setting", "rows"), [("do_image_splitting=False", 8), ('size={"longest_edge": 128}', 24)]
)
def test_the_command_changes_the_processor(setting, rows, command, photo, tmp_path):
    flags = "--answer", "cat", "--processing", setting, "-o", "out.safetensors"
    command("ask", photo, QUESTION, *flags, model=chatty.saved("smolvlm", tmp_path / "model"))
    assert bicam.Explanation.load("out.safetensors").values.shape[2] == rows


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["photo.png", "photo.png", QUESTION], "one image, not 2"),
        (["photo.png", "What", "is", "here?"], "in quotes"),
        (["missing.png", QUESTION], "missing.png"),
        (["photo.png", QUESTION, "-o", "photo.png"], "photo.png"),
        (["photo.png", QUESTION, "--processing", "tiles=false"], "no setting 'tiles'"),
        (["photo.png", QUESTION, "--processing", "do_pad"], "KEY=JSON"),
        (["photo.png", QUESTION, "--method", "tam", "-o", "page.html"], "unsigned"),
    ],
)
def test_the_command_refuses(words, cause, command, photo):
    before = photo.read_bytes()
    status, _, error = command("ask", *words, model="chatty:model")
    assert (status, photo.read_bytes()) == (1, before)
    assert cause in error


def test_a_photo_of_twelve_bits_takes_its_range(command, tmp_path):
    grey = np.asarray(PHOTO.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 16).save(path := tmp_path / "deep.png")
    with pytest.raises(bicam.BicamError, match="value_range"):
        ask(photo=path)
    wanted = ask(photo=grey, words="cat").values
    assert_same(ask(photo=path, words="cat", value_range=(0, 4080)).values, wanted)
    words = "ask", path, QUESTION, "--answer", ANSWER, "-w", "cat", "-o", "out.safetensors"
    assert command(*words, "--value-range", "0,4080", model="chatty:model")[0] == 0
    assert_same(bicam.Explanation.load("out.safetensors").values, wanted)
    assert "two finite numbers" in command(*words, "--value-range", "12", model="chatty:model")[2]
