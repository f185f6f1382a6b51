"""LipShiFT: A Certifiably Robust Shift-based Vision Transformer (Menon, Franco and Günnemann 2025).

The paper's network, under a bound that holds. `docs/models.md` lists where it departs from the authors' code.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from timm.layers import DropPath
from timm.models import register_model
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, round_up
from ..errors import InputError
from ..layers import (
    CenterNorm,
    InputFilter,
    LayerBound,
    LipschitzLayer,
    LipschitzSequential,
    LiResConv,
    MaxMin,
    NormalizedHead,
    PatchConv,
    Shift,
    fused,
    provable,
)
from ..layers.base import Size, given_channels, require_parts, require_shape, weights
from ..layers.conv import kernel_bound, kernels_about_to_be_loaded
from ..proof.integrity import IDENTITIES_AT_INFERENCE
from ..proof.narrow import BatchLast, Channels, Narrowed, NarrowResidual, Pick
from .base import CertifiedModel
from .builder import build, fill_filter, record_shape, require_counts, require_rates, stem_of, variant_cfgs
from .placement import NO_FLOAT16, State, compact_from, has_placed_gain, is_compact, is_placed, placed
from .widening import expand_core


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

    def _load_from_state_dict(self, state: State, prefix: str, *arguments: Any) -> None:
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
        may_rest = not self.training
        if may_rest and fused.applies(x):
            self._refuse_float16_autocast(x)
        if may_rest and fused.applies(x) and x.is_cpu:  # a tracer cannot look, and a GPU would have to wait
            may_rest = self._rests()
            if may_rest and not self._learns():
                return x
        branch = self.drop_path(self.act(self.conv(self.norm(x))))
        if may_rest:  # zero times infinity must not spoil what the proof takes for a plain shift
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
    def _rests(self) -> bool:
        """A branch at scale zero adds nothing."""
        return not self.scale.any() and (self.skip_gain is None or bool(self.skip_gain == 1))

    @torch.jit.unused
    def _learns(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())

    def pair_scale(self) -> Tensor:
        """MaxMin may send a channel to either place in its pair, so it may meet the larger scale."""
        return torch.maximum(*self.scale.abs().chunk(2)).repeat(2)

    def unread_weights(self) -> tuple[Tensor, ...]:
        return (self.conv.weight,) if type(self.conv) is LiResConv and self._rests() else ()

    def at_rest(self) -> nn.Module | None:
        return self.shift if self._rests() else None

    def frequency_work(self, size: Size) -> float:
        written = 2 * int(self.scale.count_nonzero())  # at most, with each one's partner
        if not (written and isinstance(self.conv, LiResConv)):
            return 0.0
        return self.conv.frequency_work((min(size[0], written), *size[1:]))

    def prove(self, size: Size) -> LayerBound:
        self._require_parts(size)
        channels = size[0]
        largest_scale = float(weights(self.scale, channels).magnitude.max())
        # No path lets a resting kernel reach the output, so a tap of zeros stands for it.
        taps = Enclosure.exact(torch.zeros(1, 1, 1, 1)) if self._rests() else self.conv.taps(channels)
        worst_case = self.norm.worst_case(size).then(self.conv.worst_case(size, taps))
        worst_case = worst_case.then(WorstCase(1, largest_scale)).plus_input()
        if self._rests():
            return LayerBound(round_up(1.0), "at rest", size, worst_case=worst_case)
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

    def looks_narrow(self) -> bool:
        if type(self.conv) is not LiResConv or self._rests():
            return False
        return not self.conv.weight[int(self.scale.abs().argmax()), :, 0].any()

    def narrowed(self, channels: Channels | None) -> Narrowed | None:
        width = len(self.scale)
        self._require_parts((width, 1, 1))
        channels, scale = given_channels(channels, width), weights(self.scale, width).value
        shift = self.shift.narrowed(channels) if isinstance(self.shift, Shift) else (nn.Identity(), channels)
        if self._rests():
            return shift
        if shift is None or not (scale.any() and self.conv.is_matrix()):
            return None
        written = Channels.where(self.pair_scale().cpu() != 0).held
        conv, read = self.conv.narrow_part(self.norm.writes(width), written)
        branch = nn.Sequential(self.norm.narrow_part(channels, read.held), conv)
        skip_gain = None if self.skip_gain is None else weights(self.skip_gain).value
        residual = NarrowResidual(channels, written, branch, scale, skip_gain)
        return nn.Sequential(shift[0], BatchLast(residual)), residual.output

    def _require_parts(self, size: Size) -> None:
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

    def narrowed(self, channels: Channels | None) -> Narrowed:
        require_parts(self, conv=PatchConv, norm=CenterNorm)
        channels = given_channels(channels, self.conv.weight.shape[1])
        conv, read, made = self.conv.narrow_part(torch.ones(channels.width, dtype=torch.bool))
        written = Channels.where(self.norm.writes(made.width))
        return BatchLast(
            Pick(channels.held, read.held), conv, self.norm.narrow_part(made, written.held)
        ), written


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

    def narrowed(self, channels: Channels | None) -> Narrowed:
        require_parts(self, norm=CenterNorm, conv=PatchConv)
        channels = given_channels(channels, len(self.norm.weight))
        conv, read, written = self.conv.narrow_part(self.norm.writes(channels.width))
        return BatchLast(self.norm.narrow_part(channels, read.held), conv), written


@provable
class LipShiFT(CertifiedModel):
    """The paper's family.

    Args:
        embed_dim: Width of the first stage. Each later one doubles it.
        depths: Blocks in each stage.
        drop_rate: Dropout after the stem.
        drop_path_rate: DropPath of the last block. It rises linearly from zero.
        branch_scale: Where each block's scale starts (the paper's s2).
        conv_scale: Where each LiResConv's scale starts (the paper's s1).
        shift_divisions: One in so many channels moves in each direction.
        input_filter: Begin with an `InputFilter`, which the paper does not have.
        skip_gains: Give each block a fixed gain on its skip connection, which placed weights need.
    """

    shape_arguments = ("embed_dim", "depths", "shift_divisions", "input_filter", "skip_gains")

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 10,
        global_pool: str = "avg",
        img_size: int | Sequence[int] = 32,
        embed_dim: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        drop_rate: float = 0.4,
        drop_path_rate: float = 0.2,
        branch_scale: float = 0.2,
        conv_scale: float = 0.2,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        shift_divisions: int = 12,
        input_filter: bool = False,
        skip_gains: bool = False,
    ) -> None:
        require_counts("depths", depths, 0)
        require_counts("in_chans and embed_dim", (in_chans, embed_dim), 1)
        require_rates(drop_rate=drop_rate, drop_path_rate=drop_path_rate)
        if embed_dim % 2:
            raise InputError(f"embed_dim must be even, since MaxMin sorts pairs; got {embed_dim}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        widths = [embed_dim * 2**index for index in range(len(depths))]
        drop_paths = (drop_path_rate * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))

        stem = stem_of(
            0.25,
            InputFilter(in_chans, **factory) if input_filter else None,
            embed=PatchEmbed(in_chans, embed_dim, **factory),
            drop=nn.Dropout(drop_rate),
        )
        stages = [
            LipschitzSequential(
                PatchMerge(width // 2, **factory) if index else nn.Identity(),
                *(
                    Block(
                        width,
                        branch_scale,
                        conv_scale,
                        next(drop_paths),
                        shift_divisions,
                        skip_gains,
                        **factory,
                    )
                    for _ in range(depth)
                ),
            )
            for index, (width, depth) in enumerate(zip(widths, depths, strict=True))
        ]
        super().__init__(
            stem,
            stages,
            NormalizedHead(widths[-1], num_classes, global_pool, **factory),
            widths=widths,
            first_reduction=2,
            in_chans=in_chans,
            num_classes=num_classes,
            img_size=img_size,
        )
        record_shape(self, locals())
        if input_filter:
            self.register_load_state_dict_pre_hook(fill_filter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast comes through here. Refuse the one that would round placed weights to zero."""
        scales = [block.scale for block in self.modules() if isinstance(block, Block)]
        if scales and fn(scales[0].new_zeros(1)).dtype == torch.float16 and any(map(has_placed_gain, scales)):
            raise InputError(NO_FLOAT16)
        return super()._apply(fn, recurse)


def _expanded(state: State, model: LipShiFT) -> State:
    """timm's checkpoint filter: shipped files hold only the part that was trained."""
    return placed(compact_from(state), model) if is_compact(state) else expand_core(state, model)


def _create(
    variant: str, pretrained: bool, embed_dim: int, depths: Sequence[int], /, **kwargs: Any
) -> LipShiFT:
    if pretrained:  # as when a run fine-tunes: the paper's rates would wreck weights trained without them
        kwargs = {"drop_rate": 0.0, "drop_path_rate": 0.0} | kwargs
    shape = {"embed_dim": embed_dim, "depths": depths, "input_filter": True, "skip_gains": True}
    with kernels_about_to_be_loaded(pretrained):
        return build(LipShiFT, variant, pretrained, shape, _expanded, **kwargs)


default_cfgs = variant_cfgs(
    [f"lipshift_{size}" for size in ("t_light", "49m", "t", "s", "b")], "stem.embed.conv", pool_size=(2, 2)
)


@register_model
def lipshift_t_light(pretrained: bool = False, **kwargs: Any) -> LipShiFT:
    return _create("lipshift_t_light", pretrained, 96, (2, 2, 6, 2), **kwargs)


@register_model
def lipshift_49m(pretrained: bool = False, **kwargs: Any) -> LipShiFT:
    return _create("lipshift_49m", pretrained, 96, (6, 6, 10, 6), **kwargs)


@register_model
def lipshift_t(pretrained: bool = False, **kwargs: Any) -> LipShiFT:
    return _create("lipshift_t", pretrained, 96, (6, 8, 18, 6), **kwargs)


@register_model
def lipshift_s(pretrained: bool = False, **kwargs: Any) -> LipShiFT:
    return _create("lipshift_s", pretrained, 96, (10, 18, 36, 10), **kwargs)


@register_model
def lipshift_b(pretrained: bool = False, **kwargs: Any) -> LipShiFT:
    return _create("lipshift_b", pretrained, 128, (10, 18, 36, 10), **kwargs)
