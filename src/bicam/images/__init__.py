"""Files to upright RGB to model input, remembering the geometry."""

from bicam.images.batches import (
    Batch,
    Prepared,
    Progress,
    each_batch,
    for_display,
    is_model_input,
    prepare,
)
from bicam.images.geometry import Box, Geometry
from bicam.images.inputs import Extras, Inputs, read_extras, rows_of
from bicam.images.pipelines import as_bytes
from bicam.images.preprocess import Preprocess
from bicam.images.reading import Photo, find_images, read_photo, small_copy
from bicam.images.sources import Entry, Images, class_names_of, list_images
from bicam.images.views import Views, measure_views

__all__ = [
    "Batch",
    "Box",
    "Entry",
    "Extras",
    "Geometry",
    "Images",
    "Inputs",
    "Photo",
    "Prepared",
    "Preprocess",
    "Progress",
    "Views",
    "as_bytes",
    "class_names_of",
    "each_batch",
    "find_images",
    "for_display",
    "is_model_input",
    "list_images",
    "measure_views",
    "prepare",
    "read_extras",
    "read_photo",
    "rows_of",
    "small_copy",
]
