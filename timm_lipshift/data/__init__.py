"""Data sets, their splits, generated images and training batches."""

from .batches import Batches
from .generated import GeneratedSet
from .image_set import ImageSet
from .sources import load_splits
from .splits import Splits

__all__ = ["Batches", "GeneratedSet", "ImageSet", "Splits", "load_splits"]
