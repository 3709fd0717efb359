"""bicam's own formats, each stamped with its kind and version."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bicam.errors import BicamError, failing_as
from bicam.files.outputs import check_output
from bicam.files.text import PathLike, to_json
from bicam.files.writing import writing

if TYPE_CHECKING:
    from torch import Tensor


def stamp(kind: str, version: int, fields: Mapping[str, Any]) -> str:
    """JSON that says which stored format it is."""
    return to_json({"format": f"bicam-{kind}", "version": version, **fields})


def unstamp(text: str | bytes, kind: str, version: int, source: PathLike) -> dict[str, Any]:
    """The fields of this version or an older one, which lacks those that were added since."""
    with failing_as(f"{source} is damaged", ValueError):
        fields = json.loads(text)
    if not isinstance(fields, dict) or fields.pop("format", None) != f"bicam-{kind}":
        raise BicamError(f"{source} is not a saved {kind}")
    if (found := fields.pop("version", None)) not in range(1, version + 1):
        raise BicamError(f"{source} has {kind} format {found}, not {version}: upgrade bicam")
    return fields


def save_tensors(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    fields: dict[str, Any],
    private: bool = False,
) -> None:
    """Written from where the tensors lie, with no copy of them. `private` is for its owner only."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    check_output(path, kind=kind)
    own, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone() if memory in seen else tensor  # Shared memory is refused.
        seen.add(memory)
    with writing(path) as scratch, failing_as(f"cannot write {path}", SafetensorError):
        scratch.touch(0o600 if private else 0o666)
        mode = scratch.stat().st_mode
        save_file(own, scratch, {"bicam": stamp(kind, version, fields)})
        scratch.chmod(mode)  # The library lets only the owner read.


def load_tensors(
    path: PathLike, kind: str, version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import safe_open

    # Opened twice, as the library calls a file that it may not read a missing one.
    with (
        failing_as(f"cannot read the {kind} {path}"),
        open(path, "rb"),
        safe_open(path, "pt") as file,
    ):
        fields = unstamp((file.metadata() or {}).get("bicam", "{}"), kind, version, path)
        return {name: file.get_tensor(name).clone() for name in file.keys()}, fields  # noqa: SIM118
