"""Refit the settings that the user left open, once a teacher has added images.

An epoch is a pass over the real images, so a few hundred of those would leave most extra ones unseen.
"""

import math
from collections.abc import Collection
from typing import Any

from . import runtime
from .config import TrainConfig
from .config_files import with_values

# Real labels are the surer ones, so they keep an eighth of each batch.
_MOST_RATIO = 7
_PASSES = {"cpu": 24, "cuda": 60}
_IMAGES_TO_SEE = {"cpu": 200_000, "cuda": 10_000_000}
_FORWARD_FLOPS = {"cpu": 6e13, "cuda": 2e16}
_LARGEST_BATCH = {"cpu": 256, "cuda": 512}
_STEPS_A_PASS = 64


def refit(
    config: TrainConfig, keep: Collection[str], real: int, extra: int, flops: int, processes: int
) -> tuple[TrainConfig, tuple[str, ...]]:
    """Give the config and notes for the user. `flops` is the model's forward pass for one image."""
    device = "cuda" if runtime.device_type() == "cuda" else "cpu"
    chosen: dict[str, Any] = {}

    def settle(key: str, value: float, given: float) -> Any:
        return given if key in keep else chosen.setdefault(key, value)

    parts = processes * config.accumulation
    wanted = min(2 ** max(round(math.log2((real + extra) / _STEPS_A_PASS)), 0), _LARGEST_BATCH[device])
    batch = settle("batch_size", max(math.ceil(wanted / parts) * parts, config.batch_size), config.batch_size)
    others = max(batch - 1, 1)  # a batch must hold an image of each kind
    ratio = math.ceil(100 * min(max(extra / real, 1 / others), _MOST_RATIO, others)) / 100
    ratio = settle("data.generated_ratio", ratio, config.data.generated_ratio)
    images = min(_PASSES[device] * (real + extra), _IMAGES_TO_SEE[device], _FORWARD_FLOPS[device] / flops)
    images = max(images, config.epochs * real)  # never less training than without them
    an_epoch = batch * math.ceil(real / max(round(batch / (1 + ratio)), 1))
    epochs = settle("epochs", max(round(images / an_epoch), 1), config.epochs)
    if config.prove_every:
        settle("prove_every", math.ceil(epochs / 10), config.prove_every)
    settings = " ".join(f"{key}={value}" for key, value in chosen.items())
    note = f"With the extra images, these apply instead:\n  {settings}"
    return with_values(config, chosen), (note,) if chosen else ()
