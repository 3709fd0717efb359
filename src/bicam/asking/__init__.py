"""`ask`: a map for each word of a vision-language model's answer."""

from bicam.asking.asking import ask

__all__ = ["ask"]
