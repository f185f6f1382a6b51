"""Choose the device that training, attacks and sampling run on."""

import os

import torch


def best_device() -> torch.device:
    """Give CUDA, else Apple's MPS, else the CPU. `ACCELERATE_USE_CPU=1` chooses the CPU."""
    if asks_for_cpu():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # MPS has no backend for several processes
    return torch.device("mps" if is_alone and torch.backends.mps.is_available() else "cpu")


def asks_for_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
