"""Arrays to figures. Nothing here knows of models."""

from bicam.drawing.curves import Chart, draw_curves
from bicam.drawing.figures import Picture, encode, figure_format, save_figure
from bicam.drawing.maps import Panel, Row, draw_maps

__all__ = [
    "Chart",
    "Panel",
    "Picture",
    "Row",
    "draw_curves",
    "draw_maps",
    "encode",
    "figure_format",
    "save_figure",
]
