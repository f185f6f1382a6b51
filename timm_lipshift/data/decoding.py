"""From an image file to its upright pixels: picks the library that reads it exactly.

The content decides the format. Pillow decodes, and tifffile or libpng where Pillow would lose bits. AVIF and
colour HEIC are read at 8 bits. Signed and wider integers count as unsigned 16-bit ones, if their values fit.
"""

import io
import logging
import math
import os
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, SAMPLESPERPIXEL
from torch import Tensor

from ..errors import InputError
from ..utils.requirements import how_to_install
from .pixels import Scale, Size, SoundImageError, StoredValues, check_pixel_count, full_value, too_large

Opener = Callable[[], IO[bytes]]

# Formats are sniffed from the content, so leave out those that Pillow hands to other programs.
_FORMATS = ("PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")

Original = str | os.PathLike | bytes | Image.Image | np.ndarray | Tensor

_ARRAY_CHANNELS = (1, 3)  # no alpha: a radius would not cover changes to it
_OVERSHOOT = 1e-4  # of a resize. Clipping it moves no two images apart
_ARRAY_FULL = {"bool": 1, "uint8": 255, "uint16": 65535}  # other integers say nothing of their range

_GREY_MODES = ("1", "L", "LA", "La")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5
_TIFF_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _CMYK: 4}
_UNSPECIFIED, _PREMULTIPLIED, _STRAIGHT = 0, 1, 2

_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}

_SETTINGS_LOCK = threading.RLock()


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
        with _lenient_decoders():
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


# One image as a program holds it, read as its file would be.


def is_one_image(value: object) -> bool:
    return value.ndim != 4 if isinstance(value, np.ndarray | Tensor) else isinstance(value, Original)


def read_original(image: object, origin: str, scale: Scale) -> Tensor:
    """Give CHW pixels at the image's own size: uint8, or float64 in [0, 1]."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        if not path.is_file():
            raise InputError(f"{path} is not a file. For a folder's images, pass a list of their paths")
        pixels = decode(lambda: path.open("rb"), str(path), scale)
    elif isinstance(image, bytes):
        pixels = decode(partial(io.BytesIO, image), origin, scale)
    elif isinstance(image, Image.Image):
        pixels = decode_opened(image, origin, scale)
    elif isinstance(image, Tensor):
        tensor = image.detach().cpu()
        values = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        pixels = _from_array(values, origin, scale, channel_axes=(0, 2))
    elif isinstance(image, np.ndarray):
        pixels = _from_array(image, origin, scale, channel_axes=(2, 0))
    else:
        raise InputError(
            f"{origin} is a {type(image).__name__}. Give a path, bytes, a PIL image, an array or a tensor"
        )
    return torch.from_numpy(np.array(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float64, order="C"))


def _from_array(values: np.ndarray, origin: str, scale: Scale, channel_axes: tuple[int, int]) -> np.ndarray:
    """The first of `channel_axes` wins where both could hold the channels."""
    axes = [axis for axis in channel_axes if values.ndim == 3 and values.shape[axis] in _ARRAY_CHANNELS]
    if not (values.ndim == 2 or axes) or not values.size or values.dtype.kind not in "buif":
        raise InputError(
            f"{origin} holds {values.dtype} in the shape {values.shape}. Give numbers as HW, HWC or CHW, "
            "grey or RGB without alpha, and several images as a list"
        )
    values = np.moveaxis(values, axes[0], 2) if axes else values[:, :, None]
    check_pixel_count(values.shape[:2], origin)
    full = 1 if values.dtype.kind == "f" else _ARRAY_FULL.get(values.dtype.name)
    if values.dtype.kind == "f" and not scale.value_range:
        values = np.where(abs(values - 0.5) <= 0.5 + _OVERSHOOT, values.clip(0, 1), values)
    return scale.values(values, full, origin).transpose(2, 0, 1)


# A file whose header has been read, in the library that reads it exactly.


class Picture(ABC):
    size: Size  # As `read` gives it.
    has_several_frames: bool

    @abstractmethod
    def read(self) -> StoredValues: ...

    @abstractmethod
    def orientation(self) -> object:
        """The EXIF turn that `read` leaves undone. It may be stored after the pixels."""


class PillowPicture(Picture):
    """Up to 8 bits a value, and plain grey of any depth."""

    def __init__(self, image: Any) -> None:
        self.image, self.size = image, (image.height, image.width)
        self.has_several_frames = getattr(image, "is_animated", False)
        mend_xmp(image)

    def orientation(self) -> object:
        return None if self.image.format == "TIFF" else read_orientation(self.image)  # Loading turns a TIFF.

    def read(self) -> StoredValues:
        image = self.image
        image.load()
        if image.mode[0] in "IF":
            values = np.atleast_3d(np.array(image))
            return StoredValues(values, full_value(values.dtype, 16))
        mode = "L" if image.mode in _GREY_MODES else "RGB"
        if image.has_transparency_data:
            straight = image.convert("LA") if image.mode == "La" else image
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
        return StoredValues(
            np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode))), 255
        )


class LibpngPicture(PillowPicture):
    """Pillow cuts 16-bit colour to 8 bits, and misses the transparent level of 2- and 4-bit grey."""

    def __init__(self, image: Any, file: IO[bytes]) -> None:
        super().__init__(image)
        self._file = file

    @staticmethod
    def is_needed(image: Any) -> bool:
        stored_as = image.tile[0].args
        return ";16" in stored_as or (stored_as in ("L;2", "L;4") and "transparency" in image.info)

    def read(self) -> StoredValues:
        import imagecodecs

        self.image.load()  # For the metadata that follows the pixels.
        self._file.seek(0)
        values = imagecodecs.png_decode(self._file.read())
        return StoredValues.with_alpha_last(values, np.iinfo(values.dtype).max)


class DeepPpmPicture(PillowPicture):
    """Pillow parses the header, but would round the values to another maximum."""

    @staticmethod
    def is_needed(image: Any) -> bool:
        tile = image.tile[0]
        return tile.codec_name != "raw" and isinstance(tile.args, tuple) and tile.args[-1] > 255

    def read(self) -> StoredValues:
        file, tile = self.image.fp, self.image.tile[0]
        shape = (*self.size, len(self.image.getbands()))
        file.seek(tile.offset)
        if tile.codec_name == "ppm_plain":
            values = np.array(re.sub(rb"#.*", b"", file.read()).split()).astype(np.int64)
        else:
            values = np.frombuffer(file.read(2 * int(np.prod(shape))), ">u2")
        return StoredValues(values.reshape(shape), tile.args[-1])


class TiffPicture(Picture):
    """The files that Pillow would cut short, wrap round or refuse: deep, signed and floating-point ones."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        import tifffile

        file.seek(0)
        self._tiff = tifffile.TiffFile(file, name="image.tif")
        page: Any = self._tiff.pages.first
        self._page, self._origin, self.size = page, origin, (page.imagelength, page.imagewidth)
        self.has_several_frames = self._tiff.pages.is_multipage or page.imagedepth > 1
        check_pixel_count((page.tilelength, page.tilewidth), f"A tile of {origin}")

    @staticmethod
    def is_needed(image: Any) -> bool:
        tags = image.tag_v2
        drops_bands = image.mode == "L" and tags.get(SAMPLESPERPIXEL, 1) > 1
        return max(tags.get(BITSPERSAMPLE, (1,))) > 8 or max(tags.get(SAMPLEFORMAT, (1,))) > 1 or drops_bands

    def orientation(self) -> object:
        tags, holder = self._page.tags, Image.Image()
        holder.info["xmp"] = tags.valueof("XMP", b"")
        mend_xmp(holder)
        return tags.valueof("Orientation", read_orientation(holder))

    def read(self) -> StoredValues:
        page = self._page
        model = page.tags.valueof("PhotometricInterpretation", _BLACK_IS_ZERO)
        channels, extra = self._layout(model)
        if len(page.dataoffsets) < math.prod(page.chunked) or not all(
            (*page.dataoffsets, *page.databytecounts)
        ):
            raise ValueError("strips or tiles are missing")  # tifffile would fill them with zeros.
        planes = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, height, width, samples
        values = np.moveaxis(planes[:, 0], 0, -1).reshape(*self.size, -1)
        full, alpha = full_value(values.dtype, page.bitspersample), None
        if extra != _UNSPECIFIED:
            alpha = values[..., channels : channels + 1].astype(np.float64) / full
        return StoredValues(
            values[..., :channels],
            full,
            alpha,
            extra == _PREMULTIPLIED,
            model == _WHITE_IS_ZERO,
            model == _CMYK,
        )

    def _layout(self, model: int) -> tuple[int, int]:
        """The number of colour channels, and the meaning of the one after them."""
        page = self._page
        is_real = page.dtype is not None and page.dtype.kind in "iuf" and isinstance(page.bitspersample, int)
        if model not in _TIFF_CHANNELS or not is_real:
            raise InputError(
                f"{self._origin} is a TIFF of {getattr(model, 'name', model)} {page.dtype} values, which "
                "cannot be read exactly. Save it as grey or RGB."
            )
        channels = _TIFF_CHANNELS[model]
        spare = page.samplesperpixel - channels
        if not spare:
            return channels, _UNSPECIFIED
        extra = (*page.extrasamples, _STRAIGHT if model == _RGB else _UNSPECIFIED)[0]
        # A fourth value beside RGB is often padding. A second beside grey is a band, and must not be lost.
        if spare != 1 or (channels == 1 and extra == _UNSPECIFIED):
            raise InputError(
                f"{self._origin} has {page.samplesperpixel} bands that are not marked as grey or RGB with "
                "alpha. Save one band as grey, or three as RGB."
            )
        return channels, extra


@contextmanager
def _lenient_decoders() -> Iterator[None]:
    """Pass over odd metadata in silence. These settings are the whole process's, so they are put back."""
    loggers, silence = (
        [logging.getLogger(name) for name in ("imagecodecs", "tifffile")],
        logging.NullHandler(),
    )
    with _SETTINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        # Editors write XMP beyond Pillow's 1 MB for one chunk. Its 64 MB for all of a file's text still hold.
        limit, PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
        for logger in loggers:
            logger.addHandler(silence)
        try:
            yield
        finally:
            PngImagePlugin.MAX_TEXT_CHUNK = limit
            for logger in loggers:
                logger.removeHandler(silence)


@contextmanager
def _open(open_file: Opener, origin: str) -> Iterator[Picture]:
    try:
        with open_file() as file, _lenient_decoders():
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


# Turning an image upright, by its EXIF or XMP.


def mend_xmp(image: Image.Image) -> None:
    """A TIFF may type its XMP as text, or as numbers, and Pillow searches it as bytes."""
    xmp = image.info.get("xmp", b"")
    if not isinstance(xmp, bytes):
        image.info["xmp"] = str(xmp).encode()


def read_orientation(image: Image.Image) -> object:
    """Pillow's `exif_transpose` would also write every tag back, and fail on one of the wrong type."""
    try:
        # A PNG's own getexif decodes it.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers, too, show an image with a broken EXIF block as it is stored.
        return None


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Contiguous HWC."""
    turned = pixels.swapaxes(0, 1) if orientation in _TRANSPOSED else pixels
    axes = _FLIPPED_AXES.get(orientation)  # type: ignore[call-overload]
    return np.flip(turned, axes).copy() if axes else np.ascontiguousarray(turned)


def upright_size(size: Size, orientation: object) -> Size:
    return (size[1], size[0]) if orientation in _TRANSPOSED else size
