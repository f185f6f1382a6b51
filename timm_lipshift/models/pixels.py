"""Check that what is to be certified is really pixels."""

import math

import torch
from torch import Tensor

from ..errors import CertificationError
from ..proof.limits import require_affordable_size

# Resizing overshoots by some ulps. The proof holds for any real input; the range only guards the units.
_TOLERANCE = 1e-4


def as_pixels(x: object, channels: int, like: Tensor) -> Tensor:
    """Give NCHW pixels in [0, 1], with the type and device of `like`."""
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
    if x.dtype == torch.uint8:
        return converted(x, like) / 255
    if not x.is_floating_point() or x.itemsize < 2:
        raise CertificationError(f"certify takes uint8 pixels, or floats in [0, 1]; got {x.dtype}")
    if len(x):
        _check_range(x)
    return converted(x, like)


def converted(x: Tensor, like: Tensor) -> Tensor:
    """MPS has no float64, and one step for device and type can leave zeros. So cast where float64 exists."""
    return x.to(like.dtype).to(like.device) if x.dtype == torch.float64 else x.to(like.device).to(like.dtype)


def _check_range(x: Tensor) -> None:
    low, high = float(x.amin()), float(x.amax())
    if not math.isfinite(low + high):  # such images get radius 0; the rest are still checked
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
