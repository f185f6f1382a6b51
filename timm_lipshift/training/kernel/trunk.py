"""Regroup a model's layers so that each matrix takes in the centring, activation and shift before it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import BatchCenter, ChannelCenter, MaxMin, PartialAbs, PatchConv, Shift, fused
from ...models import CertifiedModel
from ...proof.integrity import is_built_in
from .product import Product, is_available, stored_as

# The layers of a unit, in order. All but the matrix are optional.
_ORDER: dict[str, tuple[type, ...]] = {
    "shift": (Shift,),
    "centre_inputs": (ChannelCenter,),
    "conv": (PatchConv,),
    "centre_outputs": (ChannelCenter,),
    "centre_batch": (BatchCenter,),
    "act": (MaxMin, PartialAbs),
}


@dataclass
class _Unit:
    conv: PatchConv
    shift: Shift | None = None
    centre_inputs: ChannelCenter | None = None
    centre_outputs: ChannelCenter | None = None
    centre_batch: BatchCenter | None = None
    act: MaxMin | PartialAbs | None = None

    def matrix(self) -> Tensor:
        """Centring over channels is linear, and cheaper on the weights than on the images."""
        weight: Tensor = self.conv.weight
        if self.centre_inputs:
            weight = weight - weight.mean(1, keepdim=True)
        if self.centre_outputs:
            weight = weight - weight.mean(0)
        return weight.flatten(1) if weight.shape[2] == 1 else weight.permute(0, 2, 3, 1).flatten(1)

    def offset(self, matrix: Tensor, mean_row: Tensor) -> Tensor | None:
        if not self.centre_batch:
            return None
        mean = fused.whole_batch_mean(matrix @ mean_row)
        self.centre_batch.running_mean.lerp_(mean.detach(), self.centre_batch.momentum)
        return self.centre_batch.bias - mean

    def sources(self, channels: int, height: int, width: int) -> Tensor:
        """Learn where each term comes from, by passing the entries' own numbers through the layers."""
        numbers = torch.arange(1.0, height * width * channels + 1, dtype=torch.float64)
        x, patch = numbers.view(1, height, width, channels).permute(0, 3, 1, 2), self.conv.weight.shape[2]
        x = F.pad(self.shift(x) if self.shift else x, (0, -width % patch, 0, -height % patch))
        patches = x[0].unfold(1, patch, patch).unfold(2, patch, patch).permute(1, 2, 3, 4, 0)
        return patches.flatten(2).flatten(0, 1).long() - 1


def fused_features(model: CertifiedModel, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """Give `model.forward_features` in training mode, at its `img_size`, or None where that cannot be."""
    units, last_layers = _units(model)
    # The units are laid out for our families, whose stems keep the images' size.
    is_plain = all(map(is_built_in, model.modules())) and not list(model.stem.parameters())
    if not (units and is_plain and is_available(dtype)):
        return None
    size: tuple[int, ...] = (model.in_chans, *model.img_size)
    products, act = [], None
    for unit in units:
        channels, height, width = size
        folded = int(channels * act.fraction) if isinstance(act, PartialAbs) else 0
        products.append(
            Product(unit.sources(*size), height * width, channels, folded, isinstance(act, MaxMin), dtype)
        )
        size, act = unit.conv.output_size(size), unit.act

    def features(images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            x, offset = model.stem(images).permute(0, 2, 3, 1).flatten(1, 2).to(stored_as(dtype)), None
            for unit, product in zip(units, products, strict=True):
                matrix = unit.matrix()
                x, mean_row = product(x, offset, matrix)
                offset = unit.offset(matrix, mean_row)
            x = x.float() if offset is None else x + offset
            x = x.unflatten(1, size[1:]).permute(0, 3, 1, 2)
            for layer in (act, *last_layers):
                x = layer(x) if layer else x
            return x

    return features


def _units(model: CertifiedModel) -> tuple[list[_Unit], list[nn.Module]]:
    """Give the units that the stages open with, and the layers that are left after them."""
    layers: list[nn.Module] = list(_flattened(model.stages))
    units: list[_Unit] = []
    while True:
        remaining, found = layers.copy(), {}
        for role, kinds in _ORDER.items():
            if remaining and type(remaining[0]) in kinds:
                found[role] = remaining.pop(0)
        conv = found.get("conv")
        if (
            not isinstance(conv, PatchConv)
            or conv.bias is not None
            or ("act" in found and "centre_batch" not in found)
        ):
            return units, layers
        units.append(_Unit(**found))  # type: ignore[arg-type]
        layers = remaining


def _flattened(module: nn.Module) -> Iterator[nn.Module]:
    for layer in module if isinstance(module, nn.Sequential) else ():
        yield from _flattened(layer) if isinstance(layer, nn.Sequential) else [layer]
