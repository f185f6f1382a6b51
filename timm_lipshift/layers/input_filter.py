"""A fixed filter that damps a photo's loudest low frequencies.

A network that preserves norm cannot amplify. Without this, those few frequencies fill it, and it learns each
training image by its coarse colours.
"""

import math

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, product_up, round_up
from ..errors import InputError
from ..proof import LayerBound, Size, provable
from .base import INACTIVE, LipschitzLayer, weights

FREQUENCIES = 16
"""How many of the lowest can be damped, along each side."""
_MOST_FITTED_IMAGES, _NUMBERS_AT_A_TIME = 10_000, 2**22


def cosines(length: int, count: int, like: Tensor) -> Tensor:
    """Give the first rows of the orthonormal DCT, in the type and on the device of `like`.

    They are rounded to multiples of 2^-22, so that float32 and float64 hold the same numbers.
    """
    device = torch.device("cpu") if like.device.type == "mps" else like.device  # it has no float64
    steps = torch.arange(length, dtype=torch.float64, device=device)
    rows = torch.cos(steps[:count, None] * (steps + 0.5) * (math.pi / length))
    rows = rows * (2.0**22 / rows.square().sum(1, keepdim=True).sqrt())
    return (rows.round() * 2.0**-22).to(like.dtype).to(like.device)


def _coefficients(x: Tensor, channels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply one matrix along each dimension of NCHW but the first. The result's sides are swapped."""
    planes = (x @ columns.T).transpose(2, 3) @ rows.T
    return (channels @ planes.flatten(2)).reshape(planes.shape)


def filtered(x: Tensor, damping: Tensor, channels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    damped = _coefficients(x, channels, rows, columns) * damping.transpose(1, 2)
    planes = (channels.T @ damped.flatten(2)).reshape(damped.shape)
    return x - (planes @ rows).transpose(2, 3) @ columns


@provable
@register_notrace_module
class InputFilter(LipschitzLayer):
    """Take away the share `damping` of each low frequency, in a cosine transform over channels and sides.

    `damping` is [channels, rows, columns], by cycles an image, so it serves any input size. It starts at
    zero, where the layer is the identity, and only `fit` changes it.
    """

    damping: Tensor

    def __init__(
        self, channels: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        shape = (channels, FREQUENCIES, FREQUENCIES)
        self.register_buffer("damping", torch.zeros(shape, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        damping, channels, rows, columns = self.factors(x.shape[2], x.shape[3], x)
        return filtered(x, damping, channels, rows, columns)

    def factors(self, height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Give the damping at this size, and the cosines over channels, rows and columns."""
        damping = self.damping[:, :height, :width]
        channels, rows, columns = damping.shape
        return (
            damping.to(like.dtype),
            cosines(channels, channels, like),
            cosines(height, rows, like),
            cosines(width, columns, like),
        )

    @torch.no_grad()
    @torch.jit.unused
    def fit(self, images: Tensor, limit: float | None = None) -> None:
        """Damp each frequency until its standard deviation over these training images is at most `limit`.

        `images` is NCHW: uint8, or floats in [0, 1]. The default limit is `default_limit` of their size.
        """
        if images.ndim != 4 or not images.numel() or images.shape[1] != len(self.damping):
            raise InputError(
                f"The filter is fitted on a batch of images with {len(self.damping)} channel(s), channels "
                f"first; got the shape {tuple(images.shape)}"
            )
        limit = default_limit(*images.shape[2:]) if limit is None else limit
        if not 0 < limit < math.inf:
            raise InputError(f"The filter's limit must be a positive number; got {limit!r}")
        sample = images[:: math.ceil(len(images) / _MOST_FITTED_IMAGES)]
        _, *bases = self.factors(images.shape[2], images.shape[3], torch.empty(0, dtype=torch.float64))
        parts = sample.split(max(1, _NUMBERS_AT_A_TIME // images[0].numel()))
        found = torch.cat([_coefficients(part.cpu().double(), *bases) for part in parts]).transpose(2, 3)
        spread = found.std(0, correction=0) / (255 if images.dtype == torch.uint8 else 1)
        if not spread.isfinite().all():
            raise InputError("The filter cannot be fitted on images that hold NaN or infinite values")
        self.damping.zero_()[:, : spread.shape[1], : spread.shape[2]] = (1 - limit / spread).clamp_min(0)

    def prove(self, size: Size) -> LayerBound:
        """The layer is `I - B^T D B` for a diagonal D. That is symmetric, so its eigenvalues give its norm.

        They lie between `1 - max(D) * |B|^2` and `1 + max(-D) * |B|^2`, whether or not B is orthogonal.
        """
        stored = weights(self.damping, size[0], FREQUENCIES, FREQUENCIES).value
        if not stored.any():
            return LayerBound(1.0, INACTIVE, size)
        _, *bases = self.factors(size[1], size[2], stored)
        norms = [matrix_norm(Enclosure.exact(basis)) for basis in bases]
        most, least = (
            product_up([max(float(end), 0), *norms, *norms]) for end in (stored.max(), -stored.min())
        )
        norm = round_up(max(1 + least, most - 1))

        entries, largest = math.prod(size), float(stored.abs().max())
        forth = [(basis, None, entries // basis.shape[1]) for basis in reversed(bases)]
        back = [(basis.T, None, entries // basis.shape[1]) for basis in bases]
        rounding, worst_case = Rounding(), WorstCase()
        for product in (*forth, None, *back):
            rounding = rounding.then(
                Rounding.of_linear(*product) if product else Rounding.of(entries, largest)
            )
            worst_case = worst_case.then(WorstCase.of_linear(*product) if product else WorstCase(1, largest))
        return LayerBound(
            norm, "eigenvalues", size, rounding.plus_input(), worst_case=worst_case.plus_input()
        )

    def extra_repr(self) -> str:
        return str(len(self.damping))


def default_limit(height: int, width: int) -> float:
    """1 up to 32 pixels a side, and a half more for each doubling."""
    return 1 + max(math.log2(math.sqrt(height * width) / 32), 0) / 2


def damping_for(damping: Tensor, channels: int) -> Tensor:
    """Carry a filter to another number of channels. The first frequency over channels is the grey image."""
    return F.pad(damping, (0, 0, 0, 0, 0, channels - len(damping)))
