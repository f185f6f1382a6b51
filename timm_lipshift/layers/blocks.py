"""The blocks of the paper's family. Each is bounded as a whole, which is tighter than part by part."""

import math
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, round_up
from ..errors import InputError
from ..proof import LayerBound, Size, provable
from ..proof.integrity import IDENTITIES_AT_INFERENCE
from . import fused
from .activation import MaxMin
from .base import INACTIVE, LipschitzLayer, require_parts, require_shape, weights
from .conv import LiResConv, PatchConv, kernel_bound
from .norm import CenterNorm
from .shift import Shift

GAIN = 2.0**12
"""How far the branch outweighs the skip connection, in a block that `models.placement` has written."""
NO_FLOAT16 = (
    "These weights were placed without skip gains, and their activations span 2^-36 to 2^36, which float16 "
    "cannot hold. Use float32, or bfloat16 without certificates, or a tag that does not end in _vN"
)


def has_placed_gain(scale: Tensor) -> bool:
    """Say whether a block's scale holds all of `GAIN`, as it does where the block has no skip gain."""
    return not scale.is_meta and bool(scale.abs().max() > GAIN / 2)


def is_placed(scale: Tensor, skip_gain: Tensor | None) -> bool:
    """Say whether a block with these has about that `GAIN`, in either of the two."""
    return has_placed_gain(scale) or not (skip_gain is None or skip_gain.is_meta or skip_gain > 2 / GAIN)


@provable
class Block(LipschitzLayer):
    """Shift, then add `scale * MaxMin(LiResConv(CenterNorm(x)))`.

    With a `skip_gain`, that fixed number multiplies the skip connection. It starts at the paper's 1.
    """

    skip_gain: Tensor | None

    def __init__(
        self,
        width: int,
        scale: float,
        conv_scale: float,
        drop_path: float,
        shift_divisions: int = 12,
        skip_gain: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.shift = Shift(shift_divisions)
        self.norm = CenterNorm(width, **factory)
        self.conv = LiResConv(width, conv_scale, **factory, centre_apart=skip_gain)
        self.act = MaxMin()
        self.scale = nn.Parameter(torch.full((width,), float(scale), **factory))
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        self.register_buffer("skip_gain", torch.ones((), **factory) if skip_gain else None)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if (scale := state.get(f"{prefix}scale")) is not None:
            if self.skip_gain is not None:  # weights that have none were trained at 1
                state.setdefault(f"{prefix}skip_gain", scale.new_ones(()))
            if has_placed_gain(scale) and self.scale.dtype == torch.float16:
                raise InputError(NO_FLOAT16)
            if is_placed(scale, state.get(f"{prefix}skip_gain")):  # its skip is too faint to stand in
                self.drop_path = nn.Identity().train(self.training)
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, x: Tensor) -> Tensor:
        x = self.shift(x)
        may_skip = not self.training
        if may_skip and fused.applies(x):
            self._refuse_float16_autocast(x)
        if may_skip and fused.applies(x) and x.is_cpu:  # a tracer cannot look, and a GPU would have to wait
            may_skip = self.is_inactive()
            if may_skip and not self._learns():
                return x
        branch = self.drop_path(self.act(self.conv(self.norm(x))))
        if may_skip:  # zero times infinity must not spoil what the proof takes for a plain shift
            branch = torch.where(self.scale.any(), branch, branch.nan_to_num(0.0, 0.0, 0.0))
        gain = self.skip_gain
        return torch.addcmul(x if gain is None else x * gain, self.scale[:, None, None], branch)

    @torch.jit.unused
    def _refuse_float16_autocast(self, x: Tensor) -> None:
        device = x.device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if is_on and torch.get_autocast_dtype(device) == torch.float16 and has_placed_gain(self.scale):
            raise InputError(NO_FLOAT16)

    @torch.jit.unused
    def is_inactive(self) -> bool:
        """Say whether the block only shifts. A branch at scale zero adds nothing."""
        return not self.scale.any() and (self.skip_gain is None or bool(self.skip_gain == 1))

    @torch.jit.unused
    def _learns(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())

    def pair_scale(self) -> Tensor:
        """MaxMin may send a channel to either place in its pair, so it may meet the larger scale."""
        return torch.maximum(*self.scale.abs().chunk(2)).repeat(2)

    def unread_weights(self) -> tuple[Tensor, ...]:
        return (self.conv.weight,) if type(self.conv) is LiResConv and self.is_inactive() else ()

    def frequency_work(self, size: Size) -> float:
        written = 2 * int(self.scale.count_nonzero())  # at most, with each one's partner
        if not (written and isinstance(self.conv, LiResConv)):
            return 0.0
        return self.conv.frequency_work((min(size[0], written), *size[1:]))

    def prove(self, size: Size) -> LayerBound:
        self.require_own_parts(size)
        channels = size[0]
        largest_scale = float(weights(self.scale, channels).magnitude.max())
        # An inactive block's kernel cannot affect the output, so a tap of zeros stands for it.
        taps = Enclosure.exact(torch.zeros(1, 1, 1, 1)) if self.is_inactive() else self.conv.taps(channels)
        worst_case = self.norm.worst_case(size).then(self.conv.worst_case(size, taps))
        worst_case = worst_case.then(WorstCase(1, largest_scale)).plus_input()
        if self.is_inactive():
            return LayerBound(round_up(1.0), INACTIVE, size, worst_case=worst_case)
        scale = Enclosure.exact(self.pair_scale()).reshape(-1, 1, 1, 1)
        written = scale.value.flatten() != 0
        branch, method, skip = 0.0, "scale", 1.0
        if largest_scale:
            kernel = self.norm.before(scale[written] * self.conv.kernel(channels, taps)[written])
            branch, method = kernel_bound(kernel, size)
        rounding = self.norm.rounding(size).then(self.conv.rounding(size, taps))
        rounding = rounding.then(Rounding.of(math.prod(size), largest_scale)).plus_input()
        if self.skip_gain is not None:
            # Charged as if the product were of the whole sum, which is no smaller on absolute values.
            skip = float(weights(self.skip_gain).magnitude)
            rounding = rounding.then(Rounding.of(math.prod(size), max(skip, 1)))
            worst_case = worst_case.then(WorstCase(1, max(skip, 1)))
        return LayerBound(round_up(skip + branch), method, size, rounding, worst_case=worst_case)

    def require_own_parts(self, size: Size) -> None:
        require_parts(
            self,
            shift=(Shift, nn.Identity),
            norm=CenterNorm,
            conv=LiResConv,
            act=MaxMin,
            drop_path=IDENTITIES_AT_INFERENCE,
        )
        if isinstance(self.shift, Shift):
            self.shift.prove(size)
        self.act.prove(size)
        require_shape(self.conv.weight, size[0], size[0], 3, 3)


@provable
class PatchEmbed(LipschitzLayer):
    """A 2x2 convolution of stride 2, then CenterNorm."""

    def __init__(self, in_chans: int, width: int, **factory: Any) -> None:
        super().__init__()
        self.conv = PatchConv(in_chans, width, 2, bias=True, **factory)
        self.norm = CenterNorm(width, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    def linear_part(self, x: Tensor) -> Tensor:
        return self.norm.linear_part(self.conv.linear_part(x))

    def prove(self, size: Size) -> LayerBound:
        require_parts(self, conv=PatchConv, norm=CenterNorm)
        output = self.conv.output_size(size)
        norm = matrix_norm(self.norm.after(self.conv.kernel(size).reshape(output[0], -1)))
        rounding = self.conv.rounding(size).then(self.norm.rounding(output))
        worst_case = self.conv.worst_case(size).then(self.norm.worst_case(output))
        return LayerBound(norm, "cholesky", output, rounding, worst_case=worst_case)


@provable
class PatchMerge(LipschitzLayer):
    """CenterNorm, then a 2x2 convolution of stride 2 that doubles the width."""

    def __init__(self, width: int, **factory: Any) -> None:
        super().__init__()
        self.norm = CenterNorm(width, **factory)
        self.conv = PatchConv(width, 2 * width, 2, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.norm(x))

    def linear_part(self, x: Tensor) -> Tensor:
        return self.conv.linear_part(self.norm.linear_part(x))

    def prove(self, size: Size) -> LayerBound:
        require_parts(self, norm=CenterNorm, conv=PatchConv)
        output = self.conv.output_size(size)
        norm = matrix_norm(self.norm.before(self.conv.kernel(size)).reshape(output[0], -1))
        rounding = self.norm.rounding(size).then(self.conv.rounding(size))
        worst_case = self.norm.worst_case(size).then(self.conv.worst_case(size))
        return LayerBound(norm, "cholesky", output, rounding, worst_case=worst_case)
