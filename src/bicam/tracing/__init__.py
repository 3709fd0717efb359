"""The only code that looks inside a forward pass. docs/extending.md has a diagram."""

from bicam.tracing.attention import ALL, Attention, Keep, weight_gradient
from bicam.tracing.grids import Axis, Grid
from bicam.tracing.hiding import Hiding
from bicam.tracing.passes import Flow, Layer, Pass, Plan
from bicam.tracing.probe import structure_of
from bicam.tracing.recording import differentiable
from bicam.tracing.relevance import Relevance
from bicam.tracing.residuals import Residuals
from bicam.tracing.rules import BALANCED, HELD_NORMS, PLAIN, Rules
from bicam.tracing.steps import Steps
from bicam.tracing.structure import Changed, Pooling, Site, Structure
from bicam.tracing.tower import Tower, TowerPass, tower_of
from bicam.tracing.trace import Trace, gradients
from bicam.tracing.tracer import Tracer

__all__ = [
    "ALL",
    "BALANCED",
    "HELD_NORMS",
    "PLAIN",
    "Attention",
    "Axis",
    "Changed",
    "Flow",
    "Grid",
    "Hiding",
    "Keep",
    "Layer",
    "Pass",
    "Plan",
    "Pooling",
    "Relevance",
    "Residuals",
    "Rules",
    "Site",
    "Steps",
    "Structure",
    "Tower",
    "TowerPass",
    "Trace",
    "Tracer",
    "differentiable",
    "gradients",
    "structure_of",
    "tower_of",
    "weight_gradient",
]
