"""From an image file to its upright pixels."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import InputError
from .deep_pixels import is_deep, read_deep
from .pixels import MAX_PIXELS, Size, check_pixel_count

Opener = Callable[[], IO[bytes]]

# Formats are sniffed from the content, so leave out those that Pillow hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_GREY_MODES = ("1", "L", "LA", "La")


def decode(open_file: Opener, origin: str) -> np.ndarray:
    """CHW with the file's own channels: uint8, or float64 in [0, 1] if the file has more than 8 bits."""
    with _open(open_file, origin) as image:
        # A camera's MPO file is one photo with previews attached.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise InputError(f"{origin} has several frames. Save each frame as an image of its own.")
        if is_deep(image):
            pixels = read_deep(image, lambda: _open(open_file, origin), origin)
        else:
            pixels = _read_bytes(image)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def header_size(open_file: Opener, origin: str) -> Size:
    """The upright height and width, without decoding."""
    with _open(open_file, origin) as image:
        # A PNG's own getexif decodes it, and a TIFF's size is upright already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_turned = image.format != "TIFF" and orientation in (5, 6, 7, 8)
        return (image.width, image.height) if is_turned else (image.height, image.width)


def _read_bytes(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    return np.array(image if image.mode == mode else image.convert(mode))


@contextmanager
def _open(open_file: Opener, origin: str) -> Iterator[Any]:
    try:
        with open_file() as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_FORMATS)
            with image:
                check_pixel_count((image.height, image.width), origin)
                yield image
    except (InputError, MemoryError):  # A lack of memory must not get a sound file skipped.
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{origin} is beyond the limit of {MAX_PIXELS:,} pixels per image. "
            "Shrink it, or cut it into tiles."
        ) from error
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"{origin} is not a readable image ({cause}). Remove it, save it again as PNG or JPEG, or "
            "choose to skip corrupt files."
        ) from error
