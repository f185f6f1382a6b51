"""Images of more than 8 bits a value, which Pillow's own conversions would clip or cut short."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from PIL import ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from ..errors import InputError
from .pixels import check_unit_floats

Reopen = Callable[[], AbstractContextManager[Any]]

_FULL = 65535
_WHITE_IS_ZERO = 0


def is_deep(image: Any) -> bool:
    if image.mode[0] in "IF":
        return True
    if image.format == "TIFF":
        return max(image.tag_v2.get(BITSPERSAMPLE, (1,))) > 8
    if image.format == "PPM":
        return _ppm_maximum(image) > 255
    return image.format == "PNG" and ";16" in _raw_mode(image.tile[0])


def read_deep(image: Any, reopen: Reopen, origin: str) -> np.ndarray:
    """Upright HW or HWC float64 in [0, 1], with transparency laid over white."""
    if image.format == "PPM" and _ppm_maximum(image) > 255:
        values = _read_ppm(image)
    elif image.mode[0] in "IF":
        values = _read_grey(image, origin)
    else:
        values = _read_colour(image, reopen, origin)
    check_unit_floats(values, origin)
    return values


def _read_grey(image: Any, origin: str) -> np.ndarray:
    tags = getattr(image, "tag_v2", {})
    values = _upright(image).astype(np.float64)
    if image.mode != "F":
        if values.min() < 0 or values.max() > _FULL:
            raise InputError(f"{origin} has values outside 0..{_FULL}. Save it with 8 or 16 unsigned bits.")
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = _FULL
        values /= 4095 if tags.get(BITSPERSAMPLE) == (12,) else _FULL
    return 1 - values if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else values


def _read_colour(image: Any, reopen: Reopen, origin: str) -> np.ndarray:
    """Pillow keeps the high byte of each value. Told the other byte order, it keeps the low one."""
    raw_mode = _raw_mode(image.tile[0])
    if raw_mode == "LA;16B":  # Four bytes a pixel, which come through whole as RGBA.
        values = _unpack(image, lambda _: "RGBA").view(">u2") / _FULL
        return values[..., 0] * values[..., 1] + (1 - values[..., 1])

    order = raw_mode[-1]
    if order == "N":
        order = "L" if sys.byteorder == "little" else "B"
    if getattr(image, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2:
        if image.use_load_libtiff or image.mode == "CMYK":
            raise InputError(
                f"{origin} holds 16-bit colour in separate planes, which cannot be read exactly. Save it "
                "with interleaved channels, or as PNG."
            )
        order = "L" if image.tag_v2.prefix == b"II" else "B"

    def in_order(order: str) -> Callable[[str], str]:
        # "a" is premultiplied alpha, which Pillow would divide out byte by byte.
        return lambda mode: f"{mode.partition(';')[0].replace('a', 'A')};16{order}"

    whole = _unpack(image, in_order(order)).astype(np.uint16) << 8
    with reopen() as again:
        whole |= _unpack(again, in_order("B" if order == "L" else "L"))
    if "transparency" in image.info:
        whole[(whole == image.info["transparency"]).all(-1)] = _FULL

    colour, fourth = whole[..., :3] / _FULL, whole[..., 3:] / _FULL
    if image.mode == "CMYK":
        return (1 - colour) * (1 - fourth)
    if image.mode == "RGBA":
        return np.minimum((colour if "a" in raw_mode else colour * fourth) + (1 - fourth), 1)
    return colour


def _read_ppm(image: Any) -> np.ndarray:
    tile, shape = image.tile[0], (image.height, image.width, len(image.getbands()))
    image.fp.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", image.fp.read()).split()).astype(np.int64)
    else:
        values = np.frombuffer(image.fp.read(2 * int(np.prod(shape))), ">u2")
    return values.reshape(shape) / _ppm_maximum(image)


def _ppm_maximum(image: Any) -> int:
    """0 where Pillow reads the values as they are stored."""
    tile = image.tile[0]
    return tile.args[-1] if tile.codec_name != "raw" and isinstance(tile.args, tuple) else 0


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _unpack(image: Any, change_mode: Callable[[str], str]) -> np.ndarray:
    for index, tile in enumerate(image.tile):
        mode = change_mode(_raw_mode(tile))
        image.tile[index] = tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
    return _upright(image)


def _upright(image: Any) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
