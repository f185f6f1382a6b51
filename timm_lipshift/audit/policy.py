"""Decide whether to answer, and which classes to list. `Predictor`, the commands and ONNX all run this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .coverage import Candidates
from .novelty import Unfamiliar
from .records import counted_radius
from .rules import Rules


class Decision(NamedTuple):
    abstained: Tensor
    unfamiliar: Tensor
    candidates: Tensor | None
    """A mask over the classes, given a rule for it."""


def abstains(radius: Any, threshold: Any, unfamiliar: Any) -> Any:
    """Take arrays or tensors."""
    return unfamiliar | ~(radius > threshold)


class Policy(nn.Module):
    """Abstain by a stored rule or, without one, wherever an image is not certified at `eps`."""

    threshold: Tensor

    def __init__(self, size: Sequence[int], eps: float, original_pixels: bool, rules: Rules) -> None:
        super().__init__()
        abstention = rules.abstention
        self.candidates = Candidates(rules.coverage.gaps) if rules.coverage else None
        self.original_pixels, self.has_rule = original_pixels, abstention is not None
        self.unfamiliar = Unfamiliar(abstention.novelty, size) if abstention and abstention.novelty else None
        # A tensor, so that the ONNX exporter keeps every digit.
        threshold = abstention.threshold if abstention else eps
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))

    def forward(self, pixels: Tensor, logits: Tensor, radius: Tensor, original_radius: Tensor) -> Decision:
        """Take a batch's float64 pixels at the model's size, its logits and its radii."""
        unfamiliar = self.unfamiliar(pixels) if self.unfamiliar else radius < 0
        deciding = radius if self.has_rule else counted_radius(radius, original_radius, self.original_pixels)
        candidates = self.candidates(logits) if self.candidates else None
        return Decision(abstains(deciding, self.threshold, unfamiliar), unfamiliar, candidates)
