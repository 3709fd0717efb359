"""A pass that also notes each linear layer, LayerNorm and added bias in the graph."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import torch.nn.functional as F
from torch import Tensor, nn

from bicam.tracing.functions import every_spelling
from bicam.tracing.passes.general import Pass
from bicam.tracing.passes.options import PassOptions
from bicam.tracing.places.grids import Grid
from bicam.tracing.structure import Structure

_ADDITIONS = set(every_spelling("add", "add_", "__add__", "__radd__", "__iadd__"))


class Step(NamedTuple):
    """Between blocks it counts to the next layer."""

    layer: int
    linear: bool
    in_attention: bool
    input: Tensor
    output: Tensor
    bias: Tensor | None


@final
class StepPass(Pass):
    """After the run, `steps` holds them in order."""

    def __init__(self, structure: Structure, options: PassOptions) -> None:
        super().__init__(structure, options._replace(keeps_blocks=True))
        self.steps: list[Step] = []
        self._blocks = 0
        self._in_attention = False

    def run_block(self, forward: Callable[[Tensor], Any], tokens: Tensor) -> Any:
        self._in_attention = True
        output = super().run_block(forward, tokens)
        self._blocks, self._in_attention = len(self.layers), False
        return output

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().operate(function, *args, **kwargs)
        if function in (F.linear, F.layer_norm) and output.requires_grad:
            linear, position = (True, 2) if function is F.linear else (False, 3)
            if not linear and len(self.layers) > self._blocks:
                self._in_attention = False  # The first norm after attention ends that branch.
            bias = args[position] if len(args) > position else kwargs.get("bias")
            in_attention = linear and self._in_attention
            self.steps.append(Step(self._blocks, linear, in_attention, args[0], output, bias))
        elif function in _ADDITIONS and output.requires_grad:
            a, b = args[:2]
            for x, bias in ((a, b), (b, a)):
                if isinstance(bias, nn.Parameter) and bias.shape == output.shape[-1:]:
                    self.steps.append(Step(self._blocks, False, False, x, output, bias))
        return output

    def paint(self, step: Step, values: Tensor, onto: Grid) -> Tensor | None:
        """A step's values per token as a map; None for a step of the head."""
        layer = self.layers[min(step.layer, len(self.layers) - 1)]
        site, block = layer.site, layer.site.block
        assert block is not None
        images = layer.input.select(block.channels, 0).numel() // len(block.tokens.cells)
        is_by_key = values.shape == (images * site.windows, site.shape[1])
        if step.in_attention and is_by_key and values.shape != layer.input.shape[:-1]:
            return site.grid.move(site.paint(values), onto)
        if values.numel() == images * len(block.tokens.cells) and values.ndim > 1:
            return block.tokens.grid.move(block.paint(values), onto)
        return None
