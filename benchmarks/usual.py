"""The usual way to get these maps: eager attention, and a backward pass over all the weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Logits(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.module(inputs)
        return getattr(output, "logits", output)


def eager_copy(module: nn.Module) -> Logits:
    twin: Any = copy.deepcopy(module).requires_grad_(True)
    if hasattr(twin, "set_attn_implementation"):
        twin.set_attn_implementation("eager")
    for part in twin.modules():
        if hasattr(part, "fused_attn"):
            part.fused_attn = False
    return Logits(twin)


class Record(TorchFunctionMode):
    """Keeps S, A, V and O of each layer, as a rewritten attention module would."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[list[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.__name__ == "softmax":
            self.layers.append([args[0]])
        elif "matmul" in func.__name__ and self.layers and len(self.layers[-1]) == 1:
            self.layers[-1] += [*args, output]
        return output


def usual(method: str, model: nn.Module, inputs: Tensor) -> Tensor:
    with Record() as record, torch.set_grad_enabled(method != "rollout"):
        logits = model(inputs)
    if method == "rollout":
        eye = joint = torch.eye(record.layers[0][1].shape[-1], device=inputs.device)
        for _, weights, _, _ in record.layers:
            joint = (weights.mean(1).float() + eye) / 2 @ joint
        return joint[:, 0]
    for _, weights, _, output in record.layers:
        (output if method == "bicam" else weights).retain_grad()
    model.zero_grad()
    logits.amax(1).sum().backward()
    if method == "agcam":
        terms = [s[:, :, 0].sigmoid() * a.grad[:, :, 0].relu() for s, a, _, _ in record.layers]
    else:
        last = record.layers[len(record.layers) // 3 :]
        terms = [
            (s[:, :, 0] / 2).softmax(-1) * (v * o.grad[:, :, :1]).sum(-1) for s, _, v, o in last
        ]
    return torch.stack(terms).sum((0, 2)).detach()


def grad_cam(module: nn.Module) -> Any:
    """pytorch-grad-cam, set up as its documentation advises for ViT-B/16."""
    from pytorch_grad_cam import GradCAM

    twin = Logits(copy.deepcopy(module).requires_grad_(True))
    norm = [m for name, m in twin.named_modules() if name.endswith(("norm1", "layernorm_before"))][
        -1
    ]
    return GradCAM(twin, [norm], lambda tokens: tokens[:, 1:].mT.unflatten(2, (14, 14)).float())
