"""Steps in proportion to each weight's scale. A placed model's span 2^-48 to 2^12, which Adam would wreck."""

import math

import torch
from torch import Tensor

from ..layers import NormalizedHead
from ..models import CertifiedModel
from ..models.lipshift import Block, PatchEmbed, PatchMerge
from ..models.placement import has_placed_gain


@torch.no_grad()
def weight_scales(model: CertifiedModel) -> dict[str, float]:
    """Give a power of two for each weight that is not on the scale of 1, if the model was placed."""
    scales: dict[str, float] = {}
    activations, is_placed = 1.0, False
    for name, layer in model.named_modules():
        if isinstance(layer, Block):
            gain = _power_of_two(1 + layer.scale.abs())
            scales |= {f"{name}.norm.bias": activations, f"{name}.conv.bias": activations}
            scales[f"{name}.scale"], activations = gain, activations * gain
            if has_placed_gain(layer.scale):
                scales[f"{name}.conv.weight"], is_placed = _entry_of_a_unit_row(layer.conv.weight), True
        elif isinstance(layer, PatchEmbed | PatchMerge) or (isinstance(layer, NormalizedHead) and is_placed):
            gain = _power_of_two(layer.get_parameter("norm.weight").abs())
            activations *= gain
            scales |= {f"{name}.norm.weight": gain, f"{name}.norm.bias": activations}
            if not isinstance(layer, NormalizedHead):
                scales[f"{name}.conv.weight"] = _entry_of_a_unit_row(layer.conv.weight)
    return scales if is_placed else {}


def _power_of_two(magnitudes: Tensor) -> float:
    return 2.0 ** round(math.log2(float(magnitudes.max()) or 1))


def _entry_of_a_unit_row(kernel: Tensor) -> float:
    return 2.0 ** -round(math.log2(kernel[0].numel()) / 2)
