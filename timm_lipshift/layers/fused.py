"""Hand-written backward passes that cross memory fewer times than autograd's.

They serve eager training only. Certificates, attacks, tracing and compilation see the plain operations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

_across_processes = False


def applies(x: Tensor) -> bool:
    """Say whether a layer in training mode may take its fused path."""
    if torch.jit.is_scripting():
        return False
    else:  # TorchScript skips only an explicit branch
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return not traced and type(x) is Tensor and not torch._C._are_functorch_transforms_active()


@torch.jit.unused
def shift(x: Tensor, group: int, circular: bool) -> Tensor:
    return _Shift.apply(x, group, circular, False)


@contextmanager
def batch_across_processes(enabled: bool = True) -> Iterator[None]:
    """Let batch centring take the mean of all processes. Each must run the same passes on as many images."""
    global _across_processes
    before, _across_processes = _across_processes, enabled
    try:
        yield
    finally:
        _across_processes = before


@torch.jit.unused
def whole_batch_mean(mean: Tensor) -> Tensor:
    return _MeanOfProcesses.apply(mean) if _across_processes else mean


@torch.jit.unused
def center_batch(x: Tensor, mean: Tensor, bias: Tensor) -> Tensor:
    return _CenterBatch.apply(x, mean, bias)


@torch.jit.unused
def sort_pairs(x: Tensor) -> Tensor:
    return _SortPairs.apply(x)


class _Shift(Function):
    """A shift's transpose is the shift the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: int, circular: bool, reverse: bool) -> Tensor:
        ctx.transposed = (group, circular, not reverse)
        out = torch.empty_like(x)
        out[:, 4 * group :] = x[:, 4 * group :]
        for index in range(4):
            source, target = (tensor.narrow(1, index * group, group) for tensor in (x, out))
            dim, ahead = 3 - index // 2, (index + reverse) % 2
            last = x.shape[dim] - 1
            target.narrow(dim, ahead, last).copy_(source.narrow(dim, 1 - ahead, last))
            edge = target.narrow(dim, (1 - ahead) * last, 1)
            edge[...] = source.narrow(dim, ahead * last, 1) if circular else 0
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Shift.apply(grad, *ctx.transposed), None, None, None


class _CenterBatch(Function):
    """Subtract each channel's batch mean, which the caller has computed, and add a bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, bias: Tensor) -> Tensor:
        ctx.across_processes = _across_processes
        return x + (bias - mean).to(x.dtype)[:, None, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        total = grad.sum((0, 2, 3))
        shared = _mean_of_processes(total) if ctx.across_processes else total
        return grad - (shared * (len(total) / grad.numel()))[:, None, None], None, total


class _MeanOfProcesses(Function):
    """Averaging is its own transpose. Compiled training needs this too: it is no fused path."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _mean_of_processes(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _mean_of_processes(grad)


def _mean_of_processes(values: Tensor) -> Tensor:
    total = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
    dist.all_reduce(total)
    return (total / dist.get_world_size()).to(values.dtype)


class _SortPairs(Function):
    """MaxMin. The gradient is swapped wherever the pair was."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        (first, second), out = x.chunk(2, 1), torch.empty_like(x)
        high, low = out.chunk(2, 1)
        torch.maximum(first, second, out=high)
        torch.minimum(first, second, out=low)
        ctx.save_for_backward((high - first).sign_())
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (swapped,), (high, low), out = ctx.saved_tensors, grad.chunk(2, 1), torch.empty_like(grad)
        first, second = out.chunk(2, 1)
        torch.lerp(high, low, swapped, out=first)
        torch.lerp(low, high, swapped, out=second)
        return out
