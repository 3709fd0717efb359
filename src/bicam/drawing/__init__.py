"""Arrays to figures. Nothing here knows of models."""

from bicam.drawing.curves import Chart, draw_curves
from bicam.drawing.figures import Picture, encode, figure_format, save_figure
from bicam.drawing.maps import Panel, Row, Still, Style, draw_maps, draw_panel, overlay
from bicam.drawing.passages import Passage

__all__ = [
    "Chart",
    "Panel",
    "Passage",
    "Picture",
    "Row",
    "Still",
    "Style",
    "draw_curves",
    "draw_maps",
    "draw_panel",
    "encode",
    "figure_format",
    "overlay",
    "save_figure",
]
