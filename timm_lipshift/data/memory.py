"""How much memory a set of images may take, and the way onto a device."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..errors import InputError

_VARIABLE = "LIPSHIFT_MEMORY_MB"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE = 0.25


def host_budget() -> float:
    """Bytes for one process. Follows total memory and not free memory, so that runs behave alike."""
    if text := os.environ.get(_VARIABLE):
        with suppress(ValueError):
            if 0 <= float(text) <= math.inf:
                return float(text) * 1e6
        raise InputError(f"{_VARIABLE} must be a number of megabytes, 0 or more, not {text!r}.")
    return _SHARE * host_memory()


def host_memory() -> float:
    """Bytes of this machine or container, shared out among a launcher's processes."""
    total = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Absent, or "max".
            total = min(total, int(Path(path).read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    # Only a copy from pinned memory leaves the host free.
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fits_on(device: torch.device, size: int) -> bool:
    if size > host_budget():
        return False
    return device.type != "cuda" or size <= _SHARE * torch.cuda.mem_get_info(device)[0]
