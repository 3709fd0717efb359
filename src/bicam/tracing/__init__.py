"""The only code that looks inside a forward pass."""

from bicam.tracing.attention import Attention, weight_gradient
from bicam.tracing.layout import Layout, Pooling, layout_of
from bicam.tracing.passes import Flow, Layer, Plan
from bicam.tracing.rules import BALANCED, HELD_NORMS, Rules
from bicam.tracing.tracer import Changed, Trace, Tracer

__all__ = [
    "BALANCED",
    "HELD_NORMS",
    "Attention",
    "Changed",
    "Flow",
    "Layer",
    "Layout",
    "Plan",
    "Pooling",
    "Rules",
    "Trace",
    "Tracer",
    "layout_of",
    "weight_gradient",
]
