"""Read from a layer's exact zeros which channels it uses, and build a narrow layer of those alone.

This serves the paper's family, whose shipped weights are a small network placed inside a wide one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import CertificationError
from ..layers import CenterNorm, LiResConv, PatchConv, Shift
from ..layers.base import require_parts, weights
from ..layers.blocks import Block, PatchEmbed, PatchMerge
from .narrow_layers import (
    BatchLast,
    Channels,
    NarrowConv,
    NarrowLiRes,
    NarrowNorm,
    NarrowResidual,
    NarrowShift,
    Pick,
)

Narrowed = tuple[nn.Module, Channels]
"""What stands in for a layer, and the channels that it gives."""


def looks_narrow(layer: nn.Module) -> bool:
    """Guess, from a few weights, whether this layer makes it worth running its model narrow."""
    if type(layer) is not Block or type(layer.conv) is not LiResConv or layer.is_inactive():
        return False
    return not layer.conv.weight[int(layer.scale.abs().argmax()), :, 0].any()


def narrowed(layer: nn.Module, channels: Channels | None) -> Narrowed | None:
    """Give a built-in layer's float64 stand-in that takes only these channels (all, for None), if any."""
    match layer:
        case Shift() if channels:
            return _shift(layer, channels)
        case Block():
            return _block(layer, _given(channels, len(layer.scale)))
        case PatchEmbed():
            require_parts(layer, conv=PatchConv, norm=CenterNorm)
            channels = _given(channels, layer.conv.weight.shape[1])
            conv, read, made = _patch_conv(layer.conv, torch.ones(channels.width, dtype=torch.bool))
            written = Channels.where(_writes(layer.norm, made.width))
            norm = _norm(layer.norm, made, written.held)
            return BatchLast(Pick(channels.held, read.held), conv, norm), written
        case PatchMerge():
            require_parts(layer, norm=CenterNorm, conv=PatchConv)
            channels = _given(channels, len(layer.norm.weight))
            conv, read, written = _patch_conv(layer.conv, _writes(layer.norm, channels.width))
            return BatchLast(_norm(layer.norm, channels, read.held), conv), written
    return None


def _given(channels: Channels | None, width: int) -> Channels:
    if channels and channels.width != width:
        raise CertificationError(f"it takes {width} channels, and gets {channels.width}")
    return channels or Channels.every(width)


def _shift(shift: Shift, channels: Channels) -> Narrowed | None:
    if shift.circular or shift.divisions < 4:
        return None
    group = channels.width // shift.divisions
    directions = [min(channel // group, 4) if group else 4 for channel in channels.held]
    return (BatchLast(NarrowShift(directions)) if min(directions) < 4 else nn.Identity()), channels


def _block(block: Block, channels: Channels) -> Narrowed | None:
    block.require_own_parts((channels.width, 1, 1))
    scale = weights(block.scale, channels.width).value
    shift = _shift(block.shift, channels) if isinstance(block.shift, Shift) else (nn.Identity(), channels)
    if block.is_inactive():
        return shift
    if shift is None or not (scale.any() and block.conv.is_matrix()):
        return None
    written = Channels.where(block.pair_scale().cpu() != 0).held
    conv, read = _centre_tap(block.conv, _writes(block.norm, channels.width), written)
    branch = nn.Sequential(_norm(block.norm, channels, read.held), conv)
    skip_gain = None if block.skip_gain is None else weights(block.skip_gain).value
    residual = NarrowResidual(channels, written, branch, scale, skip_gain)
    return nn.Sequential(shift[0], BatchLast(residual)), residual.output


def _writes(norm: CenterNorm, width: int) -> Tensor:
    """Mark the channels in which the output can be other than zero."""
    return (weights(norm.weight, width).value != 0) | (weights(norm.bias, width).value != 0)


def _norm(norm: CenterNorm, channels: Channels, wanted: Sequence[int]) -> NarrowNorm:
    if channels.width < 2:
        raise CertificationError("CenterNorm needs at least two channels")
    gain, bias = (weights(tensor, channels.width).value for tensor in (norm.weight, norm.bias))
    return NarrowNorm(channels, wanted, gain, bias)


def _patch_conv(conv: PatchConv, given: Tensor) -> tuple[NarrowConv, Channels, Channels]:
    """Give the part in use, what it reads and what it writes. Inputs that are not `given` are zero."""
    outputs, patch = len(conv.weight), conv.weight.shape[2]
    kernel = weights(conv.weight, outputs, len(given), patch, patch).value
    bias = None if conv.bias is None else weights(conv.bias, outputs).value
    in_use = kernel.flatten(2).any(2) & given
    read = Channels.where(in_use.any(0))
    written = Channels.where(in_use.any(1) if bias is None else in_use.any(1) | (bias != 0))
    rows = list(written.held)
    return NarrowConv(kernel[rows][:, list(read.held)], None if bias is None else bias[rows]), read, written


def _centre_tap(conv: LiResConv, given: Tensor, written: Sequence[int]) -> tuple[NarrowLiRes, Channels]:
    """Give the part that makes the `written` channels from those `given`, and what it reads."""
    width, rows = len(given), list(written)
    taps = conv.taps(width).value[rows]
    read = Channels.where(taps.flatten(1).any(0).index_fill(0, torch.tensor(rows), True) & given)
    product = NarrowConv(taps[:, list(read.held)], weights(conv.bias, width).value[rows])
    return NarrowLiRes(read.held, written, product, weights(conv.scale, width).value), read
