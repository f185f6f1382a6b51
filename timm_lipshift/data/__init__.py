"""From a data set's name or path to images, in four steps.

1. `readers` turn a source into one `table` of files, labels, splits and groups.
2. `splits` cuts that table, and keeps each of its `groups` and `copies` on one side.
3. `decoding` reads a file's numbers, and `pixels` scales them.
4. `samples` streams the originals for certification. For training, `loading` makes a `stack` of them at one
   size, and `batches` draws from that stack and from a `generated` set.
"""

from .batches import Batches
from .generated import GeneratedSet
from .groups import EARLIER_CUT
from .image_set import ImageSet
from .loading import is_lopsided, load_splits, preview_training
from .pixels import LUMA, MAX_PIXELS, MAX_SIDE
from .readers import NAMES
from .readers.choice import LabelChoice, anchored
from .samples import Sample, Samples, open_samples
from .splits import HELD_OUT, Splits, cut
from .table import UNSPLIT, examples

__all__ = [
    "EARLIER_CUT",
    "HELD_OUT",
    "LUMA",
    "MAX_PIXELS",
    "MAX_SIDE",
    "NAMES",
    "UNSPLIT",
    "Batches",
    "GeneratedSet",
    "ImageSet",
    "LabelChoice",
    "Sample",
    "Samples",
    "Splits",
    "anchored",
    "cut",
    "examples",
    "is_lopsided",
    "load_splits",
    "preview_training",
    "open_samples",
]
