"""Trying the fast path against the general one."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from bicam.errors import is_out_of_memory
from bicam.images import Inputs
from bicam.models import Model
from bicam.tracing.passes.fast import FastPass
from bicam.tracing.passes.many import agrees
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.rules.holding import Rules
from bicam.tracing.structure import Changed, Site, Structure

_log = logging.getLogger("bicam")


def with_fast_path(
    model: Model,
    structure: Structure,
    inputs: Inputs,
    output: Tensor,
    seed: Tensor,
    expected: dict[Site, Tensor],
) -> Structure:
    """The fast path is taken if it gives the general path's output and gradients."""
    fast = FastPass(
        structure, PassOptions(flow=Flow.CUT, sites=expected, rules=Rules(lengths=False))
    )
    try:
        found = fast.run(lambda: model.read(inputs, structure.unsquashed).columns)
        leaves = [layer.output for layer in fast.layers]
        gradients = torch.autograd.grad(found, leaves, seed, materialize_grads=True)
    except (Changed, RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        _log.info("%s takes the general path: the fast one failed with %r", model.name, error)
        return structure
    pairs = [(found, output)]
    for (site, whole), gradient in zip(expected.items(), gradients, strict=True):
        pairs.append((gradient, site.grouped(whole)[: site.windows, :, fast.rows]))
    for got, wanted in pairs:
        if not agrees(got, wanted, leaves[0].dtype):
            _log.info("%s takes the general path: the fast one gives other gradients", model.name)
            return structure
    return replace(structure, dead_ends=fast.dead_ends)
