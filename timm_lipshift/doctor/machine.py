"""Check the installed versions, and the device."""

import os
import platform
import subprocess

import torch
from packaging.version import Version

from .. import __version__
from ..errors import CheckFailedError
from ..utils.device import asks_for_cpu
from ..utils.requirements import installed_version, requirements

_SHOWN_PACKAGES = ("torch", "timm", "accelerate", "huggingface-hub")


def check_versions() -> str:
    too_old, missing = [], []
    for wanted in requirements():
        if not (version := installed_version(wanted.name)):
            missing.append(wanted.name)
        elif Version(version).base_version not in wanted.specifier:  # vendors' builds look like pre-releases
            too_old.append(f"{wanted.name} is {version}, and must be {wanted.specifier}")
    if too_old:
        raise CheckFailedError("; ".join(too_old))
    versions = [f"timm-lipshift {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {installed_version(name)}" for name in _SHOWN_PACKAGES]
    # Whatever this command needs has been imported by now, or fails a later check.
    return ", ".join(versions) + (f". Not installed: {', '.join(missing)}" if missing else "")


def check_device(device: torch.device) -> str:
    is_deliberate = asks_for_cpu() or "CUDA_VISIBLE_DEVICES" in os.environ
    if device.type == "cpu" and not is_deliberate and (gpu := _gpu_of_the_driver()):
        cause = f"update the driver for CUDA {torch.version.cuda}" if torch.version.cuda else "it has no CUDA"
        raise CheckFailedError(
            f"nvidia-smi lists {gpu}, which torch {torch.__version__} cannot use: {cause}. "
            "pytorch.org names the command that installs another build"
        )
    if (total := float(torch.ones(8, 8, device=device).matmul(torch.ones(8, device=device)).sum())) != 64:
        raise CheckFailedError(f"{device} adds 64 ones to {total}")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"cuda: {card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{device}: {platform.machine()}, {platform.system()}, {torch.get_num_threads()} thread(s)"


def _gpu_of_the_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    return listed.strip().partition("\n")[0]
