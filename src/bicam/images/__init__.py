"""Files to upright RGB to model input, remembering the geometry."""

from bicam.images.geometry import Box, Geometry
from bicam.images.inputs import (
    Batch,
    Images,
    Prepared,
    batches,
    chunks,
    in_halves,
    list_images,
    prepare,
    read_ahead,
    stack,
)
from bicam.images.preprocess import Preprocess
from bicam.images.reading import Photo, find_images, read_photo, small_copy

__all__ = [
    "Batch",
    "Box",
    "Geometry",
    "Images",
    "Photo",
    "Prepared",
    "Preprocess",
    "batches",
    "chunks",
    "find_images",
    "in_halves",
    "list_images",
    "prepare",
    "read_ahead",
    "read_photo",
    "small_copy",
    "stack",
]
