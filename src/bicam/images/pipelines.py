"""A user's pipeline, function or image processor, run as it is."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, final

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bicam.errors import BicamError, failing_as
from bicam.images import probes
from bicam.images.fingerprint import LIBRARIES, fingerprint
from bicam.images.geometry import Box
from bicam.images.locating import Locator, by_ramps

INSTEAD = "give a bicam.Preprocess, or tensors that you have preprocessed"


def as_bytes(image: Image.Image) -> Tensor:
    """`[C, H, W]`."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def as_floats(image: Image.Image) -> Tensor:
    return as_bytes(image) / 255


def steps_of(source: Any) -> list[Any]:
    """The steps of a pipeline, however deeply nested. Anything else is one step."""
    if isinstance(source, nn.Sequential) or type(source).__name__ == "Compose":
        inner = getattr(source, "transforms", source)
        return [step for part in inner for step in steps_of(part)]
    return [source]


def library_of(step: Any) -> str | None:
    """None for the user's own code."""
    package = type(step).__module__.partition(".")[0]
    return package if package in LIBRARIES and type(step).__name__ != "Lambda" else None


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


@final
@dataclass(frozen=True, eq=False)
class Pipeline:
    """Calling it on a PIL image gives `[C, H, W]` model input.

    Args:
        source: What the user gave. None for one that a stored model was trained with.
        feed: Makes what `source` takes out of a PIL image.
        measured: The fields of the nearest `Preprocess`.
        converts: Whether that gave the same input on every probe, but for rounding.
    """

    source: Any
    name: str
    feed: Callable[[Image.Image], Any] = Image.Image.copy
    locate: Locator = by_ramps
    measured: Mapping[str, Any] | None = None
    converts: bool = False

    def __call__(self, image: Image.Image) -> Tensor:
        if self.source is None:
            raise BicamError(
                f"this model was trained with a pipeline ({self.name}) that is code, and is not "
                "stored with it: give the same one to load() as preprocess"
            )
        failure = f"preprocess failed on a photo of {image.width} x {image.height} pixels"
        with failing_as(failure), torch.no_grad():
            output = self.source(self.feed(image))
            if isinstance(output, Mapping):
                output = output["pixel_values"]
                output = output[0] if isinstance(output, list) else output
            if isinstance(output, np.ndarray):
                output = torch.from_numpy(output.copy())
        found = type(output).__name__
        if isinstance(output, Tensor):
            output = output.squeeze(0) if output.ndim == 4 else output
            if output.is_floating_point() and output.ndim == 3 and len(output) in (1, 3):
                return output.as_subclass(Tensor).float().cpu()
            found = f"{output.dtype} {list(output.shape)}"
        raise BicamError(
            f"preprocess must give one float tensor [1 or 3, H, W] for a photo, not {found}: "
            + INSTEAD
        )

    @lru_cache(maxsize=4096)  # noqa: B019
    def view(self, height: int, width: int) -> Box:
        """The part of such a photo that the output shows. Padding lies outside the photo."""
        view = self.locate(self, height, width)
        if view is None and min(height, width) > 8:
            raise BicamError(f"cannot find what preprocess shows of a {width} x {height} photo")
        return view or Box(0, 0, height, width)

    def stored(self) -> dict[str, str]:
        """Fingerprints of its code and settings, and of what it does."""
        outputs = hashlib.sha256()
        for photo in probes.photos()[:2]:
            outputs.update(self(photo).numpy().tobytes())
        return {"name": self.name, "code": fingerprint(self.source), "does": outputs.hexdigest()}
