"""The only code that looks inside a forward pass. docs/extending.md has a diagram."""

from bicam.tracing.calls.attention import ALL, Attention, Keep, weight_gradient
from bicam.tracing.functions import first_tensor
from bicam.tracing.passes.general import Layer, Pass
from bicam.tracing.passes.lrp import LrpPass
from bicam.tracing.passes.many import Read, gradients
from bicam.tracing.passes.masked import MaskedPass
from bicam.tracing.passes.options import Flow, PassOptions
from bicam.tracing.passes.reslrp import ResLrpPass
from bicam.tracing.passes.result import PassResult
from bicam.tracing.passes.steps import StepPass
from bicam.tracing.passes.tower import TowerPass
from bicam.tracing.places.grids import Axis, Grid
from bicam.tracing.probing.probe import structure_of
from bicam.tracing.probing.tower import USE_SDPA, Tower, tower_of
from bicam.tracing.rules.holding import BALANCED, HELD_LENGTHS, HELD_NORMS, Rules
from bicam.tracing.rules.unblocking import differentiable
from bicam.tracing.structure import Changed, Pooling, Site, Structure
from bicam.tracing.tracer import Tracer

__all__ = [
    "ALL",
    "BALANCED",
    "HELD_LENGTHS",
    "HELD_NORMS",
    "USE_SDPA",
    "Attention",
    "Axis",
    "Changed",
    "Flow",
    "Grid",
    "Keep",
    "Layer",
    "LrpPass",
    "MaskedPass",
    "Pass",
    "PassOptions",
    "PassResult",
    "Pooling",
    "Read",
    "ResLrpPass",
    "Rules",
    "Site",
    "StepPass",
    "Structure",
    "Tower",
    "TowerPass",
    "Tracer",
    "differentiable",
    "first_tensor",
    "gradients",
    "structure_of",
    "tower_of",
    "weight_gradient",
]
