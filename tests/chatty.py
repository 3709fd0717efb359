"""Tiny vision-language models with random weights, each with its real processor class."""

from dataclasses import replace
from functools import cache

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import bicam

# Other words take several tokens, down to one for each byte.
KNOWN = "There is a cat dog on the table. What is here? User Assistant"
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}


def tokenizer(**special):
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    own.train_from_iterator([KNOWN, f" {KNOWN}"], trainer)
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=own, **ends, extra_special_tokens=special)


def template(image, gap):
    """`gap` comes before an answer: some models write the space themselves, and some need none."""
    return (
        "<s>{% for m in messages %}{{ m.role | capitalize }}:" + gap + "{% for c in m.content %}"
        "{{ c.text if c.type == 'text' else '" + image + "' }}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}Assistant:" + gap.strip(" ") + "{% endif %}"
    )


def text_config(words, **more):
    ids = {f"{end}_token_id": getattr(words, f"{end}_token_id") for end in ("bos", "eos", "pad")}
    return TEXT | ids | {"vocab_size": len(words)} | more


def smolvlm():
    """Tiles, an overview and a pixel shuffle."""
    words = tokenizer()
    images = tf.Idefics3ImageProcessor(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = tf.Idefics3Processor(images, words, 16, template("<image>", " "))
    config = tf.Idefics3Config(
        vision_config=VISION,
        text_config=text_config(words, model_type="llama"),
        image_token_id=processor.image_token_id,
        pad_token_id=words.pad_token_id,
        scale_factor=2,
    )
    return config, processor


def llava():
    """A centre crop, a class token, and a last layer that nothing reads."""
    words = tokenizer(image_token="<image>")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = tf.LlavaProcessor(
        images, words, 4, "default", template("<image>", " "), num_additional_image_tokens=1
    )
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**VISION),
        text_config=tf.LlamaConfig(**text_config(words)),
        image_token_index=words.image_token_id,
    )
    return config, processor


def qwen():
    """The photo's own resolution, as a list of patches, in windows of several sizes."""
    words = tokenizer(
        image_token="<|image_pad|>", video_token="<|video_pad|>", start="<|start|>", end="<|end|>"
    )
    size = {"shortest_edge": 16**2, "longest_edge": 64**2}
    images = tf.Qwen2VLImageProcessor(patch_size=4, size=size)
    chat = template("<|start|><|image_pad|><|end|>", "{{ '\\n' }}")
    processor = tf.Qwen2_5_VLProcessor(images, words, tf.Qwen2VLVideoProcessor(), chat)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    tower |= {"patch_size": 4, "window_size": 24, "fullatt_block_indexes": [2]}
    config = tf.Qwen2_5_VLConfig(
        vision_config=tower | {"out_hidden_size": 32},
        text_config=text_config(words, rope_parameters=rope),
        image_token_id=words.image_token_id,
        video_token_id=words.video_token_id,
        vision_start_token_id=words.start_id,
        vision_end_token_id=words.end_id,
    )
    return config, processor


def gemma():
    """A squeezed photo, pooled tokens that all see each other, and a sliding window."""
    words = tokenizer(image_token="<soft>", boi_token="<start>", eoi_token="<end>")
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = tf.Gemma3Processor(images, words, template("<start>", "{{ '\\n' }}"), 16)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    config = tf.Gemma3Config(
        vision_config=VISION | {"vision_use_head": False},
        text_config=text_config(words, **layers),
        mm_tokens_per_image=16,
        image_token_index=words.image_token_id,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
    )
    return config, processor


def llava_next():
    """Tiles of a padded photo, whose padding's tokens are dropped."""
    config, own = llava()
    shapes = [[32, 64], [64, 32], [64, 64]]
    images = tf.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=shapes
    )
    processor = tf.LlavaNextProcessor(
        images, own.tokenizer, 4, "default", own.chat_template, num_additional_image_tokens=1
    )
    parts = {"vision_config": config.vision_config, "text_config": config.text_config}
    index = config.image_token_id
    return tf.LlavaNextConfig(
        **parts, image_token_index=index, image_grid_pinpoints=shapes
    ), processor


FAMILIES = {build.__name__: build for build in (smolvlm, llava, qwen, gemma)}


def build(family, attention="sdpa"):
    """A new module and its processor. Weights are large enough for the image to matter."""
    config, processor = (FAMILIES | {"llava_next": llava_next})[family]()
    torch.manual_seed(1)
    module = tf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for weight in module.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=1.2 * weight[0].numel() ** -0.5)
    return module.eval(), processor


@cache
def model(family="smolvlm"):
    module, processor = build(family)
    return bicam.load(module, preprocess=processor)


def saved(family, folder):
    model(family).module.save_pretrained(folder)
    model(family).processor.save_pretrained(folder)
    return folder


def with_dependence(result, dependence):
    return replace(result, answer=replace(result.answer, dependence=tuple(dependence)))
