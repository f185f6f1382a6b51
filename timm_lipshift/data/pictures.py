"""An image file whose header has been read, and the readers that Pillow opens."""

import logging
import re
from abc import ABC, abstractmethod
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

from .orientation import mend_xmp, read_orientation
from .pixels import Size
from .scaling import StoredValues, full_value

_GREY_MODES = ("1", "L", "LA", "La")

# Editors write XMP beyond Pillow's 1 MB for one chunk. Its 64 MB for all of a file's text still hold.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
# Their remarks on metadata would reach the terminal once for each file, without its name.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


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
