"""How a map's values become colours, for figures and for the report alike."""

import numpy as np

HELPS, HURTS, UNSIGNED = (226, 38, 44), (22, 104, 232), (238, 128, 0)
OPACITY = 0.75
PERCENTILE = 97
"""The scale ends at this percentile of the magnitudes, so that a few outliers do not set it."""
GREY = (0.30, 0.96)
"""The photo's black and white under a map."""
DEPENDENCE = 4.0
"""A word has its full colour if the photo changes its log-probability by this much."""


def colour_limit(values: np.ndarray) -> float:
    magnitudes = np.abs(values)
    return float(np.percentile(magnitudes, PERCENTILE) or magnitudes.max() or 1.0)
