"""Models with an image tower and a text tower: transformers' CLIP and SigLIP, and open_clip's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from PIL import Image
from torch import Tensor, nn

from bicam.errors import BicamError, failing_as, import_extra
from bicam.images import Preprocess
from bicam.models.adapter import lineage
from bicam.models.hub import Files
from bicam.models.registry import library_model
from bicam.models.transformers_processors import TOKENIZER_FILES, image_processor_of, tokenizer_of

OPEN_CLIP_CONFIG = "open_clip_config.json"
_OPEN_CLIP = {"open_clip.model.CLIP", "open_clip.model.CustomTextCLIP"}


class Towers(ABC):
    """`logits = exp(logit_scale) * cosine(image, text) + logit_bias`"""

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def embed_images(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def tokenize(self, texts: Sequence[str], tokenizer: Any = None) -> dict[str, Tensor]:
        """As the model was trained, with the model's own tokenizer unless one is given."""

    @abstractmethod
    def embed_tokens(self, **tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def preprocess(self, processor: Any = None) -> Preprocess | None:
        """The model's steps, from `processor` or its own. None where the usual ones do.

        The usual ones are `Preprocess.convert` of what the user gave, or else the adapter's.
        """

    @property
    def bias(self) -> Tensor | None:
        """Only a model that was trained with a sigmoid has one."""
        return getattr(self.model, "logit_bias", None)


def towers_of(module: nn.Module) -> Towers | None:
    if lineage(module) & _OPEN_CLIP:
        return _OpenClip(module)
    library = library_model(module)
    needed = ("get_image_features", "get_text_features", "logit_scale")
    if library and all(hasattr(library.model, name) for name in needed):
        return _Transformers(library.model)
    return None


def _too_long(text: str, limit: int) -> BicamError:
    return BicamError(f"a prompt is longer than the model's {limit} tokens: {text[:60]!r}...")


@final
class _Transformers(Towers):
    @property
    def _takes_patches(self) -> bool:
        """SigLIP 2's NaFlex models keep a photo's aspect, and are given it cut into patches."""
        return self.model.config.model_type == "siglip2"

    def embed_images(self, pixels: Tensor) -> Tensor:
        config = self.model.config.vision_config
        options: dict[str, Any] = {}
        if self._takes_patches:
            side = config.patch_size
            patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
            options["spatial_shapes"] = torch.tensor([patches.shape[1:3]] * len(pixels))
            pixels = patches.flatten(3).flatten(1, 2)
            options["pixel_attention_mask"] = pixels.new_ones(pixels.shape[:2], dtype=torch.int32)
        elif pixels.shape[2:] != (config.image_size, config.image_size):
            options["interpolate_pos_encoding"] = True
        return self.model.get_image_features(pixel_values=pixels, **options).pooler_output

    def tokenize(self, texts: Sequence[str], tokenizer: Any = None) -> dict[str, Tensor]:
        """SigLIP reads its last position, so it needs the full length that it was trained on."""
        tokenizer = tokenizer or tokenizer_of(self.model)
        limit = self.model.config.text_config.max_position_embeddings
        for text, ids in zip(texts, tokenizer(list(texts), verbose=False).input_ids, strict=True):
            if len(ids) > limit:
                raise _too_long(text, limit)
        is_siglip = self.bias is not None
        padding: Any = (
            {"padding": "max_length", "max_length": limit} if is_siglip else {"padding": True}
        )
        tokens = tokenizer(list(texts), return_tensors="pt", **padding)
        return {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}

    def embed_tokens(self, **tokens: Tensor) -> Tensor:
        return self.model.get_text_features(**tokens).pooler_output

    def preprocess(self, processor: Any = None) -> Preprocess | None:
        if not self._takes_patches:
            return None
        processor = getattr(processor, "image_processor", processor) or image_processor_of(
            self.model
        )
        return (
            Preprocess.convert(_Unpatched(processor)) if hasattr(processor, "patch_size") else None
        )


@final
@dataclass(frozen=True)
class _Unpatched:
    """A NaFlex processor, with its patches put back together as an image."""

    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        made, side = self.processor(image, return_tensors="pt"), self.processor.patch_size
        rows, cols = made["spatial_shapes"][0].tolist()
        patches = made["pixel_values"][0, : rows * cols].view(rows, cols, side, side, -1)
        return patches.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, cols * side)


@final
class _OpenClip(Towers):
    def embed_images(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels)

    def tokenize(self, texts: Sequence[str], tokenizer: Any = None) -> dict[str, Tensor]:
        """Its tokenizers cut in silence, so a text is also tokenized with room to spare."""
        limit, tokenizer = self.model.context_length, tokenizer or self._tokenizer()
        tokens, roomy = (tokenizer(list(texts), context_length=n) for n in (limit, 2 * limit))
        for text, own, whole in zip(texts, tokens, roomy, strict=True):
            if not torch.equal(own, whole[:limit]):
                raise _too_long(text, limit)
        return {"text": tokens}

    def _tokenizer(self) -> Any:
        open_clip = import_extra("open_clip", "open-clip")
        if name := getattr(self.model, "bicam_name", None):
            return open_clip.get_tokenizer(name)
        if self.model.vocab_size != (usual := open_clip.SimpleTokenizer()).vocab_size:
            raise BicamError("this open_clip model has its own tokenizer: give load() a tokenizer")
        return usual

    def embed_tokens(self, **tokens: Tensor) -> Tensor:
        return self.model.encode_text(tokens["text"])

    def preprocess(self, processor: Any = None) -> Preprocess | None:
        if processor is not None or not (
            config := getattr(self.model.visual, "preprocess_cfg", None)
        ):
            return None
        transform = import_extra("open_clip.transform", "open-clip")
        settings = transform.PreprocessCfg(**config)
        return Preprocess.convert(transform.image_transform_v2(settings, is_train=False))


def create_open_clip(name: str, tag: str | None) -> nn.Module:
    """By an architecture and its weights' tag, or by open_clip's `local-dir:` name."""
    open_clip = import_extra("open_clip", "open-clip")
    if tag is None and ":" not in name:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none are known"
        raise BicamError(f"name the weights too, as open_clip/{name}/TAG; its tags: {tags}")
    # Some weights were trained with QuickGELU, which open_clip uses only if it is told to.
    quick = bool(tag) and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False)
    with failing_as(f"open_clip cannot load {name}"):
        module = open_clip.create_model(name, tag, force_quick_gelu=quick, require_pretrained=True)
    module.bicam_name = name
    return module.eval()


def open_clip_from(files: Files) -> nn.Module:
    if "trust_remote_code" in str(files.read(OPEN_CLIP_CONFIG)):
        raise BicamError(f"{files} asks to run its own code, which bicam never does")
    files.require("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
    files.fetch_all(TOKENIZER_FILES)
    return create_open_clip(f"local-dir:{files.folder}", None)
