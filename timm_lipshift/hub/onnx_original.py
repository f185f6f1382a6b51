"""The graph that takes a user's own uint8 images: the resize, both radii and the abstention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..audit import ImageMap, Predictor
from ..audit.image_map import float32_allowance
from ..bounds.arithmetic import gamma
from ..data.pixels import check_pixel_count
from ..errors import InputError

INPUT = "image"
OUTPUTS = ["label", "radius", "original_radius", "abstained", "unfamiliar"]


def original_size(size: Sequence[int], predictor: Predictor) -> tuple[int, int, int]:
    """From (height, width) or (height, width, channels), give (channels, height, width)."""
    if not (
        isinstance(size, Sequence) and len(size) in (2, 3) and all(type(n) is int and n > 0 for n in size)
    ):
        raise InputError(f"The size must be (height, width) or (height, width, channels); got {size!r}")
    check_pixel_count(size, "The size")
    low, high = predictor.model.value_range or (0, 255)
    if low < 0 or high > 255:
        raise InputError(
            f"This model reads measured values from {low:g} to {high:g}, which uint8 cannot hold. "
            "Export it without a size, and scale the values yourself"
        )
    return (size[2] if len(size) == 3 else predictor.size[0], size[0], size[1])


class FromOriginals(nn.Module):
    """Wraps `certifying`, which maps float32 pixels to logits, labels and radii."""

    def __init__(self, certifying: nn.Module, predictor: Predictor, size: Sequence[int]) -> None:
        super().__init__()
        image_map, rule = ImageMap(size, predictor.size), predictor.abstention
        self.certifying, self.novelty = certifying, predictor.novelty
        self.abstains_by_original = predictor.original_pixels and not rule
        low, high = predictor.model.value_range or (0, 255)
        constants = {
            "rows": image_map.rows,
            "columns": image_map.columns.T,
            "channels": image_map.channels,
            "low": low,
            "high": high,
            "float32_error": float32_allowance(predictor.size),
            "resize_error": 2 * image_map.error,
            "shrink": (1 - gamma(16)) / image_map.gain,
            "threshold": rule.threshold if rule else predictor.eps,
        }
        # As tensors, so that the exporter keeps every digit.
        for name, value in constants.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float64).contiguous())
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        c = dict(self.named_buffers(recurse=False))
        values = image.permute(0, 3, 1, 2).double().maximum(c["low"]).minimum(c["high"]) - c["low"]
        planes = c["rows"] @ values @ c["columns"]
        pixels = (c["channels"] @ planes.flatten(2)).unflatten(2, planes.shape[2:]) / (c["high"] - c["low"])
        _, label, radius = self.certifying(pixels.float())
        radius = (radius - c["float32_error"]).clamp_min(0)
        original_radius = (radius - c["resize_error"]).clamp_min(0) * c["shrink"]
        unfamiliar = self.novelty(pixels) > 1 if self.novelty else radius < 0
        is_clear = (original_radius if self.abstains_by_original else radius) > c["threshold"]
        return label, radius, original_radius, unfamiliar | ~is_clear, unfamiliar
