"""Arrays to figures. Nothing here knows of models."""

from bicam.drawing.figures import Picture, encode, figure_format, save_figure
from bicam.drawing.maps import Panel, Row, draw_maps

__all__ = ["Panel", "Picture", "Row", "draw_maps", "encode", "figure_format", "save_figure"]
