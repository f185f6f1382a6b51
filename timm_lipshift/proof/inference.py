"""Compute in true float32, whatever mode and precision the caller left behind.

Modes and flags are shared between threads. So a setting is overridden from when its first user enters until
its last one leaves, and nobody waits for anybody's computation.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import CertificationError

Setting = tuple[Any, str, tuple[object, ...]]
"""An owner, an attribute, and the values that will do. The first replaces any other."""


class _Nnpack:
    """Its Winograd kernels have a switch, but not as an attribute."""

    @property
    def enabled(self) -> bool:
        return torch._C._get_nnpack_enabled()

    @enabled.setter
    def enabled(self, value: bool) -> None:
        torch.backends.nnpack.set_flags(value)


_backends: Any = torch.backends
_FLAGS: list[Setting] = [
    *(
        (operation, "fp32_precision", ("ieee", "none"))
        for operation in (_backends.cuda.matmul, _backends.mkldnn.matmul, _backends.mkldnn.conv)
    ),
    (_Nnpack(), "enabled", (False,)),
]
_NO_CUDNN: Setting = (_backends.cudnn, "enabled", (False,))
_CUDA_FLAGS: list[Setting] = [*_FLAGS, _NO_CUDNN]


@dataclass
class _Override:
    setting: Setting
    threads: list[int] = field(default_factory=list)
    original: object = None
    impositions: int = 0

    def impose(self) -> None:
        owner, name, allowed = self.setting
        if (value := getattr(owner, name)) not in allowed:
            self.original = value
            self.impositions += 1  # first, so that nobody sees the new value with the old count
            setattr(owner, name, allowed[0])

    def has_held(self, impositions: int) -> bool:
        owner, name, allowed = self.setting
        return getattr(owner, name) in allowed and self.impositions == impositions

    def restore(self) -> None:
        owner, name, allowed = self.setting
        if self.original is None or getattr(owner, name) != allowed[0]:  # a later choice stands
            return
        if (
            name == "fp32_precision"
        ):  # a value that was inherited from the global flag must go on following it
            owner.fp32_precision = "none"
        if getattr(owner, name) != self.original:
            setattr(owner, name, self.original)


_OVERRIDES: dict[tuple[int, str], _Override] = {}
_BOOKS = threading.RLock()  # held for the bookkeeping alone


def _release_unused() -> None:
    for key in [key for key, override in _OVERRIDES.items() if not override.threads]:
        _OVERRIDES.pop(key).restore()


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked it."""
    global _BOOKS
    _BOOKS = threading.RLock()
    for override in _OVERRIDES.values():
        override.threads = [thread for thread in override.threads if thread == threading.get_ident()]
    _release_unused()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@contextmanager
def _overridden(settings: Sequence[Setting]) -> Iterator[Callable[[], bool]]:
    """Give a check that the settings hold, and that no later user had to impose them again."""
    thread, held = threading.get_ident(), []
    try:
        with _BOOKS:
            for setting in settings:
                override = _OVERRIDES.setdefault((id(setting[0]), setting[1]), _Override(setting))
                override.threads.append(thread)
                held.append(override)
                override.impose()
            counts = [override.impositions for override in held]
        yield lambda: all(map(_Override.has_held, held, counts))
    finally:
        with _BOOKS:
            for override in held:
                override.threads.remove(thread)
            _release_unused()


def without_cudnn(x: Tensor) -> AbstractContextManager[object]:
    """By default cuDNN convolves float32 in TF32, or by Winograd's method, and no allowance covers those."""
    is_float32 = x.is_cuda and x.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    return _overridden([_NO_CUDNN] if is_float32 else [])


@contextmanager
def strict_arithmetic(device: torch.device) -> Iterator[Callable[[], None]]:
    """Switch off autocast, TF32, Winograd kernels and gradients. Give a check that the flags still hold."""
    flags = _CUDA_FLAGS if device.type == "cuda" else _FLAGS

    def require_unchanged() -> None:
        if not have_held():
            raise CertificationError(
                "Cannot certify: another thread lowered the precision of float32 during this call. "
                "Call again, or leave out exact=False: such flags do not touch float64"
            )

    with _overridden(flags) as have_held, torch.autocast(device.type, enabled=False), torch.no_grad():
        yield require_unchanged


@contextmanager
def strict_inference(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the caller's own model in eval mode and `strict_arithmetic`, with no gradients for its weights."""
    modes: list[Setting] = [(module, "training", (False,)) for module in model.modules()]
    # PyTorch would not let a weight that was made in inference mode ask for gradients again.
    modes += [
        (weight, "requires_grad", (False,)) for weight in model.parameters() if not weight.is_inference()
    ]
    with _overridden(modes), strict_arithmetic(device):
        require_true_float32(device)
        yield


def require_true_float32(device: torch.device) -> None:
    """Environment variables can lower the precision behind every flag, so try it."""
    value = 1 + 2.0**-20
    x = torch.full((2, 32, 4, 4), value, dtype=torch.float32, device=device)
    identity = torch.eye(32, dtype=torch.float32, device=device)
    product = x.view(32, 32) @ identity
    convolved = F.conv2d(x, F.pad(identity[:, :, None, None], (1, 1, 1, 1)), padding=1)
    if not ((product == value).all() and (convolved == value).all()):
        raise CertificationError(
            "Cannot certify: this process computes float32 products in a lower precision. "
            "Unset overrides such as ONEDNN_DEFAULT_FPMATH_MODE or TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
        )
