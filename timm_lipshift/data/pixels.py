"""From the pixels that a file holds to those that training sees."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import InputError

Size = tuple[int, int]

# The weights of red, green and blue in grey (ITU-R BT.601).
LUMA = (0.299, 0.587, 0.114)
MAX_PIXELS = 8192 * 8192
# JPEG's own limit. Certifying resizes by a dense matrix, whose memory grows with the side.
MAX_SIDE = 65536


def check_pixel_count(size: Sequence[int], origin: str) -> None:
    if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE:
        raise too_large(f"{origin} is {size[0]}x{size[1]},")


def too_large(subject: str) -> InputError:
    return InputError(
        f"{subject} beyond the limit of {MAX_PIXELS:,} pixels per image and {MAX_SIDE:,} per side. "
        "Shrink it, or cut it into tiles."
    )


def to_uint8(images: np.ndarray) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    return np.rint(images.astype(np.float32, copy=False) * 255).astype(np.uint8)


def resize(images: np.ndarray, size: Size) -> np.ndarray:
    if images.shape[2:] == size:
        return images
    return F.interpolate(torch.from_numpy(images), size=size, mode="bilinear", antialias=True).numpy()


def to_grey(images: np.ndarray) -> np.ndarray:
    grey = sum(weight * images[:, [channel]] for channel, weight in enumerate(LUMA))
    return np.rint(grey).astype(np.uint8)
