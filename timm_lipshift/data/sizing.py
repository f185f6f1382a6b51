"""The one size that training gives all images."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..models.value_range import ValueRange
from .pixels import Size
from .scaling import Scale
from .stored_images import StoredImages

# A median needs no more, and reading every header would add a third to the time of a set of small images.
_MOST_HEADERS = 1000


def choose_size(sources: Sequence[StoredImages], max_side: int) -> Size | None:
    """The median aspect at the median longer side, or at `max_side` if that is less."""
    total = sum(map(len, sources))
    sizes = []
    for images in sources:
        count = min(len(images), -(-_MOST_HEADERS * len(images) // total))
        sizes += images.sizes(np.arange(count) * len(images) // count)
    if not sizes:
        return None
    heights, widths = np.array(sizes).T
    # Medians that some image has, so that a set of portraits and landscapes gets one of the two shapes.
    aspect = float(np.quantile(widths / heights, 0.5, method="higher"))
    longer = min(max_side, int(np.quantile(np.maximum(heights, widths), 0.5, method="lower")))
    shorter = max(1, round(longer / max(aspect, 1 / aspect)))
    return (shorter, longer) if aspect >= 1 else (longer, shorter)


def first_size(
    images: StoredImages, skip_corrupt: bool, source: str, value_range: ValueRange | None = None
) -> tuple[Size, str]:
    """The size of the first readable image, and where that image is."""
    scale = Scale(value_range)
    for rows, pixels in images.read(
        np.arange(len(images)), (lambda _: None) if skip_corrupt else None, scale
    ):
        return (pixels.shape[2], pixels.shape[3]), images.origin(int(rows[0]))
    problem = f"None of the training images of {source} is readable, such as {images.origin(0)}."
    raise InputError(" ".join([problem, *scale.warnings()]))


def size_error(first: str, first_size: Sequence[int], other: str, other_size: Sequence[int]) -> InputError:
    return InputError(
        f"Image sizes differ: {first} is {first_size[0]}x{first_size[1]} (height x width) but {other} is "
        f"{other_size[0]}x{other_size[1]}. Set data.img_size to resize all images."
    )
