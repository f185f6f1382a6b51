"""Decide whether to answer. `Predictor`, the commands and ONNX files all run this one module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .novelty import Unfamiliar
from .records import counted_radius
from .rules import Abstention


class Decision(NamedTuple):
    abstained: Tensor
    unfamiliar: Tensor


def abstains(radius: Any, threshold: Any, unfamiliar: Any) -> Any:
    """Take arrays or tensors."""
    return unfamiliar | ~(radius > threshold)


class Policy(nn.Module):
    """Abstain by a stored rule or, without one, wherever an image is not certified at `eps`."""

    threshold: Tensor

    def __init__(
        self, size: Sequence[int], eps: float, original_pixels: bool, abstention: Abstention | None
    ) -> None:
        super().__init__()
        self.original_pixels, self.has_rule = original_pixels, abstention is not None
        self.unfamiliar = Unfamiliar(abstention.novelty, size) if abstention and abstention.novelty else None
        # A tensor, so that the ONNX exporter keeps every digit.
        threshold = abstention.threshold if abstention else eps
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))

    def forward(self, pixels: Tensor, radius: Tensor, original_radius: Tensor) -> Decision:
        """Take a batch's float64 pixels at the model's size, and its radii."""
        unfamiliar = self.unfamiliar(pixels) if self.unfamiliar else radius < 0
        deciding = radius if self.has_rule else counted_radius(radius, original_radius, self.original_pixels)
        return Decision(abstains(deciding, self.threshold, unfamiliar), unfamiliar)
