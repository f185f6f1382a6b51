"""Expand a small trained LipShiFT, a core, into a full-size one that computes the same.

This is how `lipshift_t.cifar10_v1` is stored.

A stage three times as wide as the core's has exactly that many channels whose MaxMin pairs are never shifted.
The core runs in those, and all other channels carry zeros. Blocks that the core lacks rest at scale zero.

A wide CenterNorm subtracts only a third of the core's mean. So the linear maps around it finish the centring,
which works for a core with no shift and at most one block a stage.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .builder import State
from .placement import centred, inactive_block, ordered_mean

_WIDENING = 3


def expand_core(state: State, model: Any) -> State:
    """timm's checkpoint filter. Weights that are not a core of this model pass unchanged."""
    stem, width = state.get("stem.embed.conv.weight"), len(model.stem.embed.conv.weight)
    if stem is None or len(stem) * _WIDENING != width:
        return state
    core = {name: tensor.double() for name, tensor in state.items()}
    full = _stem(core) | _head(core)
    for index, stage in enumerate(model.stages):
        if index:
            full |= _merge(core, f"stages.{index}.0")
        for position in range(1, len(stage)):
            name = f"stages.{index}.{position}"
            is_trained = index > 0 and position == 1 and f"{name}.scale" in core
            if not is_trained and f"{name}.scale" in core:
                raise InputError(f"A core cannot have the block {name}: only the first after each merge")
            full |= _block(core, name) if is_trained else inactive_block(name, width * 2**index)
    if left_over := sorted(core.keys() - full.keys()):
        raise InputError(f"These weights do not fit the model: it has no {left_over[0]}")
    return {name: tensor.float() for name, tensor in full.items()}


def with_unit_gain(core: State) -> State:
    """Give a core with the same labels and radii, whose logits do not grow with its blocks' large scales.

    The CenterNorm after each stage divides by a power of two, and every later bias shrinks to match.
    """
    rescaled, pending, total = {}, 1.0, 1.0
    for name, tensor in core.items():  # in the order of the forward pass
        if re.fullmatch(r"stages\.\d+\.\d+\.scale", name):
            pending *= 2.0 ** round(math.log2(1 + float(tensor.abs().max())))
        elif re.fullmatch(r"(stages\.\d+\.0|head)\.norm\.weight", name):
            tensor, total, pending = tensor / pending, total * pending, 1.0
        rescaled[name] = tensor / total if name.endswith("bias") else tensor
    return rescaled


def _spread(values: Tensor, dim: int = 0, spare: float = 0.0) -> Tensor:
    """Put a core's channels in their places along one dimension, and `spare` in the others."""
    first, second = values.chunk(2, dim)
    filler = torch.full_like(values, spare)
    return torch.cat([filler, first, filler, second], dim)


def _norm(core: State, name: str) -> State:
    gain = core[f"{name}.weight"]
    narrow, wide = len(gain), _WIDENING * len(gain)
    gain = gain * (narrow / (narrow - 1) * (wide - 1) / wide)
    return {
        f"{name}.weight": _spread(gain, spare=float(gain.abs().max())),
        f"{name}.bias": _spread(core[f"{name}.bias"]),
    }


def _blind_to_the_mean(core: State, norm: str, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Fold centring into the [out, in, ...] map after a CenterNorm. Also give what it loses of the bias."""
    gain, bias = (core[f"{norm}.{key}"].view(-1, *[1] * (matrix.ndim - 2)) for key in ("weight", "bias"))
    blind = centred(matrix * gain, 1) / gain
    return blind, ordered_mean((matrix - blind) * bias, 1)[:, 0] * len(bias)


def _stem(core: State) -> State:
    keys = ("stem.embed.conv.weight", "stem.embed.conv.bias")
    return _norm(core, "stem.embed.norm") | {key: _spread(centred(core[key], 0)) for key in keys}


def _merge(core: State, name: str) -> State:
    """Its output is centred for the block, which changes only a mean that the next CenterNorm drops."""
    full = _norm(core, f"{name}.norm")
    blind, lost = _blind_to_the_mean(core, f"{name}.norm", centred(core[f"{name}.conv.weight"], 0))
    # A merge has no bias, so one spare channel becomes a constant.
    kernel, constant = _spread(blind, 1), float(lost.abs().max() / blind.abs().max()) or 1.0
    full[f"{name}.norm.weight"][0], full[f"{name}.norm.bias"][0], kernel[:, 0] = 0, constant, lost / constant
    return full | {f"{name}.conv.weight": _spread(kernel)}


def _block(core: State, name: str) -> State:
    conv_scale = core[f"{name}.conv.scale"]
    return _norm(core, f"{name}.norm") | {
        f"{name}.conv.weight": _spread(_spread(core[f"{name}.conv.weight"], 1)),
        f"{name}.conv.bias": _spread(core[f"{name}.conv.bias"]),
        f"{name}.conv.scale": _spread(conv_scale, spare=float(conv_scale.abs().max())),
        f"{name}.scale": _spread(core[f"{name}.scale"]),
    }


def _head(core: State) -> State:
    """Centring leaves rows of unequal length. A spare channel that is always zero makes up the difference."""
    full, rows = _norm(core, "head.norm"), core["head.fc.weight"]
    count = rows.shape[1]
    blind, lost = _blind_to_the_mean(core, "head.norm", rows / (ordered_mean(rows * rows, 1) * count).sqrt())
    squares = ordered_mean(blind * blind, 1) * count
    longest = math.sqrt(squares.max())
    full = {key: tensor * longest for key, tensor in full.items()}
    rows = _spread(blind / longest, 1)
    full["head.norm.weight"][0], rows[:, :1] = 0, (1 - squares / squares.max()).sqrt()
    return full | {"head.fc.weight": rows, "head.fc.bias": core["head.fc.bias"] + lost}
