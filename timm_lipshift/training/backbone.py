"""The pretrained backbone, and its weights for other channels than colour."""

import math
from typing import Any, cast

import torch
from torch import Tensor

from ..layers.input_filter import damping_for
from ..models import CertifiedModel, class_names
from ..models.builder import FILTER_KEY, State
from ..models.shipped import BACKBONE, SHIPPED

ARCHITECTURE = BACKBONE.partition(".")[0]


def is_backbone(model: CertifiedModel) -> bool:
    """Copies count, under any name. One that was fine-tuned to a task has that task's classes."""
    return (
        cast(dict[str, Any], model.pretrained_cfg)["architecture"] == ARCHITECTURE
        and model.in_chans == 3
        and list(class_names(model)) == SHIPPED[BACKBONE].pretrained_cfg()["label_names"]
    )


def for_channels(weights: State, channels: int) -> State:
    """Let other channels stand for red, green and blue in turn, and keep the first matrix orthogonal.

    Where all channels are equal, every layer then gives about sqrt(channels / 3) of what it gave.
    """
    first, kinds = "stages.0.0.conv.weight", min(channels, 3)
    stands_for = (torch.arange(3)[:, None] % kinds == torch.arange(channels) % kinds).float()
    # Colours go to differences between channels alone, and grey goes to their mean.
    colours = stands_for - stands_for.mean(0)
    mixing = _nearest_orthogonal(colours - colours.mean(1, keepdim=True) + 1)
    kernel = torch.einsum("ocyx,cn->onyx", weights[first], mixing)
    offsets = {key: value for key, value in weights.items() if key.endswith(("bias", "running_mean"))}
    scaled = {key: value * math.sqrt(channels / 3) for key, value in offsets.items()}
    if FILTER_KEY in weights:
        scaled[FILTER_KEY] = damping_for(weights[FILTER_KEY], channels)
    return weights | scaled | {first: _nearest_orthogonal(kernel.flatten(1)).view_as(kernel)}


def _nearest_orthogonal(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right
