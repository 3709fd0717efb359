"""Finding an architecture's tensors in a file as a training script saved it."""

import re
import threading
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, final

import torch

from bicam.errors import BicamError, failing_as
from bicam.models.adapter import State

_SCORING = re.compile(r"loss|criteri|metric|(^|_)(acc|accuracy|train|val|test|weights?)($|_)", re.I)
_PICKLED = "{} is not a plain state dict, and pickled code is never run: save model.state_dict()"
_NO_ZIP = (
    "cannot read the weights {}: the file is incomplete, is no checkpoint, or has the format of "
    "torch before 1.6, which cannot be read safely. Convert an old file that you trust with "
    "torch.save(torch.load(OLD, weights_only=False), NEW)"
)
_lock = threading.Lock()  # torch keeps one list of allowed classes for the whole process.


class _Blank:
    """Stands in for a class or function that a pickle names, and gives an empty mapping."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _BlankQueue:
    """Likewise for a deque. Before 2.14, torch appends only to a plain list."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


class _BlankSequence(list[Any]):
    """Likewise for arrays, which are not filled in the way that a mapping is."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _blank_for(name: str) -> type:
    if name == "collections.deque":
        return _BlankQueue
    return _BlankSequence if name.startswith("numpy.") else _Blank


def _unpickle(path: Path) -> Any:
    """Tensors and plain containers. Arguments, paths and the like are neither imported nor run."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise BicamError(_NO_ZIP.format(path))
    with _lock:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        blanks: list[Any] = [(_blank_for(name), name) for name in names]
        with torch.serialization.safe_globals(blanks):
            return torch.load(path, "cpu", weights_only=True)


def _state_dicts(saved: Any, prefix: str, seen: set[int]) -> Iterator[State]:
    """Each nested mapping's tensors, under keys that start with the way to it."""
    if not isinstance(saved, dict) or id(saved) in seen:
        return
    seen.add(id(saved))
    entries = {prefix + uncompiled(k): v for k, v in saved.items() if isinstance(k, str)}
    if tensors := {key: value for key, value in entries.items() if torch.is_tensor(value)}:
        yield tensors
    for key, value in entries.items():
        yield from _state_dicts(value, f"{key}.", seen)


def uncompiled(key: str) -> str:
    """`torch.compile` adds a level to the keys, at any depth."""
    return key.replace("_orig_mod.", "")


def under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _name(prefix: str) -> str:
    return prefix.removesuffix(".") or "."


def _root(key: str) -> str:
    return key.partition(".")[0]


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@final
class Checkpoint:
    """Every tensor in a file, or in its shards. `choice` picks one of several sets of weights.

    Nesting becomes part of the keys, so `saved["ema"]["head.bias"]`, Lightning's `model.head.bias`
    and `module.head.bias` are all the architecture's key after some prefix.
    """

    def __init__(self, paths: list[Path], choice: str | None = None) -> None:
        from safetensors.torch import load_file

        self.path, self.choice = paths[0], choice
        saved: dict[Any, Any] = {}
        for path in paths:
            with failing_as(f"cannot read the weights {path}"):
                try:
                    safe = path.suffix.lower() == ".safetensors"
                    part = load_file(path) if safe else _unpickle(path)
                except UnpicklingError as error:
                    raise BicamError(_PICKLED.format(path)) from error
            saved |= part if isinstance(part, dict) else {}
        self.state_dicts = list(_state_dicts(saved, "", set()))
        self.tensors = {key: state[key] for state in self.state_dicts for key in state}
        if not self.tensors:
            raise BicamError(_PICKLED.format(self.path))

    def state_for(self, keys: Collection[str]) -> State:
        """The tensors meant for an architecture with these keys. They may still not fit it."""
        prefixes = self._prefixes(keys)
        prefix = self._choose(prefixes, keys)
        roots = set(map(_root, keys))
        # An average may lie inside the plain weights, as `ema.module.`.
        inner = {_root(other.removeprefix(prefix)) for other in prefixes if other != prefix}
        # An optimiser or an epoch may lie beside bare weights, but not in their state dict.
        wanted = {prefix + key for key in keys}
        held = {k: s[k] for s in self.state_dicts if not wanted.isdisjoint(s) for k in s}
        if self.choice is None:
            self._check_no_layer_is_left(held, prefixes)
        return {
            key: tensor
            for key, tensor in under(prefix, held or self.tensors).items()
            if _root(key) in roots or not (_root(key) in inner or _SCORING.search(_root(key)))
        }

    def _prefixes(self, keys: Collection[str]) -> list[str]:
        """Those that the most keys follow, or nearly: an average may leave out the buffers."""
        counts: Counter[str] = Counter()
        for key in self.tensors:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            counts.update(key[:start] for start in starts if key[start:] in keys)
        most = max(counts.values(), default=0)
        return [prefix for prefix, count in counts.items() if count > most / 2] or [""]

    def _choose(self, prefixes: list[str], keys: Collection[str]) -> str:
        names = ", ".join(repr(_name(prefix)) for prefix in prefixes)
        if self.choice is not None:
            exact = [prefix for prefix in prefixes if _name(prefix) == self.choice]
            found = exact or [prefix for prefix in prefixes if f".{self.choice}." in f".{prefix}"]
            if len(found) != 1:
                raise BicamError(f"weights_key must be one of {names}; not {self.choice!r}")
            return found[0]
        first, *others = (
            {key: self.tensors[prefix + key] for key in keys if prefix + key in self.tensors}
            for prefix in prefixes
        )
        if not all(_same(first, other) for other in others):
            raise BicamError(
                f"{self.path} holds several sets of weights, {names}: "
                "choose one with weights_key (--weights-key)"
            )
        return prefixes[0]

    def _check_no_layer_is_left(self, held: State, prefixes: list[str]) -> None:
        """Beside the architecture, a loss's buffers change no prediction, but a head does."""
        for key, tensor in held.items():
            is_layer = key.endswith(".weight") and tensor.ndim > 1
            is_scoring = any(map(_SCORING.search, key.split(".")[:-1]))
            if is_layer and not is_scoring and not key.startswith(tuple(prefixes)):
                raise BicamError(
                    f"{self.path} has a layer outside this architecture ({key}): give the whole "
                    f"module as the model, or take {_name(prefixes[0])!r} alone with weights_key "
                    "(--weights-key)"
                )
