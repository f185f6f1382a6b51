"""What an image processor of transformers does to pixels. It is too slow to run, so it is measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from ..data.pixels import Size


class Preparation(NamedTuple):
    """A model takes `(pixels - mean) / std` of pixels in [0, 1], with its channels in this order."""

    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False


def measure(processor: Any, size: Size) -> Preparation:
    """Show it plain images of `size`. Its file lacks the defaults, and each class has its own keys."""
    black, white, blue = (
        processor(images=Image.new("RGB", size[::-1], colour), return_tensors="pt")["pixel_values"]
        for colour in ("black", "white", "blue")
    )
    height, width = black.shape[-2:]
    black, white, blue = (
        x[..., height // 2, width // 2].flatten()[:3].double() for x in (black, white, blue)
    )
    std = 1 / (white - black)
    is_bgr = int(((blue - black) * std).argmax()) == 0
    return Preparation((height, width), _rounded((-black * std).tolist()), _rounded(std.tolist()), is_bgr)


def _rounded(values: Sequence[float]) -> tuple[float, ...]:
    """Machines that round differently must still agree on the teacher."""
    return tuple(round(value, 6) for value in values)
