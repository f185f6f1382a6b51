"""Where a pass runs, and how tensors get there. Each exception is for Apple's MPS, which has no float64."""

import torch
from torch import Tensor

from ..bounds.allowance import Exact

CPU = torch.device("cpu")


def device_of_pass(exact: Exact, like: Tensor) -> torch.device:
    """Say where pixels such as `like` are certified. Of all GPUs, only CUDA's are sure to have float64."""
    return like.device if exact is False or like.is_cuda else CPU


def device_of_results(x: Tensor) -> torch.device:
    return CPU if x.is_mps else x.device


def converted(x: Tensor, like: Tensor) -> Tensor:
    """One step for both device and type can leave zeros on MPS. So cast on the side that has float64."""
    return x.to(like.dtype).to(like.device) if x.dtype == torch.float64 else x.to(like.device).to(like.dtype)


def in_float64(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a weight, and widen it if it is floating point."""
    moved = tensor.to(device)
    return moved.double() if moved.is_floating_point() else moved
