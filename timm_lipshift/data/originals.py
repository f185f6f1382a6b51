"""One image as a program holds it, read as its file would be."""

import io
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from .decoding import decode, decode_opened
from .pixels import check_pixel_count
from .scaling import Scale

Original = str | os.PathLike | bytes | Image.Image | np.ndarray | Tensor

_CHANNELS = (1, 3)  # no alpha: a radius would not cover changes to it
_OVERSHOOT = 1e-4  # of a resize. Clipping it moves no two images apart
_FULL = {"bool": 1, "uint8": 255, "uint16": 65535}  # other integers say nothing of their range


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
    axes = [axis for axis in channel_axes if values.ndim == 3 and values.shape[axis] in _CHANNELS]
    if not (values.ndim == 2 or axes) or not values.size or values.dtype.kind not in "buif":
        raise InputError(
            f"{origin} holds {values.dtype} in the shape {values.shape}. Give numbers as HW, HWC or CHW, "
            "grey or RGB without alpha, and several images as a list"
        )
    values = np.moveaxis(values, axes[0], 2) if axes else values[:, :, None]
    check_pixel_count(values.shape[:2], origin)
    full = 1 if values.dtype.kind == "f" else _FULL.get(values.dtype.name)
    if values.dtype.kind == "f" and not scale.value_range:
        values = np.where(abs(values - 0.5) <= 0.5 + _OVERSHOOT, values.clip(0, 1), values)
    return scale.values(values, full, origin).transpose(2, 0, 1)
