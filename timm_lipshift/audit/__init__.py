"""Measure a model's certificates, and try to break them."""

from .evaluation import evaluate
from .pgd import pgd_l2

__all__ = ["evaluate", "pgd_l2"]
