"""What the package needs to know about a model library."""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.labels import read_labels
from bicam.models.hub import Files

State = dict[str, Tensor]
_HEADS = ("head", "head.fc", "heads.head", "classifier", "cls_classifier")
NO_HEAD = (
    "{name} is a backbone with no classification head: wrap it in a module that returns logits, "
    "fit a head with `bicam train head`, give prompts if it has a text tower, or use compare"
)
TEXT_ONLY = "{name} is a text-only model, which sees no image"


def lineage(module: nn.Module) -> frozenset[str]:
    """The dotted names of a module's class and its bases: `isinstance` with no import."""
    return _dotted(type(module).__mro__)


@cache
def _dotted(kinds: tuple[type, ...]) -> frozenset[str]:
    return frozenset(f"{kind.__module__}.{kind.__name__}" for kind in kinds)


class Adapter(ABC):
    name: ClassVar[str]

    @abstractmethod
    def owns(self, module: nn.Module) -> bool:
        """Whether this is one of the library's whole models."""

    @abstractmethod
    def create(self, source: str | Files, pretrained: bool, headless: bool) -> nn.Module:
        """Build a model by the library's name for it or from files, with its weights or blank."""

    @abstractmethod
    def save(self, module: Any, folder: Path) -> None:
        """Write what `create` reads."""

    @abstractmethod
    def preprocess(self, module: Any, download: bool) -> Preprocess | None:
        """None if the model has none; a `BicamError` if it has one that cannot be used."""

    @abstractmethod
    def labels(self, module: Any) -> tuple[str, ...] | None: ...

    @abstractmethod
    def heads(self, module: Any) -> list[nn.Linear]:
        """The linear layers whose mean output is the logits; none for a backbone."""

    @abstractmethod
    def reset_head(self, module: Any, classes: int) -> None: ...

    @abstractmethod
    def tokens(self, module: Any, inputs: Tensor) -> Tensor:
        """The last block's tokens after the final norm."""

    def create_encoder(self, source: Files) -> nn.Module:
        """The checkpoint as it is, whether or not it classifies."""
        return self.create(source, pretrained=True, headless=True)

    def embedding(self, module: Any, returned: Any) -> Any:
        """One vector per image, of what a model with no head returns."""
        return returned

    def rename(self, module: Any, state: State) -> State:
        """A saved state under the keys that the module has in memory."""
        return state

    def moved_layers(self, module: Any) -> dict[str, str]:
        """The name in memory of each layer that has another in older files."""
        return {}

    def adopt(self, module: Any, files: Files) -> bool:
        """Take on what a fine-tune's folder says of it. True if that includes its labels."""
        return False

    def task(self, module: Any) -> str | None:
        """What the model's config says that it was trained for."""
        return None

    def writes(self, module: Any) -> bool:
        """Whether it generates text."""
        return False

    def projects(self, module: Any) -> bool:
        """Whether what looks like its head is a CLIP tower's projection."""
        return False

    def call(self, wrapper: nn.Module, module: Any, pixels: Tensor, **extras: Any) -> Any:
        """Call a model as the library expects, through the `wrapper` around it or itself."""
        return wrapper(pixels, **extras)


def config_labels(names: Any, classes: int) -> tuple[str, ...] | None:
    """A config's class names. Those that do not fit the head were written for another one."""
    with suppress(BicamError):
        return read_labels(names, count=classes)
    return None


def head_size(state: State) -> int | None:
    """The number of classes in the state of a library's model, if it has a head."""
    keys = (f"{wrapper}{name}.weight" for wrapper in ("", "timm_model.") for name in _HEADS)
    return next((len(state[key]) for key in keys if key in state), None)


def load_state(module: nn.Module, state: State) -> None:
    own = module.state_dict()
    misfits = [key for key in own.keys() & state.keys() if own[key].shape != state[key].shape]
    check_fit(own.keys() - state.keys(), state.keys() - own.keys(), misfits)
    module.load_state_dict(state)


def check_fit(missing: Any, unexpected: Any, misfits: Any) -> None:
    found = {"missing": missing, "unexpected": unexpected, "of another shape": misfits}
    if faults := [f"{len(keys)} {kind} ({min(keys)})" for kind, keys in found.items() if keys]:
        raise BicamError(f"the weights do not fit this architecture: {', '.join(faults)}")
