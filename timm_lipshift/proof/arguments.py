"""Check what a caller passes: that images really are pixels, and that sizes, classes and eps make sense."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from ..errors import CertificationError
from .devices import converted
from .limits import require_affordable_size

DEFAULT_EPS = 36 / 255

Size = tuple[int, ...]
"""One sample's shape: (channels, height, width), or (features,) after pooling."""

# Resizing overshoots by some ulps. The proof holds for any real input; the range only guards the units.
_TOLERANCE = 1e-4


def as_images(x: object, channels: int) -> Tensor:
    """Give NCHW images, which are uint8 or floats in [0, 1]."""
    if not isinstance(x, Tensor):
        raise CertificationError(f"certify takes a torch.Tensor, not a {type(x).__name__}")
    if x.layout != torch.strided or x.is_meta:
        raise CertificationError("certify takes a dense tensor that holds values")
    if x.ndim not in (3, 4) or 0 in x.shape[-2:]:
        raise CertificationError(f"certify takes images as NCHW or CHW; got shape {tuple(x.shape)}")
    if x.shape[-3] != channels:
        hint = "; it looks channels-last, so use x.movedim(-1, -3)" if x.shape[-1] == channels else ""
        raise CertificationError(
            f"The model takes {channels} channel(s), and got shape {tuple(x.shape)}{hint}"
        )
    require_affordable_size(tuple(x.shape[-3:]), "An input")
    # A subclass could change what the layers compute.
    x = x.detach().as_subclass(Tensor).reshape(-1, *x.shape[-3:])
    if x.dtype != torch.uint8:
        if not x.is_floating_point() or x.itemsize < 2:
            raise CertificationError(f"certify takes uint8 pixels, or floats in [0, 1]; got {x.dtype}")
        if len(x):
            _check_range(x)
    return x


def as_pixels(images: Tensor, like: Tensor) -> Tensor:
    """Give checked images as pixels in [0, 1], with the type and device of `like`."""
    return converted(images, like) / 255 if images.dtype == torch.uint8 else converted(images, like)


def _check_range(x: Tensor) -> None:
    low, high = float(x.amin()), float(x.amax())
    if not math.isfinite(low + high):  # such images get radius 0; the others are still checked
        finite = x.nan_to_num(0, 0, 0)
        low, high = float(finite.amin()), float(finite.amax())
    span = f"Pixels must lie in [0, 1], and these span [{low:.4g}, {high:.4g}]"
    if low < -_TOLERANCE:
        raise CertificationError(
            f"{span}: they look already normalised. The model normalises inside, so pass plain pixels"
        )
    if high > 1 + _TOLERANCE:
        raise CertificationError(
            f"{span}: divide floats in 0 to 255 by 255, or pass uint8, and do not normalise them"
        )


def as_size(size: Sequence[int]) -> Size:
    if not (
        isinstance(size, Sequence)
        and len(size) in (1, 3)
        and all(isinstance(side, Integral) and side > 0 for side in size)
    ):
        raise CertificationError(f"input_size must be (channels, height, width), all positive; got {size!r}")
    return tuple(map(int, size))


def as_classes(classes: Tensor | Sequence[int], count: int) -> Tensor:
    """Give a list of class numbers as int64, on the CPU."""
    complaint = CertificationError(f"classes must be a list of whole numbers from 0 to {count - 1}")
    try:
        rows = torch.as_tensor(classes, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise complaint from None
    whole = not (rows.is_floating_point() or rows.dtype == torch.bool) or not rows.numel()
    if not (rows.ndim == 1 and whole and ((rows.long() >= 0) & (rows.long() < count)).all()):
        raise complaint
    return rows.long()


def as_eps(eps: object) -> float:
    if isinstance(eps, Tensor) and eps.numel() == 1:
        eps = eps.item()
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise CertificationError(f"eps must be a finite number, zero or more, such as 36 / 255; got {eps!r}")
    return float(eps)


def eps_for_each(eps: float | Tensor, images: int) -> Tensor:
    """Take one eps for all images, or a tensor with one for each. Give float64 [N], on the CPU."""
    if not isinstance(eps, Tensor) or eps.numel() == 1:
        return torch.full((images,), as_eps(eps), dtype=torch.float64, device="cpu")
    each = eps.detach().cpu().double()
    if each.shape != (images,) or not ((each >= 0) & (each < math.inf)).all():
        raise CertificationError(
            f"eps must be a finite number, zero or more, or a tensor of one for each of {images} images"
        )
    return each
