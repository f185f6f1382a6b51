"""Refuse, before any work, a run that cannot fit in memory or be proven at its end."""

import math
from typing import cast

import torch

from ..bounds.convolution import frequency_flops
from ..data.memory import host_memory
from ..errors import CertificationError, InputError
from ..layers.blocks import Block
from ..models import CertifiedModel
from ..models.compact import CompactLipShiFT
from ..models.registry import empty_model, is_ours
from ..proof.limits import (
    MOST_CONVOLVED_PIXELS,
    require_affordable_size,
    require_affordable_work,
    require_within,
)
from ..utils.device import best_device
from .config import TrainConfig

# The least that a step takes: a weight, its gradient and one moment in float32; a block's input and its
# activation's in half precision; and float32 pixels and logits.
_BYTES_PER_WEIGHT, _BYTES_PER_VALUE = 12, 4


def check_before_reading(config: TrainConfig, processes: int) -> None:
    """Large images take long to read, so first try the least that they can be: grey, and of two classes."""
    arguments = config.model.arguments()
    arguments.update(in_chans=1, num_classes=2, img_size=config.data.img_size)
    if is_ours(config.model.name):  # another need not take such images
        check_limits(config, empty_model(config.model.name, **arguments), processes)


def check_limits(config: TrainConfig, model: CertifiedModel, processes: int) -> None:
    """`model` may be on the meta device."""
    _check_memory(config, model, processes)
    try:
        _check_provable(model)
    except CertificationError as error:
        raise InputError(f"The trained model could not be proven at this data.img_size. {error}") from None


def _check_provable(model: CertifiedModel) -> None:
    """Apply the proof's limits to the model as training will leave it, with every block at work."""
    flops, levels = 0.0, cast(list[dict[str, int]], model.feature_info)
    for index, level in enumerate(levels):
        channels, (height, width) = (
            level["num_chs"],
            (-(-side // level["reduction"]) for side in model.img_size),
        )
        require_affordable_size((channels, height, width), "A map")
        if blocks := _convolutions(model, index):
            require_within(height * width, MOST_CONVOLVED_PIXELS, "Too many pixels for a 3x3 convolution")
            flops += blocks * frequency_flops(channels, height, width)
    require_affordable_work(flops, (model.in_chans, *model.img_size))


def _convolutions(model: CertifiedModel, stage: int) -> int:
    if isinstance(model, CompactLipShiFT):
        return model.depths[stage]
    return sum(isinstance(layer, Block) for layer in model.stages[stage].children())


def _check_memory(config: TrainConfig, model: CertifiedModel, processes: int) -> None:
    """The count errs low, so that no run that fits is refused."""
    on_cpu = best_device().type != "cuda"  # MPS shares the host's memory
    memory = host_memory() if on_cpu else torch.cuda.get_device_properties().total_memory
    has = f"and this {'machine' if on_cpu else 'GPU'} has {memory / 1e9:,.1f} GB for each process"
    weights = sum(weight.numel() for weight in model.parameters())
    for_weights = _BYTES_PER_WEIGHT * weights
    if for_weights > memory:
        raise InputError(
            f"Training {weights:,} parameters takes at least {for_weights / 1e9:,.1f} GB, {has}. "
            "Choose a narrower or shallower model"
        )
    images, pixels = config.batch_size / processes, model.in_chans * math.prod(model.img_size)
    values = images * (pixels + _kept_values(model) / config.accumulation)
    if (needed := for_weights + _BYTES_PER_VALUE * values) > memory:
        raise InputError(
            f"A batch of {config.batch_size:,} images of {'x'.join(map(str, model.img_size))} "
            f"takes at least {needed / 1e9:,.1f} GB, {has}. "
            "Lower batch_size or data.img_size, or raise accumulation"
        )


def _kept_values(model: CertifiedModel) -> float:
    """Count the outputs of the blocks for one image, which wait for the backward pass."""
    area, levels = math.prod(model.img_size), cast(list[dict[str, int]], model.feature_info)
    return model.num_classes + sum(
        len(list(stage.children())) * level["num_chs"] * area / level["reduction"] ** 2
        for stage, level in zip(model.stages, levels, strict=True)
    )
