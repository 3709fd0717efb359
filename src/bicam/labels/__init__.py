"""A model's class names: reading them, and finding a class among them."""

from bicam.labels.finding import Labels, described, imagenet, labels_for, short
from bicam.labels.reading import read_labels

__all__ = ["Labels", "described", "imagenet", "labels_for", "read_labels", "short"]
