"""Schedules, as functions of the share of the run that is done."""

import math

from .config import OptimizerConfig


def eps_share(progress: float, ramp: float) -> float:
    """Rise from 0 to 1 over the first `ramp` of the run. At 2/3 this is the paper's `min(3t / 2T, 1)`."""
    return min(progress / ramp, 1.0) if ramp else 1.0


def lr_share(progress: float, config: OptimizerConfig) -> float:
    """Stay at 1 for `hold`, then fall to `final_lr_share`."""
    fallen = max(progress - config.hold, 0.0) / (1 - config.hold)
    height = (1 + math.cos(math.pi * fallen)) / 2 if config.schedule == "cosine" else 1 - fallen
    return config.final_lr_share + (1 - config.final_lr_share) * height
