"""Making texts the classes of a model with two towers."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.batching import in_batches
from bicam.errors import BicamError
from bicam.files import PathLike, is_path, load_tensors, read_text, save_tensors
from bicam.models.freezing import frozen
from bicam.models.towers import Towers, towers_of

_THINGS = (
    *("a wall", "the floor", "the sky", "grass", "a road", "water", "a tree", "a building"),
    *("a window", "a room", "a street", "a field", "a mountain", "a fence", "a book", "a lamp"),
    *("a shoe", "a bag", "a clock", "a toy", "food", "fruit", "a flower", "a rock", "a fish"),
    *("an insect", "a machine", "a tool", "clothes", "a sign", "a shelf", "a door"),
)
EVERYDAY = (*_THINGS, *(f"a photo of {thing}." for thing in _THINGS))
"""Their mean is what a prompt stands against. What all texts share says nothing of any one."""


class PromptLogits(NamedTuple):
    logits: Tensor
    neutral: Tensor
    """The mean logit of the everyday prompts, `[images, 1]`."""


@final
class Prompted(nn.Module):
    """A classifier whose classes are prompts. The texts are encoded once, here."""

    texts: Tensor

    def __init__(self, model: nn.Module, prompts: Sequence[str], tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        towers = self.towers
        own, everyday = (towers.tokenize(texts, tokenizer) for texts in (prompts, EVERYDAY))
        with frozen(model), torch.no_grad():
            texts = torch.cat([_embedded(towers, own), _neutral(towers, everyday)])
        self.register_buffer("texts", texts)

    @property
    def towers(self) -> Towers:
        found = towers_of(self.model)
        assert found is not None
        return found

    def forward(self, pixels: Tensor) -> PromptLogits:
        towers = self.towers
        embeddings = towers.embed_images(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            cosines = F.normalize(embeddings.float()) @ self.texts.float().T
        logits = towers.model.logit_scale.float().exp() * cosines
        logits = logits if towers.bias is None else logits + towers.bias.float()
        return PromptLogits(logits[:, :-1], logits[:, -1:])


def read_prompts(source: PathLike | Iterable[str]) -> tuple[str, ...]:
    """A list of texts, one text, or a file with one a line. Commas are just text."""
    if isinstance(source, set | frozenset):
        raise BicamError("a set of prompts has no order: give a list")
    names_file = isinstance(source, str) and source.lower().endswith(".txt")
    if names_file or (is_path(source) and not isinstance(source, str)):
        lines = read_text(Path(source)).splitlines()  # type: ignore[arg-type]
        prompts: Any = tuple(line.strip() for line in lines if line.strip())
    else:
        prompts = (source,) if isinstance(source, str) else tuple(source)  # type: ignore[arg-type]
    if not prompts or not all(isinstance(text, str) and text.strip() for text in prompts):
        raise BicamError("prompts must be one or more texts, none of them blank")
    if len(set(prompts)) < len(prompts):
        twice = next(text for number, text in enumerate(prompts) if text in prompts[:number])
        raise BicamError(f"the prompt {twice!r} is given twice")
    return prompts


def _embedded(towers: Towers, tokens: dict[str, Tensor]) -> Tensor:
    """Each text's embedding at unit length."""
    device = towers.model.logit_scale.device

    def embed(texts: list[int]) -> Tensor:
        batch = {name: rows[texts].to(device) for name, rows in tokens.items()}
        return F.normalize(towers.embed_tokens(**batch).float())

    count = len(next(iter(tokens.values())))
    return torch.cat(list(in_batches(embed, range(count), lambda _: 64)))


def _neutral(towers: Towers, tokens: dict[str, Tensor]) -> Tensor:
    """The everyday prompts' mean embedding, which takes seconds and so is kept on disk.

    The file is named by the texts and the weights, and must also agree on the first embedding.
    """
    from huggingface_hub import cached_assets_path

    first = _embedded(towers, {name: rows[:1] for name, rows in tokens.items()})
    digest = hashlib.sha256(b"".join(rows.numpy().tobytes() for rows in tokens.values()))
    for weight in towers.model.parameters():
        sample = weight.flatten()[:: max(1, weight.numel() // 251)]
        digest.update(sample.float().cpu().numpy().tobytes())
    path = None
    with suppress(BicamError, OSError, KeyError):
        path = cached_assets_path("bicam", "neutral") / f"{digest.hexdigest()[:32]}.safetensors"
        stored, _ = load_tensors(path, "neutral", 1)
        if torch.allclose(stored["first"], first.cpu(), atol=2e-3):
            return stored["mean"].to(first.device)
    mean = _embedded(towers, tokens).mean(0, keepdim=True)
    with suppress(BicamError):  # A cache that cannot be written only costs time.
        if path:
            save_tensors(path, "neutral", 1, {"first": first, "mean": mean}, {})
    return mean
