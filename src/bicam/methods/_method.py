"""What a method declares about itself."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, final

from torch import Tensor

from bicam.errors import BicamError
from bicam.models.networks import TsCam, VitShapley
from bicam.tracing import Pooling, Tracer

Network = TypeVar("Network", TsCam, VitShapley)
ANY_POOLING = frozenset(Pooling)
CLASS_TOKEN = frozenset({Pooling.TOKEN, Pooling.TOKEN_AND_PATCHES})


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
    by_class: bool = True
    poolings: frozenset[Pooling] = ANY_POOLING
    needs: str = "a class token that the head reads"
    """What the other poolings lack."""
    memory: int = 4
    """Memory per image, in forward passes, which sets the default batch size."""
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

    def __call__(self, tracer: Tracer, settings: Mapping[str, Any]) -> Tensor:
        if (pooling := tracer.layout.pooling) not in self.poolings:
            raise BicamError(
                f"{self.name} is not defined for a model with {pooling.value}: it needs {self.needs}"
            )
        maps = self.compute(tracer, **settings).detach().float()
        return maps if self.by_class else maps[:, None].expand(-1, tracer.classes.shape[1], -1, -1)


def trained_network(tracer: Tracer, kind: type[Network]) -> Network:
    if not isinstance(network := tracer.model.module, kind):
        raise BicamError(
            f"{tracer.model.name} has no weights for this method: run `bicam train {kind.kind} "
            "-m MODEL --data DATASET -o FOLDER`, then load FOLDER"
        )
    if tracer.layout.places[0].grid != network.grid:
        raise BicamError(f"{tracer.model.name} was trained on a grid of {network.grid} patches")
    return network


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise BicamError(f"{name} must be a positive number, not {value!r}")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise BicamError(f"{name} must be true or false, not {value!r}")
