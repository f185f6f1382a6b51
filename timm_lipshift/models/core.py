"""Expand a small trained LipShiFT, a core, into a full-size one that computes the same.

A stage three times as wide as the core's has exactly that many channels whose MaxMin pairs are never shifted.
The core runs in those, and all other channels carry zeros. Blocks that the core lacks rest at scale zero.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

State = dict[str, Tensor]

_WIDENING = 3
_RESTING_CONV_SCALE = 0.2


def expand_core(state: State, model: Any) -> State:
    """timm's checkpoint filter. Weights that are not a core of this model pass unchanged."""
    stem, width = state.get("stem.embed.conv.weight"), len(model.stem.embed.conv.weight)
    if stem is None or len(stem) * _WIDENING != width:
        return state
    core = {name: tensor.double() for name, tensor in state.items()}
    full = _stem(core)
    for index, stage in enumerate(model.stages):
        if index:
            full |= _merge(core, f"stages.{index}.0")
        for position in range(1, len(stage)):
            name = f"stages.{index}.{position}"
            is_trained = f"{name}.scale" in core
            full |= _block(core, name) if is_trained else _resting_block(name, width * 2**index)
    full |= _head(core)
    if left_over := sorted(core.keys() - full.keys()):
        raise InputError(f"These weights do not fit the model: it has no {left_over[0]}")
    return {name: tensor.float() for name, tensor in full.items()}


def _spread(values: Tensor, dim: int = 0, spare: Tensor | float = 0.0) -> Tensor:
    """Put a core's channels in their places along one dimension, and `spare` in the others."""
    first, second = values.chunk(2, dim)
    filler = torch.zeros_like(values) + spare
    return torch.cat([filler, first, filler, second], dim)


def _sum(values: Tensor, dim: int) -> Tensor:
    """Add in one fixed order, so that every machine expands to the same bits."""
    return torch.from_numpy(values.numpy().cumsum(dim).take([-1], dim))


def _norm(core: State, name: str) -> tuple[State, Tensor]:
    """Widen a CenterNorm, and give what each of its core channels then lacks, per unit of a spare one.

    It now subtracts only a third of the core's mean. The spare channels come out holding that third,
    so the next linear map can take the rest of the mean from them.
    """
    gain = core[f"{name}.weight"]
    narrow, wide = len(gain), _WIDENING * len(gain)
    gain = gain * (narrow / (narrow - 1) * (wide - 1) / wide)
    widened = {f"{name}.weight": _spread(gain, spare=1.0), f"{name}.bias": _spread(core[f"{name}.bias"])}
    return widened, gain / narrow


def _stem(core: State) -> State:
    name = "stem.embed"
    full = _norm(core, f"{name}.norm")[0]
    for key in (f"{name}.conv.weight", f"{name}.conv.bias"):  # centred here, the spare channels stay zero
        full[key] = _spread(core[key] - _sum(core[key], 0) / len(core[key]))
    return full


def _merge(core: State, name: str) -> State:
    full, lack = _norm(core, f"{name}.norm")
    kernel = core[f"{name}.conv.weight"]
    return full | {f"{name}.conv.weight": _spread(_spread(kernel, 1, _sum(kernel * lack[:, None, None], 1)))}


def _block(core: State, name: str) -> State:
    full, lack = _norm(core, f"{name}.norm")
    kernel, conv_scale = core[f"{name}.conv.weight"], core[f"{name}.conv.scale"]
    spare = _sum(kernel * lack[:, None, None], 1)
    spare[:, 0, 1, 1] += lack / conv_scale  # for the LiResConv's identity
    return full | {
        f"{name}.conv.weight": _spread(_spread(kernel, 1, spare)),
        f"{name}.conv.bias": _spread(core[f"{name}.conv.bias"]),
        f"{name}.conv.scale": _spread(conv_scale, spare=_RESTING_CONV_SCALE),
        f"{name}.scale": _spread(core[f"{name}.scale"]),
    }


def _resting_block(name: str, width: int) -> State:
    """Its kernel is random signs with rows of about unit length, so that its channels can learn apart."""
    words = np.random.PCG64(list(name.encode())).random_raw(9 * width * width // 64 + 1)
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=9 * width * width)
    kernel = torch.from_numpy(bits).float().sub_(0.5).mul_(2 / (9 * width) ** 0.5)
    return {
        f"{name}.norm.weight": torch.ones(width),
        f"{name}.norm.bias": torch.zeros(width),
        f"{name}.conv.weight": kernel.view(width, width, 3, 3),
        f"{name}.conv.bias": torch.zeros(width),
        f"{name}.conv.scale": torch.full((width,), _RESTING_CONV_SCALE),
        f"{name}.scale": torch.zeros(width),
    }


def _head(core: State) -> State:
    """The spare entries lengthen each row a little, so the logits shrink by some parts in a thousand."""
    full, lack = _norm(core, "head.norm")
    rows = core["head.fc.weight"]
    return full | {
        "head.fc.weight": _spread(rows, 1, _sum(rows * lack, 1)),
        "head.fc.bias": core["head.fc.bias"],
    }
