"""Look for inputs on which a module breaks the bound that is stated for it.

Gradients only guide the search, since a module's backward pass may be anything. The verdict rests on two
inputs and their outputs in float64, with the stated rounding taken off. So a true bound never fails.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import CertificationError
from ..layers import LayerBound
from .calls import ModuleCall, Size, in_float64

_SCALES = (1e-3, 0.1, 1.0, 3.0, 10.0, 1e3)
_MOST_DENSE, _HALVINGS = 512, 22


def steepest_slope(
    call: ModuleCall, weights: Sequence[Tensor], size: Size, bound: LayerBound, thorough: bool, seed: int = 0
) -> float:
    """Give the largest slope that is found, or raise `CertificationError` with what is wrong."""
    wide, stream = [in_float64(item) for item in weights], torch.Generator().manual_seed(seed)
    scales = torch.tensor(_SCALES * (4 if thorough else 1), dtype=torch.float64).view(-1, *[1] * len(size))
    x, change = (
        scales * torch.randn(len(scales), *size, generator=stream, dtype=torch.float64) for _ in "xd"
    )
    x[len(_SCALES) : 2 * len(_SCALES)].abs_()

    def run(x: Tensor) -> Tensor:
        try:
            y = call(x.clone(), wide)
        except RuntimeError as error:
            raise CertificationError(
                f"it fails in float64 ({error}). Make it follow its input's type"
            ) from error
        if y.dtype != torch.float64 or not y.isfinite().all():
            raise CertificationError("on some float64 inputs its output is not finite, or not float64")
        return y

    search = _Search(run, bound)
    search.require_images_apart(x)
    _require_stated_rounding(call, weights, x, bound)
    search.halve(x, x + change)
    if thorough and math.prod(size) <= _MOST_DENSE:
        search.along_singular_vectors(x, 1e-4 * scales)
    for length in (1e-3, 1.0) if thorough else (0.03,):
        search.halve(*search.climb(x, change * length, 60 if thorough else 12))
    if search.steepest > bound.lipschitz:
        raise CertificationError(
            f"its bound is stated as {bound.lipschitz:.6g}, but between two inputs its slope is "
            f"{search.steepest:.6g}"
        )
    return search.steepest


class _Search:
    def __init__(self, run: Callable[[Tensor], Tensor], bound: LayerBound) -> None:
        self.run, self.rounding, self.steepest = run, bound.worst_case or bound.rounding, 0.0

    def error(self, x: Tensor) -> Tensor:
        return self.rounding.slope * _norms(x) + self.rounding.floor

    def slopes(self, x: Tensor, other: Tensor, y: Tensor, other_y: Tensor) -> Tensor:
        """Give each pair's slope, and note the largest that rounding cannot explain."""
        rise, distance = _norms(other_y - y), _norms(other - x).clamp_min(1e-300)
        sure = (rise * (1 - 2.0**-30) - self.error(x) - self.error(other)) / distance
        self.steepest = max(self.steepest, float(sure.detach().max()))
        return rise / distance

    def require_images_apart(self, x: Tensor) -> None:
        alone = torch.cat([self.run(one) for one in x.split(1)])
        if (_norms(self.run(x) - alone) > 2 * self.error(x) + 2.0**-40 * _norms(alone)).any():
            raise CertificationError(
                "its output for one image is random, or depends on the rest of the batch"
            )

    def halve(self, x: Tensor, other: Tensor) -> None:
        """The steeper half of a segment is at least as steep as the whole. This also closes in on a jump."""
        ends = [x, other, self.run(x), self.run(other)]
        for _ in range(_HALVINGS):
            y = self.run(middle := (ends[0] + ends[1]) / 2)
            first, second = [ends[0], middle, ends[2], y], [middle, ends[1], y, ends[3]]
            keep = self.slopes(*first) >= self.slopes(*second)
            ends = [_where(keep, *pair) for pair in zip(first, second, strict=True)]

    def along_singular_vectors(self, x: Tensor, lengths: Tensor) -> None:
        """Step along the direction that each dense Jacobian stretches most."""
        changes = []
        for point, length in zip(x.split(1), lengths, strict=True):
            steps = torch.eye(point.numel(), dtype=torch.float64).view(-1, *point.shape[1:]) * length
            jacobian = (self.run(point + steps) - self.run(point)).flatten(1) / length.item()
            changes.append(torch.linalg.eigh(jacobian @ jacobian.T)[1][:, -1].view_as(point) * length)
        other = x + torch.cat(changes)
        self.slopes(x, other, self.run(x), self.run(other))

    def climb(self, x: Tensor, change: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Turn each pair as power iteration would, and move it to where it is steeper."""
        length, stride = (_norms(part).view(-1, *[1] * (x.ndim - 1)) for part in (change, x))
        for step in range(steps):
            with torch.enable_grad():
                pair = [x.detach().requires_grad_(), (x + change).detach().requires_grad_()]
                slopes = self.slopes(*(end.detach() for end in pair), *map(self.run, pair))
                try:
                    here, there = torch.autograd.grad(slopes.sum(), pair, materialize_grads=True)
                except RuntimeError:  # it has no gradient
                    break
            change = length * _unit(_unit(there - here) + 1e-3 * _unit(change))
            x = x + stride * _unit(here + there) * (0.1 * (1 - step / steps) ** 3)
        return x, x + change


def _require_stated_rounding(
    call: ModuleCall, weights: Sequence[Tensor], x: Tensor, bound: LayerBound
) -> None:
    narrow = [item.detach().cpu().float() if item.is_floating_point() else item.cpu() for item in weights]
    x = x.float()
    errors = _norms(call(x.clone(), narrow) - call(x.double(), [in_float64(item) for item in narrow]))
    allowed = bound.rounding.slope * _norms(x.double()) + bound.rounding.floor
    if not (errors <= allowed).all():
        worst = int((errors - allowed).argmax())
        raise CertificationError(
            f"in float32 it errs by {errors[worst]:.2g} where its bound allows {allowed[worst]:.2g}. "
            "Give a LayerBound with its `rounding` and `worst_case`"
        )


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1)


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x.nan_to_num(0, 0, 0).flatten(1), dim=1, eps=1e-200).view_as(x)


def _where(keep: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(keep.view(-1, *[1] * (first.ndim - 1)), first, second)
