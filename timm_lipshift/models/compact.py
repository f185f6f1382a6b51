"""The compact form of the paper's family: the part of a LipShiFT that works, as a small orthogonal network.

At a large scale a block's skip connection hardly counts, which leaves a shift, a matrix and MaxMin. Those
train as the second family does. `placement` then writes them into the real architecture.
"""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from ..errors import InputError
from ..layers import (
    BatchCenter,
    ChannelCenter,
    InputFilter,
    LipschitzSequential,
    MaxMin,
    NormalizedHead,
    PatchConv,
    Shift,
    provable,
)
from ..layers.conv import identity_
from .base import CertifiedModel
from .builder import fill_filter, require_counts, stem_of

SHIFT_DIVISIONS = 16


def _unit(**layers: nn.Module) -> LipschitzSequential:
    width = len(layers["conv"].get_parameter("weight"))
    return LipschitzSequential(OrderedDict(**layers, center=BatchCenter(width), act=MaxMin()))


def _shifting_unit(width: int) -> LipschitzSequential:
    conv = PatchConv(width, width)
    identity_(conv.weight)
    return _unit(shift=Shift(SHIFT_DIVISIONS), norm=ChannelCenter(), conv=conv)


@provable
class CompactLipShiFT(CertifiedModel):
    """Stages of units, each of which becomes one block. A stage's first merges patches, and the rest shift.

    Channels are centred wherever the real architecture has a CenterNorm, so that those change nothing.

    Args:
        widths: Channels in use in each stage.
        depths: Working blocks in each stage.
    """

    shape_arguments = ("widths", "depths")

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        in_chans: int = 3,
        num_classes: int = 10,
        img_size: int | Sequence[int] = 32,
        input_filter: bool = False,
    ) -> None:
        require_counts("The compact widths", widths, 2)
        require_counts("The compact depths", depths, 1)
        if len(widths) != len(depths) or any(width % 2 for width in widths):
            raise InputError(
                f"A compact form needs one even width and one depth a stage; got {widths} and {depths}"
            )
        stages = []
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            opening = (
                _unit(norm=ChannelCenter(), conv=PatchConv(widths[index - 1], width, 2), out=ChannelCenter())
                if index
                else _unit(conv=PatchConv(in_chans, width, 2), out=ChannelCenter())
            )
            stages.append(LipschitzSequential(opening, *(_shifting_unit(width) for _ in range(depth - 1))))
        stages[-1].append(ChannelCenter())  # the head's
        super().__init__(
            stem_of(1.0, InputFilter(in_chans) if input_filter else None),
            stages,
            NormalizedHead(widths[-1], num_classes, center=False),
            widths=widths,
            first_reduction=2,
            in_chans=in_chans,
            num_classes=num_classes,
            img_size=img_size,
        )
        self.widths, self.depths = tuple(widths), tuple(depths)
        if input_filter:
            self.register_load_state_dict_pre_hook(fill_filter)
