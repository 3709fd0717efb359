"""Adversarial examples, and a screen for them that needs no clean copy."""

from bicam.adversarial.attacking import Attacked, attack, attack_each
from bicam.adversarial.benchmarking import Benchmark, benchmark
from bicam.adversarial.detector import Detector

__all__ = ["Attacked", "Benchmark", "Detector", "attack", "attack_each", "benchmark"]
