"""From an image file to its upright pixels: picks the library that reads it exactly.

The content decides the format. Pillow decodes, and tifffile or libpng where Pillow would lose bits. AVIF and
colour HEIC are read at 8 bits. Signed and wider integers count as unsigned 16-bit ones, if their values fit.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import Image, JpegImagePlugin, TiffImagePlugin

from ..errors import InputError
from ..requirements import how_to_install
from .orientation import upright, upright_size
from .pictures import DeepPpmPicture, LibpngPicture, Picture, PillowPicture
from .pixels import Size, check_pixel_count, too_large
from .scaling import Scale, SoundImageError
from .tiff import TiffPicture

Opener = Callable[[], IO[bytes]]

# Formats are sniffed from the content, so leave out those that Pillow hands to other programs.
_FORMATS = ("PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def decode(open_file: Opener, origin: str, scale: Scale | None = None) -> np.ndarray:
    """CHW with the file's own channels: uint8, or floats in [0, 1] for more than 8 bits or a stated range."""
    with _open(open_file, origin) as picture:
        if picture.has_several_frames:
            raise InputError(f"{origin} has several frames. Save each frame as an image of its own.")
        stored, orientation = picture.read(), picture.orientation()
    return upright((scale or Scale()).image(stored, origin), orientation).transpose(2, 0, 1)


def decode_opened(image: Image.Image, origin: str, scale: Scale) -> np.ndarray:
    """The same for a Pillow image, at its present frame."""
    picture = PillowPicture(image)
    check_pixel_count(picture.size, origin)
    try:
        stored = picture.read()
    except (OSError, ValueError) as error:
        raise InputError(f"{origin} is not a readable image ({error}).") from error
    if not stored.values.size:
        raise InputError(f"{origin} has no pixels.")
    return upright(scale.image(stored, origin), picture.orientation()).transpose(2, 0, 1)


def header_size(open_file: Opener, origin: str) -> Size:
    """The upright height and width, without decoding."""
    with _open(open_file, origin) as picture:
        return upright_size(picture.size, picture.orientation())


@contextmanager
def _open(open_file: Opener, origin: str) -> Iterator[Picture]:
    try:
        with open_file() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # About metadata, or a size that is checked here.
            picture = _identify(file, origin)
            check_pixel_count(picture.size, origin)
            yield picture
    except (InputError, MemoryError, ImportError):  # A fault of this machine must not get a file skipped.
        raise
    except Image.DecompressionBombError as error:
        raise too_large(f"{origin} is") from error
    except Exception as error:  # The decoders raise many unrelated types.
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"{origin} is not a readable image ({cause}). Remove it, save it again as PNG or JPEG, or "
            "choose to skip corrupt files."
        ) from error


def _identify(file: IO[bytes], origin: str) -> Picture:
    start = file.read(32)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):
        return PillowPicture(_Jpeg(file))
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start:
        return PillowPicture(_open_heif(file, origin))
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if start[:4] in TiffImagePlugin.PREFIXES:
            return TiffPicture(file, origin)
        raise
    if image.format == "TIFF" and TiffPicture.is_needed(image):
        return TiffPicture(file, origin)
    if image.format == "PNG" and LibpngPicture.is_needed(image):
        return LibpngPicture(image, file)
    if image.format == "PPM" and DeepPpmPicture.is_needed(image):
        return DeepPpmPicture(image)
    return PillowPicture(image)


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """The photo alone, without the previews that a camera's MPO file attaches."""

    def _read_dpi_from_exif(self) -> None:
        """A resolution of the wrong type would get the whole file refused."""


def _open_heif(file: IO[bytes], origin: str) -> Any:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise SoundImageError(
            f"{origin} is a HEIC image, which needs pillow-heif. {how_to_install('heic')}"
        ) from error
    return HeifImageFile(file)
