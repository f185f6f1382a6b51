"""A faster training pass for chains of shifts, matrices, batch centring and folds, on x86 CPUs."""

from .product import fixed_point_pays, is_available
from .trunk import fused_features

__all__ = ["fixed_point_pays", "fused_features", "is_available"]
