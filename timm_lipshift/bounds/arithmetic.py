"""Float64 arithmetic whose results err upwards."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

UNIT_ROUNDOFF = 2.0**-53
_SUBNORMAL = torch.ones(1, dtype=torch.int32, device="cpu").view(torch.float32)

_ENTRIES_PER_THREAD = 32768  # the least that PyTorch hands to one


def flushes_subnormals() -> bool:
    """After `torch.set_flush_denormal(True)`, the smallest numbers read as zero."""
    return float(_SUBNORMAL) == 0


def any_thread_flushes_subnormals() -> bool:
    """A worker keeps the mode that it was started in, whatever its caller sets later."""
    shared_out = _SUBNORMAL.expand(_ENTRIES_PER_THREAD * torch.get_num_threads())
    return flushes_subnormals() or not shared_out.ne(0).all()


def gamma(roundings: int) -> float:
    """Bound the relative error of so many roundings.

    Twice Higham's k*u, which covers his 1 / (1 - k*u) and the rounding of the error terms themselves.
    """
    return 2 * roundings * UNIT_ROUNDOFF


def round_up(value: float) -> float:
    """Bound a non-negative quantity that was computed with up to eight roundings and no cancellation."""
    return math.nextafter(value * (1 + gamma(8)), math.inf)


def product_up(factors: Iterable[float]) -> float:
    """Bound a product of positive factors. It may overflow to infinity, and never underflows to zero."""
    product = 1.0
    for factor in factors:
        product = math.nextafter(product * factor, math.inf)
    return product


def rescaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Split off a power of two, exactly, so that the largest entry is in [1/2, 1) and squares are safe."""
    scale = math.ldexp(1.0, math.frexp(float(tensor.abs().max()))[1])
    return tensor / scale, scale


def frobenius_up(tensor: Tensor) -> float:
    """Bound the Frobenius norm."""
    unit, scale = rescaled(tensor)
    return round_up(math.sqrt(float(unit.square().sum())) * (1 + gamma(unit.numel() + 1))) * scale


def eigenvalue_bound(shift: float, order: int) -> float:
    """Bound the largest eigenvalue of G, given that float64 Cholesky of `shift * I - G` succeeded.

    The factor is exact for a matrix within gamma(n + 1) * trace of the one factored (Rump 2006), and the
    trace is at most n * shift, since G has no negative diagonal entry. The spare roundings cover forming
    the diagonal, reciprocals in place of divisions, and underflow, given that shift >= 1/8.
    """
    return round_up(shift * (1 + gamma(order + 8) * order))
