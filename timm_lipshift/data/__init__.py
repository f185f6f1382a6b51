"""Data sets, their splits, generated images and training batches."""

from .batches import Batches
from .generated import GeneratedSet
from .image_set import ImageSet
from .loading import load_splits
from .pixels import LUMA, MAX_PIXELS, MAX_SIDE
from .samples import Sample, Samples, open_samples
from .splits import Splits

__all__ = [
    "LUMA",
    "MAX_PIXELS",
    "MAX_SIDE",
    "Batches",
    "GeneratedSet",
    "ImageSet",
    "Sample",
    "Samples",
    "Splits",
    "load_splits",
    "open_samples",
]
