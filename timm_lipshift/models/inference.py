"""Run a model as its proof describes it, whatever mode and precision the caller left it in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..errors import CertificationError

# Modes and precision flags are shared, so one call must not restore them under another.
_LOCK = threading.RLock()


@contextmanager
def strict_inference(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Switch off dropout, batch statistics, autocast, TF32 and Winograd kernels, and restore them after."""
    with _LOCK, ExitStack() as stack:

        def override(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in model.modules():
            if module.training:
                override(module, "training", False)
        backends = torch.backends
        for operation in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):  # type: ignore[attr-defined]
            if operation.fp32_precision not in ("ieee", "none"):
                stack.callback(_restore_precision, operation, operation.fp32_precision)
                operation.fp32_precision = "ieee"
        if device.type == "cuda":
            override(backends.cudnn, "enabled", False)
        stack.enter_context(backends.nnpack.flags(enabled=False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.no_grad())
        _require_true_float32(device)
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """A value that was inherited from the global flag must go on following it."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def _require_true_float32(device: torch.device) -> None:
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
