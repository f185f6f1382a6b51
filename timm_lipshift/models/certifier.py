"""Turn a model's proof into certificates for images."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from ..bounds import Rounding, WorstCase, certified_radius, product_up
from ..bounds.arithmetic import gamma
from ..errors import CertificationError
from ..layers import LayerBound, NormalizedHead
from ..layers.audit import contents, settings_of, tensors_of
from ..layers.base import Size
from ..layers.cache import remembered
from ..layers.container import Step, prove_steps, total_bound

_PIXELS_PER_CHUNK = 128 * 32 * 32


class Certifier:
    """The proof of a trunk and head at one input size. It lapses when a weight changes: do not keep it.

    If `exact`, it runs float64 copies of the layers on the CPU, and its rounding allowance is proven too.
    """

    def __init__(self, steps: Sequence[Step], head: NormalizedHead, size: Size, exact: bool = False) -> None:
        parts = [*steps, ("head", head)]
        bounds = prove_steps(parts, size)
        self.bounds, self.exact = bounds[:-1], exact
        self.pixel_error = gamma(2) * math.sqrt(math.prod(size)) if exact else 0.0  # of uint8 over 255
        features = self.bounds[-1].output_size if self.bounds else size
        self.margins = remembered(head, "head", ("margins", features), lambda key: head.prove_margins(key[1]))
        self.trunk_lipschitz = total_bound(self.bounds)
        product = self.margins.lipschitz * self.trunk_lipschitz
        self.margin_lipschitz = product.nextafter(product.new_tensor(math.inf)).fill_diagonal_(0)
        if not self.margin_lipschitz.isfinite().all():
            raise CertificationError(
                "Cannot certify: the weights are so large that the bound overflows float64"
            )
        *self.layers, self.head = (_in_float64(name, layer) if exact else layer for name, layer in parts)
        self.roundings: list[Rounding | WorstCase] = (
            [_worst_case(bound) for bound in bounds]
            if exact
            else [*(bound.rounding for bound in self.bounds), self.margins.rounding]
        )

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Give labels and radii, on the CPU, by running the very layers that were proven."""
        count = _PIXELS_PER_CHUNK // (pixels.shape[2] * pixels.shape[3] * (2 if self.exact else 1))
        results = map(self._run_at_any_scale, pixels.split(max(1, count)))
        return self.radii(*(torch.cat(parts) for parts in zip(*results, strict=True)))

    def run(self, pixels: Tensor, wide: bool = False) -> tuple[Tensor, Tensor]:
        """Give the logits, and each image's norm on entering each layer that rounds, and the head.

        Only `wide` norms, which are summed in float64, are right outside 1e-12 to 1e18.
        """
        x, columns = pixels, []
        for layer, rounding in zip(self.layers, self.roundings[:-1], strict=True):
            if rounding.floor or rounding.slope:
                columns.append(_norms(x, wide))
            x = layer(x)
        return self.head(x).cpu(), torch.stack([*columns, _norms(x, wide)], 1).cpu().double()

    def radii(self, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Give labels and radii from what `run` gave."""
        label, columns = logits.argmax(1), iter(norms.unbind(1))

        # The features' rounding error: for the image, and what a perturbation adds per unit of its norm.
        error, growth, reach = torch.full_like(norms[:, 0], self.pixel_error), 0.0, 1.0
        room = torch.full_like(error, math.inf)
        for bound, rounding in zip(self.bounds, self.roundings[:-1], strict=True):
            # A copy's own error so far, and the image's, both add to the norm that the copy rounds at.
            gain = bound.lipschitz + 2 * rounding.slope
            if rounding.floor or rounding.slope:
                norm = next(columns)
                room = room.minimum(_room_before_overflow(rounding, norm + 2 * error, reach + growth))
                error = error * gain + rounding.slope * norm + rounding.floor
            else:
                error = error * gain
            growth = growth * gain + rounding.slope * reach
            reach = product_up([reach, bound.lipschitz])

        rounding, norm = self.roundings[-1], next(columns)
        head = self.margins.lipschitz[label] + 4 * rounding.slope
        margin_error = head * error[:, None] + 2 * (rounding.slope * norm[:, None] + rounding.floor)
        rates = self.margin_lipschitz[label] + head * growth + 2 * rounding.slope * reach
        # Twice the error: once for the image, once for its perturbed copy.
        radius = certified_radius(logits, label, rates, 2 * margin_error)
        return label, radius.minimum(room).minimum(
            _room_before_overflow(rounding, norm + 2 * error, reach + growth)
        )

    def _run_at_any_scale(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits, norms = self.run(pixels)
        if self.exact or ((norms > 1e-12) & (norms < 1e18)).all():
            return logits, norms
        return self.run(pixels, wide=True)  # float32 squares may have vanished or overflowed


def _in_float64(name: str, layer: nn.Module) -> nn.Module:
    def widened(_: object) -> nn.Module:
        copy = deepcopy(layer).cpu().double().eval()
        for part in copy.modules():  # `double` passes over tensors that were never registered
            for held in contents([tensors_of(part), settings_of(part)]):
                if isinstance(held, Tensor):
                    held.data = held.data.cpu().double() if held.is_floating_point() else held.data.cpu()
        return copy

    return remembered(layer, name, "float64", widened)


def _worst_case(bound: LayerBound) -> WorstCase:
    if bound.worst_case is None and (bound.rounding.slope or bound.rounding.floor):
        raise CertificationError(
            f"Cannot certify '{bound.name}' on the exact path: it rounds, and its bound gives no `worst_case`"
        )
    return bound.worst_case or WorstCase()


def _room_before_overflow(rounding: Rounding | WorstCase, norms: Tensor, reach: float) -> Tensor:
    """Limit the radius to where a perturbed copy stays within the range of its numbers in this layer."""
    return (rounding.room(norms) / reach).nan_to_num(0).clamp_min(0)


def _norms(x: Tensor, wide: bool) -> Tensor:
    rows = (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).flatten(1)
    return torch.linalg.vector_norm(rows.cpu().double() if wide else rows, dim=1)
