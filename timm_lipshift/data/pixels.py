"""From the numbers that a file stores to pixels (uint8, or floats in [0, 1]), and on to training's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import InputError
from ..models.value_range import ValueRange, as_value_range, range_text

Size = tuple[int, int]

# The weights of red, green and blue in grey (ITU-R BT.601).
LUMA = (0.299, 0.587, 0.114)
MAX_PIXELS = 8192 * 8192
# JPEG's own limit. Certifying resizes by a dense matrix, whose memory grows with the side.
MAX_SIDE = 65536

# 14 bits in 16 fill this share.
_NARROW = 0.25
_STATE_RANGE = "train with data.value_range=[LOW,HIGH], which the model then keeps"


class SoundImageError(InputError):
    """The file is not damaged, and a setting or an extra would read it. Skipping it deserves the reason."""


@dataclass(frozen=True, eq=False)
class StoredValues:
    """HWC `values`, of which `full` is the format's largest. `alpha` is HW1 in [0, 1]."""

    values: np.ndarray
    full: int
    alpha: np.ndarray | None = None
    is_premultiplied: bool = False
    is_negative: bool = False
    is_cmyk: bool = False

    @classmethod
    def with_alpha_last(cls, values: np.ndarray, full: int) -> "StoredValues":
        """Grey or RGB, with or without alpha."""
        values = np.atleast_3d(values)
        if values.shape[2] in (1, 3):
            return cls(values, full)
        return cls(values[..., :-1], full, values[..., -1:] / full)


class Scale:
    """Scales the images of one pass, and notes what their user should hear of."""

    def __init__(self, value_range: ValueRange | None = None) -> None:
        self.value_range = as_value_range(value_range)
        self._lowest, self._highest = math.inf, -math.inf
        self.clipped = self._first_refusal = ""
        self._has_bytes = False

    def image(self, stored: StoredValues, origin: str) -> np.ndarray:
        """HWC grey or RGB, with transparency laid over white."""
        alpha = None if stored.alpha is None or (stored.alpha == 1).all() else stored.alpha
        if self.value_range and (stored.is_cmyk or alpha is not None):
            raise InputError(
                f"{origin} has transparency or inks, which measured values cannot be blended with. "
                "Save it as plain grey or RGB."
            )
        if alpha is not None and not (alpha.min() >= 0 and alpha.max() <= 1):
            raise InputError(f"{origin} has alpha values beyond their range. Save it without alpha.")
        pixels = self.values(stored.values, stored.full, origin)
        if alpha is None and not (stored.is_negative or stored.is_cmyk):
            return pixels
        is_bytes = pixels.dtype == np.uint8
        pixels = pixels / 255 if is_bytes else pixels.astype(np.float64, copy=False)
        if stored.is_cmyk:
            pixels = (1 - pixels[..., :3]) * (1 - pixels[..., 3:])
        if stored.is_negative:
            pixels = 1 - pixels
        if alpha is not None:
            pixels = np.minimum((pixels if stored.is_premultiplied else pixels * alpha) + (1 - alpha), 1)
        return np.rint(pixels * 255).astype(np.uint8) if is_bytes else pixels

    def values(self, values: np.ndarray, full: int | None, origin: str) -> np.ndarray:
        """Scale from the stated range, else from 0 to `full`. Without either, values are refused."""
        if values.dtype == np.uint8 and full == 255 and not self.value_range:
            self._has_bytes = True
            return values
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise InputError(f"{origin} holds nan or inf. Replace them with numbers.")
        kind = "floats" if values.dtype.kind == "f" else f"{values.dtype.name} values"
        holds = f"{origin} holds {kind} from {low:g} to {high:g}"
        if self.value_range:
            return self._from_range(values, self.value_range, (low, high), holds)
        if full is None or low < 0 or high > full:
            raise SoundImageError(
                f"{holds}, and no range is stated for them. For measured data, {_STATE_RANGE}. "
                "Else save pixels as uint8, or as floats in [0, 1] with no normalisation."
            )
        self._note(0, high / full)
        if values.dtype.kind == "f":
            return values
        return values.astype(np.uint8) if full == 255 else values / full

    def note_skipped(self, error: InputError) -> None:
        if isinstance(error, SoundImageError) and not self._first_refusal:
            self._first_refusal = f"Not all skipped files are damaged: {error}"

    def warnings(self) -> list[str]:
        found = [self._first_refusal, self.clipped]
        share = self._highest - self._lowest
        if 0 < share <= _NARROW and not self._has_bytes:
            whole = range_text(self.value_range) if self.value_range else "what their format holds"
            found.append(
                f"The images' values fill only {share:.1%} of {whole}, so they have little contrast. "
                f"For measured data, such as 12 bits stored in 16, {_STATE_RANGE}."
            )
        return [warning for warning in found if warning]

    def _from_range(
        self, values: np.ndarray, stated: ValueRange, found: ValueRange, holds: str
    ) -> np.ndarray:
        low, high = stated
        if values.dtype == np.uint8 and (low < 0 or high > 255):
            raise SoundImageError(
                f"{holds}. With 8 bits it cannot be in the units of the value range, {range_text(stated)}. "
                "Give the measured values, or train for such images with data.value_range=[0,255]."
            )
        if (found[0] < low or found[1] > high) and not self.clipped:
            self.clipped = f"Values beyond the value range, {range_text(stated)}, were clipped: {holds}."
        # Clipping moves no two images apart, so a radius holds in the file's values too.
        pixels = (values.astype(np.float64).clip(low, high) - low) / (high - low)
        self._note(float(pixels.min()), float(pixels.max()))
        return pixels

    def _note(self, lowest: float, highest: float) -> None:
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)


def full_value(dtype: np.dtype, bits: int) -> int:
    """Wider integers count as 16 bits, which is what Pillow's mode I holds."""
    return 1 if dtype.kind == "f" else 2 ** min(bits, 16) - 1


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
