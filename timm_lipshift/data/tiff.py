"""The TIFF files that Pillow would cut short, wrap round or refuse: deep, signed and floating-point ones."""

import math
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, SAMPLESPERPIXEL

from ..errors import InputError
from .orientation import mend_xmp, read_orientation
from .pictures import Picture
from .pixels import check_pixel_count
from .scaling import StoredValues, full_value

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5
_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _CMYK: 4}
_UNSPECIFIED, _PREMULTIPLIED, _STRAIGHT = 0, 1, 2


class TiffPicture(Picture):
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
        if model not in _CHANNELS or not is_real:
            raise InputError(
                f"{self._origin} is a TIFF of {getattr(model, 'name', model)} {page.dtype} values, which "
                "cannot be read exactly. Save it as grey or RGB."
            )
        channels = _CHANNELS[model]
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
