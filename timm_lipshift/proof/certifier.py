"""Turn a model's proof into certificates for images."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..bounds import WorstCase, certified_radius, product_up, round_up
from ..bounds.allowance import Allowance, Exact, allowance_for, pixel_error
from ..errors import CertificationError
from ..layers import LayerBound
from ..layers.base import Size
from ..layers.conv import PatchConv
from ..layers.head import MarginBounds
from ..layers.prepared import Overwriting, Product
from .integrity import require_no_global_hooks

PIXELS_PER_CHUNK = 128 * 32 * 32
_GPU_CHUNKS = 8  # a GPU needs filling, and has no cache to stay in
_LOGITS_PER_CHUNK = 2**21
_FRESH = (Product, PatchConv, *Overwriting.__subclasses__())


class Proof(NamedTuple):
    """All that is proven of a classifier at one input size."""

    size: Size
    bounds: list[LayerBound]
    """Each layer's, the head's last."""
    trunk_lipschitz: float
    margins: MarginBounds

    def through_trunk(self, head_rates: Tensor) -> Tensor:
        """Turn bounds on the head's margins into bounds on the model's."""
        # ONNX has no `nextafter`. The last term covers underflow.
        return head_rates * round_up(self.trunk_lipschitz) + sys.float_info.min


class Certifier:
    """Runs frozen layers beside their proof.

    Args:
        proof: It sets the input size.
        layers: What computes each of the proof's layers, the head last. An `nn.Identity` is passed over.
        sizes: The size that each must give.
        exact: As for `certify`. Unless it is False, the layers are float64 ones.
    """

    def __init__(
        self, proof: Proof, layers: Sequence[nn.Module], sizes: Sequence[Size], exact: Exact
    ) -> None:
        self.proof, self.layers, self.sizes, self.exact = proof, list(layers), sizes, exact
        self.is_float64 = exact is not False
        tested = [*(bound.rounding for bound in proof.bounds[:-1]), proof.margins.rounding]
        roundings = [
            allowance_for(exact, rounding, _worst_case(bound, exact))
            for rounding, bound in zip(tested, proof.bounds, strict=True)
        ]
        self.head_rounding = roundings[-1]
        self.measured = [*(bool(rounding.floor or rounding.slope) for rounding in roundings[:-1]), True]
        self._tabulate_errors(roundings)

    def _tabulate_errors(self, roundings: Sequence[Allowance]) -> None:
        """An image's error on entering a layer is affine in its norms so far, so tabulate it once for all."""
        count = sum(self.measured)
        errors = torch.zeros(count + 1, count, dtype=torch.float64)  # the last row is the constant term
        error = torch.zeros_like(errors[:, 0])
        error[-1] = pixel_error(self.exact, math.prod(self.proof.size)) if self.is_float64 else 0
        # `growth` is what a perturbation adds to the error, per unit of its norm.
        growth, reach, limits = 0.0, 1.0, list[tuple[float, float]]()
        for bound, rounding, measured in zip(self.proof.bounds, roundings, self.measured, strict=True):
            # A copy's own error so far, and the image's, both add to the norm that the copy rounds at.
            gain, column = bound.lipschitz + 2 * rounding.slope, len(limits)
            errors[:, column], error = error, error * gain
            if measured:
                error[column] += rounding.slope
                error[-1] += rounding.floor
                limits.append((rounding.ceiling, reach + growth))
            self.growth, self.reach = growth, reach  # on entering the head, in the end
            growth, reach = growth * gain + rounding.slope * reach, product_up([reach, bound.lipschitz])
        self.error_slopes, self.error_floors = errors[:-1].clone(), errors[-1].clone()
        self.ceilings, self.reaches = (errors.new_tensor(part) for part in zip(*limits, strict=True))

    def __call__(self, pixels: Tensor, watch: Callable[[], None] | None = None) -> tuple[Tensor, Tensor]:
        """Give labels and radii, on the CPU. `watch` is called after each layer that rounds."""
        by_pixels = PIXELS_PER_CHUNK // (pixels.shape[2] * pixels.shape[3] * (2 if self.is_float64 else 1))
        by_pixels *= _GPU_CHUNKS if pixels.is_cuda else 1
        count = max(1, min(by_pixels, _LOGITS_PER_CHUNK // self.sizes[-1][0]))
        chunks = (chunk.double() if self.is_float64 else chunk for chunk in pixels.split(count))
        results = [self.radii(*self._run_at_any_scale(chunk, watch)) for chunk in chunks]
        labels, radii = zip(*results, strict=True)
        return torch.cat(labels), torch.cat(radii)

    def run(
        self, pixels: Tensor, wide: bool = False, watch: Callable[[], None] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the logits, and each image's norm on entering each layer that rounds, and the head.

        Only `wide` norms, which are summed in float64, are right outside 1e-15 to 1e18.
        """
        x, norm, columns = pixels, None, []
        is_own, may_overwrite = False, not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        for index, layer in enumerate(self.layers):
            if self.measured[index]:
                norm = _norms(x, wide) if norm is None else norm
                columns.append(norm)
            if type(layer) is nn.Identity:
                continue
            try:
                x = layer.overwrite(x) if is_own and isinstance(layer, Overwriting) else layer.forward(x)
            except RuntimeError as error:
                if not self.is_float64 or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise CertificationError(
                    f"Cannot certify '{self.proof.bounds[index].name}': it fails in float64 ({error}). "
                    "Make it follow the type of its input, or pass exact=False"
                ) from error
            # These give a tensor that nobody else holds.
            norm, is_own = None, may_overwrite and type(layer) in _FRESH
            if x.shape != (pixels.shape[0], *self.sizes[index]) or x.dtype != pixels.dtype:
                raise CertificationError(
                    f"Cannot certify '{self.proof.bounds[index].name}': its proof is for an output_size of "
                    f"{self.sizes[index]} in {pixels.dtype}, but a batch of {len(pixels)} left it as "
                    f"{tuple(x.shape)} in {x.dtype}"
                )
            if watch and self.measured[index]:
                watch()
                require_no_global_hooks()
        return x.cpu(), torch.stack(columns, 1).cpu().double()

    def radii(self, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Give labels and radii from what `run` gave."""
        label, rounding = logits.argmax(1), self.head_rounding
        errors = norms @ self.error_slopes + self.error_floors
        # The radius ends where a perturbed copy could leave the range of its numbers, in any layer.
        room = ((self.ceilings - (norms + 2 * errors).clamp_min(1)) / self.reaches).nan_to_num(0).amin(1)

        head_rates = self.proof.margins.rows(label)
        head = head_rates + 4 * rounding.slope
        margin_error = head * errors[:, -1:] + 2 * (rounding.slope * norms[:, -1:] + rounding.floor)
        rates = self.proof.through_trunk(head_rates) + head * self.growth + 2 * rounding.slope * self.reach
        # Twice the error: once for the image, once for its perturbed copy.
        return label, certified_radius(logits, label, rates, 2 * margin_error).minimum(room.clamp_min(0))

    def _run_at_any_scale(self, pixels: Tensor, watch: Callable[[], None] | None) -> tuple[Tensor, Tensor]:
        logits, norms = self.run(pixels, False, watch)
        if self.is_float64 or ((norms > 1e-15) & (norms < 1e18)).all():
            return logits, norms
        return self.run(pixels, True, watch)  # float32 squares may have vanished or overflowed


def _worst_case(bound: LayerBound, exact: Exact) -> WorstCase:
    """A user's layer may give only its float32 rounding. Where that is allowed for, it covers float64's."""
    if exact and bound.worst_case is None and (bound.rounding.slope or bound.rounding.floor):
        raise CertificationError(
            f"Cannot certify '{bound.name}' on the exact path: it rounds, and its bound gives no `worst_case`"
        )
    return bound.worst_case or WorstCase()


def _norms(x: Tensor, wide: bool) -> Tensor:
    if wide:
        return torch.linalg.vector_norm(x.flatten(1).cpu().double(), dim=1)
    if x.ndim == 4 and x.stride(0) == 1:  # a narrow layer's, with the batch last
        return x.permute(1, 2, 3, 0).flatten(0, 2).square().sum(0).sqrt()
    return torch.linalg.vector_norm(x, dim=(1, 2, 3)[: x.ndim - 1])
