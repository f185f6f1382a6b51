"""A faster training pass for chains of shifts, matrices, batch centring and folds, on CPUs with bfloat16."""

from .product import is_available
from .trunk import fused_features

__all__ = ["fused_features", "is_available"]
