"""What the package needs to know about a model library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Preprocess
from bicam.models.hub import Files

State = dict[str, Tensor]
_HEADS = ("head", "head.fc", "heads.head", "classifier", "cls_classifier")
NO_HEAD = (
    "{name} is a backbone with no classification head: wrap it in a module that returns logits, "
    "or fit a head with `bicam train head`"
)


class Windows(NamedTuple):
    """How a Swin block cuts its token grid into windows."""

    grid: tuple[int, int]
    size: tuple[int, int]
    shift: tuple[int, int]
    pads_first: bool


def lineage(module: nn.Module) -> frozenset[str]:
    """The dotted names of a module's class and its bases: `isinstance` with no import."""
    return _dotted(type(module).__mro__)


@cache
def _dotted(kinds: tuple[type, ...]) -> frozenset[str]:
    return frozenset(f"{kind.__module__}.{kind.__name__}" for kind in kinds)


class Adapter(ABC):
    name: ClassVar[str]

    blocks: ClassVar[frozenset[str]]
    """Classes that hold one attention and its MLP. Prefix tokens come first, patches by rows."""

    pools: ClassVar[frozenset[str]] = frozenset()
    """Attention-pooling heads, which count as one more block."""

    not_for_rows: ClassVar[Mapping[str, Any]] = {}
    """Block arguments to replace when a block is called on its prefix tokens alone."""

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

    @abstractmethod
    def windows(self, block: Any, args: tuple[Any, ...]) -> Windows | None:
        """The windows of a block that is being called with `args`; None for global attention."""

    @abstractmethod
    def projection(self, block: Any) -> nn.Module:
        """The output projection of a block's attention."""

    def rename(self, module: Any, state: State) -> State:
        """A saved state under the keys that the module has in memory."""
        return state

    def moved_layers(self, module: Any) -> dict[str, str]:
        """The name in memory of each layer that has another in older files."""
        return {}

    def adopt(self, module: Any, files: Files) -> bool:
        """Take on what a fine-tune's folder says of it. True if that includes its labels."""
        return False

    def multi_label(self, module: Any) -> bool:
        return False

    def keywords(self, module: Any, inputs: Tensor) -> dict[str, Any]:
        """What the model's `forward` needs beside the pixels."""
        return {}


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
