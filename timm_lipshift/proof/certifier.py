"""Run a chain of frozen layers, and carry each image's rounding errors through to its outputs."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..bounds import WorstCase, product_up, round_up
from ..bounds.allowance import Allowance, Exact, allowance_for, pixel_error
from ..bounds.radius import Change
from ..errors import CertificationError
from .arguments import Size
from .chain import HeadBounds, LayerBound
from .engine import Chunk, Watch
from .integrity import require_no_global_hooks

PIXELS_PER_CHUNK = 128 * 32 * 32
"""In float32. Float64 takes a quarter, or the allocator would fetch fresh pages for every layer."""
_GPU_CHUNKS = 16  # a GPU needs filling, and has no cache to stay in
_OUTPUTS_PER_CHUNK = 2**21


class ChainBounds(NamedTuple):
    """The bounds of a chain at one input size. Its trunk is all but the head."""

    size: Size
    layers: list[LayerBound]
    """Each layer's, the head's last."""
    trunk: float
    head: HeadBounds

    def through_trunk(self, head_rates: Tensor) -> Tensor:
        """Turn bounds on what the head gives into bounds on what the model gives."""
        # ONNX has no `nextafter`. The last term covers underflow.
        return head_rates * round_up(self.trunk) + sys.float_info.min


class Certifier:
    """Runs frozen layers beside their bounds.

    Args:
        bounds: They set the input size.
        layers: What computes each layer, the head last. An `nn.Identity` is passed over.
        sizes: The size that each must give.
        exact: As for `certify`. Unless it is False, the layers are float64 ones.
    """

    def __init__(
        self, bounds: ChainBounds, layers: Sequence[nn.Module], sizes: Sequence[Size], exact: Exact
    ) -> None:
        self.bounds, self.layers, self.sizes, self.exact = bounds, list(layers), sizes, exact
        self.is_float64 = exact is not False
        tested = [*(bound.rounding for bound in bounds.layers[:-1]), bounds.head.rounding]
        roundings = [
            allowance_for(exact, rounding, _worst_case(bound, exact))
            for rounding, bound in zip(tested, bounds.layers, strict=True)
        ]
        self.head_rounding = roundings[-1]
        self.measured = [*(bool(rounding.floor or rounding.slope) for rounding in roundings[:-1]), True]
        self._tabulate_errors(roundings)

    def _tabulate_errors(self, roundings: Sequence[Allowance]) -> None:
        """An image's error on entering a layer is affine in its norms so far, so tabulate it once for all."""
        count = sum(self.measured)
        errors = torch.zeros(count + 1, count, dtype=torch.float64)  # the last row is the constant term
        error = torch.zeros_like(errors[:, 0])
        error[-1] = pixel_error(self.exact, math.prod(self.bounds.size)) if self.is_float64 else 0
        # Per unit of a perturbation, `lipschitz` is what it changes so far, and `growth` adds to the error.
        growth, lipschitz, limits = 0.0, 1.0, list[tuple[float, float]]()
        for bound, rounding, measured in zip(self.bounds.layers, roundings, self.measured, strict=True):
            # A copy's own error so far, and the image's, both add to the norm that the copy rounds at.
            gain, column = bound.lipschitz + 2 * rounding.slope, len(limits)
            errors[:, column], error = error, error * gain
            if measured:
                error[column] += rounding.slope
                error[-1] += rounding.floor
                limits.append((rounding.ceiling, lipschitz + growth))
            self.growth, self.lipschitz = growth, lipschitz  # on entering the head, in the end
            growth = growth * gain + rounding.slope * lipschitz
            lipschitz = product_up([lipschitz, bound.lipschitz])
        self.error_slopes, self.error_floors = errors[:-1].clone(), errors[-1].clone()
        self.ceilings, self.norm_rates = (errors.new_tensor(part) for part in zip(*limits, strict=True))

    def chunks(self, pixels: Tensor, watch: Watch = None) -> Iterator[Chunk]:
        by_pixels = PIXELS_PER_CHUNK // (pixels.shape[2] * pixels.shape[3] * (4 if self.is_float64 else 1))
        by_pixels *= _GPU_CHUNKS if pixels.is_cuda else 1
        for part in pixels.split(max(1, min(by_pixels, _OUTPUTS_PER_CHUNK // math.prod(self.sizes[-1])))):
            outputs, norms = self.run(part.double() if self.is_float64 else part, False, watch)
            if not (self.is_float64 or ((norms > 1e-15) & (norms < 1e18)).all()):
                outputs, norms = self.run(
                    part, True, watch
                )  # float32 squares may have vanished or overflowed
            yield self.chunk(outputs, norms)

    def run(self, pixels: Tensor, wide: bool = False, watch: Watch = None) -> tuple[Tensor, Tensor]:
        """Give the outputs, and each image's norm on entering each layer that rounds, and the head.

        Only `wide` norms, which are summed in float64, are right outside 1e-15 to 1e18.
        """
        x, norm, columns = pixels, None, []
        for index, layer in enumerate(self.layers):
            if self.measured[index]:
                norm = _norms(x, wide) if norm is None else norm
                columns.append(norm)
            if type(layer) is nn.Identity:
                continue
            try:
                x, norm = layer.forward(x), None
            except RuntimeError as error:
                if not self.is_float64 or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise CertificationError(
                    f"Cannot certify '{self.bounds.layers[index].name}': it fails in float64 ({error}). "
                    "Make it follow the type of its input, or pass exact=False"
                ) from error
            if x.shape != (pixels.shape[0], *self.sizes[index]) or x.dtype != pixels.dtype:
                raise CertificationError(
                    f"Cannot certify '{self.bounds.layers[index].name}': its proof is for an output_size of "
                    f"{self.sizes[index]} in {pixels.dtype}, but a batch of {len(pixels)} left it as "
                    f"{tuple(x.shape)} in {x.dtype}"
                )
            if watch and self.measured[index]:
                watch()
                require_no_global_hooks()
        return x.cpu(), torch.stack(columns, 1).cpu().double()

    def chunk(self, outputs: Tensor, norms: Tensor) -> Chunk:
        """Give all that follows from what `run` gave."""
        head, rounding = self.bounds.head, self.head_rounding
        errors = norms @ self.error_slopes + self.error_floors
        # The guarantees end where a perturbed copy could leave the range of its numbers, in any layer.
        room = ((self.ceilings - (norms + 2 * errors).clamp_min(1)) / self.norm_rates).nan_to_num(0).amin(1)

        def change(head_rates: Tensor) -> Change:
            """It counts the head's own error for two outputs, as a margin has."""
            gain = head_rates + 4 * rounding.slope
            error = gain * errors[:, -1:] + 2 * (rounding.slope * norms[:, -1:] + rounding.floor)
            rate = self.bounds.through_trunk(head_rates) + gain * self.growth
            # Twice the error: once for the image, once for its perturbed copy.
            return Change(rate + 2 * rounding.slope * self.lipschitz, 2 * error)

        def output_change() -> Change:
            by_channel = change(head.outputs()[None])
            return Change(*(part.view(*part.shape, *[1] * (outputs.ndim - 2)) for part in by_channel))

        return Chunk(
            outputs, outputs, room.clamp_min(0), output_change, lambda own: change(head.margins(own))
        )

    def radii(self, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
        """Give labels and radii from what `run` gave, in operations that an exporter can trace."""
        self.bounds.head.class_count()
        chunk = self.chunk(logits, norms)
        label = chunk.class_logits().argmax(1)
        return label, chunk.pair_radii(label).amin(1)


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
