"""The few things that need training: a head, TS-CAM and ViT-Shapley."""

from bicam.training.recipes import KINDS, train

__all__ = ["KINDS", "train"]
