"""Fuse weights into one operator, and keep count of the rounding on the way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import CertificationError
from .arithmetic import any_thread_flushes_subnormals, frobenius_up, gamma, round_up

# Float32's range. Products of a few such numbers neither underflow nor overflow in float64.
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 2.0**-149, 2.0**128


@dataclass(frozen=True)
class Enclosure:
    """A float64 tensor within `gamma(roundings) * magnitude`, entry by entry, of the exact one.

    `magnitude` is the expression that gave `value`, evaluated on absolute values.
    """

    value: Tensor
    magnitude: Tensor
    roundings: int = 0

    @classmethod
    def exact(cls, tensor: Tensor) -> "Enclosure":
        """Take stored weights as they are."""
        if not tensor.is_floating_point():
            raise CertificationError(f"its weights are {tensor.dtype}, not floating point")
        if any_thread_flushes_subnormals():
            raise CertificationError(
                "the proof needs subnormal numbers, and a thread flushes them. "
                "Restart without torch.set_flush_denormal(True)"
            )
        value = tensor.detach().cpu().double()
        magnitude = value.abs()
        largest = float(magnitude.max())
        if not largest < float("inf"):
            raise CertificationError("its weights hold NaN or infinite values")
        if tensor.dtype == torch.float64 and (
            largest > _LARGEST_WEIGHT or ((magnitude < _SMALLEST_WEIGHT) & (magnitude > 0)).any()
        ):
            raise CertificationError("its weights lie outside the range of float32; call model.float()")
        return cls(value, magnitude)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        roundings = max(self.roundings, other.roundings) + 1
        return Enclosure(self.value + other.value, self.magnitude + other.magnitude, roundings)

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        roundings = self.roundings + other.roundings + 1
        return Enclosure(self.value * other.value, self.magnitude * other.magnitude, roundings)

    def __getitem__(self, index: object) -> "Enclosure":
        return Enclosure(self.value[index], self.magnitude[index], self.roundings)  # type: ignore[index]

    def reshape(self, *shape: int) -> "Enclosure":
        return Enclosure(self.value.reshape(shape), self.magnitude.reshape(shape), self.roundings)

    def centred(self, dim: int) -> "Enclosure":
        """Apply CenterNorm's symmetric matrix, D / (D - 1) * (I - 1/D), along one dimension."""
        size = self.value.shape[dim]
        factor = size / (size - 1)
        return Enclosure(
            (self.value - self.value.mean(dim, keepdim=True)).mul_(factor),
            (self.magnitude + self.magnitude.mean(dim, keepdim=True)).mul_(factor),
            self.roundings + size + 4,
        )

    def unit_rows(self) -> "Enclosure":
        """Scale each row of exact weights to length one. A zero row stays zero."""
        assert self.roundings == 0, "the error of a quotient is only tracked from exact weights"
        length = self.value.square().sum(1, keepdim=True).sqrt()
        value = self.value / length.masked_fill(length == 0, 1)
        return Enclosure(value, value.abs(), self.value.shape[1] + 4)

    def error_norm(self) -> float:
        """Bound the Frobenius distance from `value` to the exact tensor."""
        if self.roundings == 0:
            return 0.0
        return round_up(gamma(self.roundings) * frobenius_up(self.magnitude))
