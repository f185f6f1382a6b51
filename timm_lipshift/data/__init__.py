"""From a data set's name or path to images, in three steps.

1. Find samples: `readers` lists the images and labels of a source, and `splits` divides them.
2. Decode pixels: `decoding` reads a file's numbers, and `pixels` scales them.
3. Serve them: `samples` streams the originals for certification. For training, `loading` stacks them at one
   size, and `batches` draws from that stack and from a `generated` set.
"""

from .batches import Batches
from .generated import GeneratedSet
from .image_set import ImageSet
from .loading import is_lopsided, load_splits, preview_training
from .pixels import LUMA, MAX_PIXELS, MAX_SIDE
from .readers import NAMES
from .readers.listing import UNSPLIT, LabelChoice, anchored, examples
from .samples import Sample, Samples, open_samples
from .splits import EARLIER_CUT, HELD_OUT, Splits, cut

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
