"""LipShiFT: A Certifiably Robust Shift-based Vision Transformer (Menon, Franco and Günnemann 2025).

The paper's network, under a bound that holds. `docs/models.md` lists where it departs from the authors' code.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import DropPath
from timm.models import register_model
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, convolution_bound, matrix_norm, round_up
from ..errors import InputError
from ..layers import (
    CenterNorm,
    LayerBound,
    LipschitzLayer,
    LipschitzSequential,
    LiResConv,
    MaxMin,
    NormalizedHead,
    PatchConv,
    PixelNorm,
    Shift,
    fused,
    provable,
)
from ..layers.audit import IDENTITIES_AT_INFERENCE
from ..layers.base import Size, require_parts, weights
from .base import CertifiedModel
from .builder import build, record_shape, require_counts, require_rates, variant_cfgs
from .core import expand_core
from .placement import NO_FLOAT16, State, compact_from, has_placed_gain, is_compact, placed


@provable
class Block(LipschitzLayer):
    """Shift, then add `scale * MaxMin(LiResConv(CenterNorm(x)))`."""

    def __init__(
        self,
        width: int,
        scale: float,
        conv_scale: float,
        drop_path: float,
        shift_divisions: int = 12,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.shift = Shift(shift_divisions)
        self.norm = CenterNorm(width, **factory)
        self.conv = LiResConv(width, conv_scale, **factory)
        self.act = MaxMin()
        self.scale = nn.Parameter(torch.full((width,), float(scale), **factory))
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.shift(x)
        if not self.training and fused.applies(x) and self._rests():
            return x
        branch = self.drop_path(self.act(self.conv(self.norm(x))))
        return torch.addcmul(x, self.scale[:, None, None], branch)

    @torch.jit.unused
    def _rests(self) -> bool:
        """A branch at scale zero adds nothing. Skip it, unless it is to learn or a GPU would have to wait."""
        learns = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())
        return self.scale.is_cpu and not self.scale.any() and not learns

    def pair_scale(self) -> Tensor:
        """MaxMin may send a channel to either place in its pair, so it may meet the larger scale."""
        return torch.maximum(*self.scale.abs().chunk(2)).repeat(2)

    def frequency_work(self, size: Size) -> float:
        written = 2 * int(self.scale.count_nonzero())  # at most, with each one's partner
        if not (written and isinstance(self.conv, LiResConv)):
            return 0.0
        return self.conv.frequency_work((min(size[0], written), *size[1:]))

    def prove(self, size: Size) -> LayerBound:
        require_parts(
            self,
            shift=(Shift, nn.Identity),
            norm=CenterNorm,
            conv=LiResConv,
            act=MaxMin,
            drop_path=IDENTITIES_AT_INFERENCE,
        )
        channels, height, width = size
        if isinstance(self.shift, Shift):
            self.shift.prove(size)
        self.act.prove(size)
        largest_scale = float(weights(self.scale, channels).magnitude.max())
        branch, method = 0.0, "at rest"
        if largest_scale:
            scale = Enclosure.exact(self.pair_scale()).reshape(-1, 1, 1, 1)
            kernel = self.norm.before(scale * self.conv.kernel(channels))
            branch, method = convolution_bound(kernel, height, width)
        rounding = self.norm.rounding(size).then(self.conv.rounding(size))
        rounding = rounding.then(Rounding.of(math.prod(size), largest_scale)).plus_input()
        worst_case = self.norm.worst_case(size).then(self.conv.worst_case(size))
        worst_case = worst_case.then(WorstCase(1, largest_scale)).plus_input()
        return LayerBound(round_up(1 + branch), method, size, rounding, worst_case=worst_case)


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
    """

    shape_arguments = ("embed_dim", "depths", "shift_divisions")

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
    ) -> None:
        require_counts("depths", depths, 0)
        require_counts("in_chans and embed_dim", (in_chans, embed_dim), 1)
        require_rates(drop_rate=drop_rate, drop_path_rate=drop_path_rate)
        if embed_dim % 2:
            raise InputError(f"embed_dim must be even, since MaxMin sorts pairs; got {embed_dim}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        widths = [embed_dim * 2**index for index in range(len(depths))]
        drop_paths = (drop_path_rate * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))

        stem = OrderedDict[str, nn.Module](
            pixels=PixelNorm(0.25),
            embed=PatchEmbed(in_chans, embed_dim, **factory),
            drop=nn.Dropout(drop_rate),
        )
        stages = [
            LipschitzSequential(
                PatchMerge(width // 2, **factory) if index else nn.Identity(),
                *(
                    Block(width, branch_scale, conv_scale, next(drop_paths), shift_divisions, **factory)
                    for _ in range(depth)
                ),
            )
            for index, (width, depth) in enumerate(zip(widths, depths, strict=True))
        ]
        super().__init__(
            LipschitzSequential(stem),
            stages,
            NormalizedHead(widths[-1], num_classes, global_pool, **factory),
            widths=widths,
            first_reduction=2,
            in_chans=in_chans,
            num_classes=num_classes,
            img_size=img_size,
        )
        record_shape(self, locals())


def _expanded(state: State, model: LipShiFT) -> State:
    """timm's checkpoint filter: shipped files hold only the part that was trained."""
    state = placed(compact_from(state), model) if is_compact(state) else expand_core(state, model)
    for name, block in model.named_modules():
        if isinstance(block, Block) and has_placed_gain(state.get(f"{name}.scale", torch.zeros(1))):
            if block.scale.dtype == torch.float16:
                raise InputError(NO_FLOAT16)
            block.drop_path = nn.Identity()  # dropping it would divide all that follows by its gain
    return state


def _create(
    variant: str, pretrained: bool, embed_dim: int, depths: Sequence[int], /, **kwargs: Any
) -> LipShiFT:
    return build(
        LipShiFT,
        variant,
        pretrained,
        {"embed_dim": embed_dim, "depths": depths},
        pretrained_filter_fn=_expanded,
        **kwargs,
    )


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
