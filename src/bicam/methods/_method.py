"""What a method declares about itself."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.models import Model
from bicam.models.networks import TsCam, VitShapley
from bicam.tracing import Pooling, Structure, Tracer

ANY_POOLING = frozenset(Pooling)
CLASS_TOKEN = frozenset({Pooling.TOKEN, Pooling.TOKEN_AND_PATCHES})

MapsPixels = Callable[[Structure, Iterable[nn.Module], Mapping[str, Any]], bool]


class Cost(NamedTuple):
    memory: int = 4
    """Memory per image, in forward passes, which sets the default batch size."""
    linear: bool = False
    """Whether all classes come from one pass, and contrasts add up, as the report needs."""


def always(memory: int, linear: bool = False) -> Callable[[Mapping[str, Any]], Cost]:
    """A cost that does not depend on the settings."""
    return lambda settings: Cost(memory, linear)


def _never(*_: Any) -> bool:
    return False


@final
@dataclass(frozen=True)
class Method:
    """`compute(tracer, **settings)` gives `[images, classes, rows, cols]`.

    The settings are its keyword-only arguments, each with a check in `checks`. A method that
    does not depend on the class gives one map per image, `[images, rows, cols]`.
    """

    name: str
    compute: Callable[..., Tensor]
    signed: bool
    version: int = 1
    """Raised whenever the same settings give other maps, so that stored ones are made again."""
    by_class: bool = True
    poolings: frozenset[Pooling] = ANY_POOLING
    needs: str = "one stack of plain attention, and a class token that the head reads"
    """What the other poolings lack."""
    cost_of: Callable[[Mapping[str, Any]], Cost] = field(default=always(memory=4))
    """From all its settings."""
    maps_pixels: MapsPixels = field(default=_never)
    """Whether, with these settings, each class's gradient goes all the way back to the input."""
    network: type[TsCam | VitShapley] | None = None
    """The trained network that the model must be."""
    checks: Mapping[str, Callable[[str, Any], None]] = field(default_factory=dict)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.compute).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All of the method's settings, with the `given` ones checked."""
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in given.items()}
        for name, value in plain.items():
            if name not in self.defaults:
                known = ", ".join(self.defaults) or "none"
                raise BicamError(f"{self.name} has no setting {name!r}; its settings: {known}")
            if value is not self.defaults[name]:
                self.checks[name](name, value)
        return self.defaults | plain

    def changed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those that differ from the defaults. A stored setting that it no longer has does not."""
        return {k: value for k, value in settings.items() if value != self.defaults.get(k, value)}

    def cost(self, given: Mapping[str, Any]) -> Cost:
        return self.cost_of(self.settings(given))

    def check(self, model: Model, structure: Structure) -> None:
        """Say why, if the method does not apply to this model."""
        if structure.pooling not in self.poolings:
            raise BicamError(
                f"{self.name} is not defined for a model with {structure.pooling.value}: "
                f"it needs {self.needs}"
            )
        if self.network and not isinstance(model.module, self.network):
            raise BicamError(
                f"{model.name} has no weights for {self.name}: run `bicam train "
                f"{self.network.kind} -m MODEL --data DATASET -o FOLDER`, then load FOLDER"
            )
        if self.network and structure.sites[0].grid.shape != model.module.grid:
            raise BicamError(f"{model.name} was trained on a grid of {model.module.grid} patches")

    def __call__(self, tracer: Tracer, settings: Mapping[str, Any]) -> Tensor:
        self.check(tracer.model, tracer.structure)
        maps = self.compute(tracer, **settings).detach().float()
        return maps if self.by_class else maps[:, None].expand(-1, tracer.classes.shape[1], -1, -1)
