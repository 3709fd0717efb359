"""The only code that looks inside a forward pass."""

from bicam.tracing.attention import Attention, Keep, weight_gradient
from bicam.tracing.layout import Layout, Pooling, layout_of
from bicam.tracing.passes import Flow, Layer, Pass, Plan
from bicam.tracing.relevance import Relevance
from bicam.tracing.rules import BALANCED, HELD_NORMS, Rules
from bicam.tracing.tracer import Changed, Trace, Tracer, gradients
from bicam.tracing.variants import Hiding, Steps, differentiable

__all__ = [
    "BALANCED",
    "HELD_NORMS",
    "Attention",
    "Changed",
    "Flow",
    "Hiding",
    "Keep",
    "Layer",
    "Layout",
    "Pass",
    "Plan",
    "Pooling",
    "Relevance",
    "Rules",
    "Steps",
    "Trace",
    "Tracer",
    "differentiable",
    "gradients",
    "layout_of",
    "weight_gradient",
]
