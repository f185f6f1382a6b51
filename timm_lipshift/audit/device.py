"""Where attacks run. Proofs and certificate files stay on the CPU, in float64."""

import os

import torch


def best_device() -> torch.device:
    """Give CUDA, else Apple's MPS, else the CPU. `ACCELERATE_USE_CPU=1` chooses the CPU, as for training."""
    if asks_for_cpu():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def asks_for_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
