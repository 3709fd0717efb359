"""Putting a fine-tune into an architecture: a checkpoint, a saved folder or a PEFT adapter."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, final

from torch import nn

from bicam.errors import BicamError, failing_as, import_extra
from bicam.files import PathLike
from bicam.models.adapter import Adapter, State, check_fit, head_size, load_state
from bicam.models.checkpoints import Checkpoint, uncompiled, under
from bicam.models.hub import Files
from bicam.models.registry import ADAPTERS

PEFT_CONFIG, _PEFT_FILE = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."


@final
class FullWeights:
    """Every weight of a model. `files` is the folder that they came in, if any."""

    replaces_head = True

    def __init__(self, checkpoint: Checkpoint, files: Files | None = None) -> None:
        self.checkpoint, self.files = checkpoint, files

    def put_into(self, module: nn.Module) -> nn.Module:
        keys = [uncompiled(key) for key in module.state_dict()]
        # A wrapper around one network takes that network's file.
        shared = _shared_prefix(keys)
        found = self.checkpoint.state_for({key.removeprefix(shared) for key in keys})
        state = {shared + key: tensor for key, tensor in found.items()}
        for prefix, adapter, part in _library_parts(module):
            renamed = adapter.rename(part, under(prefix, state))
            state = {key: state[key] for key in state if not key.startswith(prefix)}
            state |= {prefix + key: tensor for key, tensor in renamed.items()}
        _size_heads(module, state)
        spelled = {uncompiled(key): key for key in module.state_dict()}
        load_state(module, {spelled.get(key, key): tensor for key, tensor in state.items()})
        return module


@final
class PeftWeights:
    """An adapter, such as LoRA, which needs its base model's weights."""

    def __init__(self, files: Files) -> None:
        self.files = files
        if files.read(PEFT_CONFIG).get("megatron_config"):  # peft would import what this names.
            raise BicamError(f"the adapter {files} asks for code to be imported, which is refused")
        path = files.require(_PEFT_FILE, "adapter_model.bin")
        self.state = under(_PEFT_PREFIX, Checkpoint([path]).tensors)
        self.replaces_head = head_size(self.state) is not None

    def put_into(self, module: nn.Module) -> nn.Module:
        from safetensors.torch import save_file

        peft = import_extra("peft", "peft")
        with failing_as(f"the adapter {self.files} does not fit this model"):
            config = peft.PeftConfig.from_pretrained(str(self.files.folder))
            state = self._follow_moved_layers(module, config)
            _size_heads(module, state)
            wrapped = peft.PeftModel(module, config)
            with (
                TemporaryDirectory() as folder
            ):  # Only from a folder does peft say what is missing.
                saved = {_PEFT_PREFIX + key: state[key].contiguous().clone() for key in state}
                save_file(saved, Path(folder, _PEFT_FILE))
                report = wrapped.load_adapter(folder, "default", torch_device="cpu")
        check_fit(report.missing_keys, report.unexpected_keys, ())
        return wrapped.eval()

    def _follow_moved_layers(self, module: nn.Module, config: Any) -> State:
        """The state under today's names, with `config` aimed at them: `query` became `q_proj`."""
        moved = {
            prefix + old: prefix + new
            for prefix, adapter, part in _library_parts(module)
            for old, new in adapter.moved_layers(part).items()
        }
        state, targets = {}, set()
        for key, tensor in self.state.items():
            layer, mark, rest = key.partition(".lora_")
            state[moved.get(layer, layer) + mark + rest] = tensor
            if mark:
                targets.add(moved.get(layer, layer))
        if state.keys() != self.state.keys():
            if config.rank_pattern or config.alpha_pattern:
                raise BicamError(f"{self.files} has patterns for layers that have been renamed")
            config.target_modules, config.layers_to_transform = targets, None
        return state


Weights = FullWeights | PeftWeights


def read_weights(source: PathLike, key: str | None) -> Weights:
    path = Path(source).expanduser()
    if path.stem == "adapter_model" and path.is_file():
        path = path.parent
    if not path.is_dir():
        return FullWeights(Checkpoint([path], key))
    files = Files(path)
    if not files.fetch(PEFT_CONFIG):
        return FullWeights(Checkpoint(files.weights(), key), files)
    if key is not None:
        raise BicamError(f"{path} is a PEFT adapter, which takes no weights_key")
    return PeftWeights(files)


def _shared_prefix(keys: list[str]) -> str:
    prefix = ""
    for level in keys[0].split(".")[:-1] if keys else ():
        if not all(key.startswith(f"{prefix}{level}.") for key in keys):
            break
        prefix += f"{level}."
    return prefix


def _library_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Adapter, nn.Module]]:
    """The outermost library models in a module, each with the prefix of its keys."""
    if adapter := next((adapter for adapter in ADAPTERS.values() if adapter.owns(module)), None):
        yield uncompiled(prefix), adapter, module
        return
    for name, child in module.named_children():
        yield from _library_parts(child, f"{prefix}{name}.")


def _size_heads(module: nn.Module, state: State) -> None:
    """Give each layer the number of outputs that it has in `state`.

    Only heads can differ so: after a hidden layer of another size, the next one does not fit.
    """
    for prefix, adapter, part in _library_parts(module):
        classes = head_size(under(prefix, state))
        sizes = {getattr(head, "out_features", None) for head in adapter.heads(part)}
        if classes is not None and sizes != {classes}:
            adapter.reset_head(part, classes)
            for head in adapter.heads(part):
                head.to(next(part.parameters()))
    for name, layer in module.named_modules():
        saved = state.get(uncompiled(f"{name}.weight"))
        if saved is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        if saved.shape != layer.weight.shape and saved.shape[1:] == layer.weight.shape[1:]:
            layer.weight = nn.Parameter(layer.weight.new_empty(saved.shape))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_empty(len(saved)))
            size = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
            setattr(layer, size, len(saved))
