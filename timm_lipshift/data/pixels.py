"""Decoding, resizing and stacking of images."""

import io
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from tqdm import tqdm

from ..errors import InputError

Size = tuple[int, int]

# Formats are sniffed from the content, so leave out those that Pillow hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")


def size_error(first: str, first_size: Sequence[int], other: str, other_size: Sequence[int]) -> InputError:
    return InputError(
        f"Image sizes differ: {first} is {first_size[0]}x{first_size[1]} (height x width) but {other} is "
        f"{other_size[0]}x{other_size[1]}. Set data.img_size to resize all images."
    )


def resize(images: torch.Tensor, size: Size | None) -> torch.Tensor:
    if size is None or images.shape[2:] == size:
        return images
    return F.interpolate(images, size=size, mode="bilinear", antialias=True).contiguous()


def from_unit_floats(values: np.ndarray, origin: str) -> np.ndarray:
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= 1):  # Also true for NaN.
        raise InputError(
            f"{origin} holds floats from {low:g} to {high:g}. Save pixels as uint8, or as floats in [0, 1] "
            "with no normalisation."
        )
    return np.rint(values.astype(np.float32, copy=False) * 255).astype(np.uint8)


def decode_all(files: Iterable[tuple[str, bytes]], count: int, size: Size | None) -> torch.Tensor:
    """Stack `count` (name, content) pairs as uint8 NCHW, with one channel if every image is grey."""
    stack = torch.empty(0)
    first_name = ""
    progress = tqdm(files, "Reading images", total=count, delay=2, leave=False, disable=None)
    for index, (name, content) in enumerate(progress):
        image = resize(_decode(name, content)[None], size)[0]
        if index == 0:
            first_name, stack = name, _allocate(count, image.shape, name)
        if image.shape[1:] != stack.shape[2:]:
            raise size_error(first_name, stack.shape[2:], name, image.shape[1:])
        if len(image) > stack.shape[1]:
            grey, stack = stack, _allocate(count, image.shape, name)
            stack[:index] = grey[:index]
        stack[index] = image
    return stack


def _allocate(count: int, shape: Sequence[int], name: str) -> torch.Tensor:
    try:
        return torch.empty((count, *shape), dtype=torch.uint8)
    except RuntimeError as error:
        raise InputError(
            f"{count} images of {shape[1]}x{shape[2]} like {name} do not fit in memory. "
            "Set a smaller data.img_size."
        ) from error


def _decode(name: str, content: bytes) -> torch.Tensor:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            # A camera's MPO file is one photo with previews attached.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise InputError(f"{name} has several frames. Save each frame as an image of its own.")
            pixels = _to_uint8(ImageOps.exif_transpose(image), name)
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"{name} is not a readable image ({cause}). Remove it, or save it again as PNG or JPEG."
        ) from error
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1).copy()
    return torch.from_numpy(pixels[:1] if (pixels == pixels[0]).all() else pixels)


def _to_uint8(image: Image.Image, name: str) -> np.ndarray:
    if image.mode == "F":
        return from_unit_floats(np.asarray(image), name)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise InputError(f"{name} has values outside 0..65535. Save it with 8 or 16 unsigned bits.")
        return np.rint(values / 257).astype(np.uint8)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
