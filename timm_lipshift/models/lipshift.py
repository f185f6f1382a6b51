"""LipShiFT: A Certifiably Robust Shift-based Vision Transformer (Menon, Franco and Günnemann 2025).

The paper's network, under a bound that holds. `docs/models.md` lists where it departs from the authors' code.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from timm.models import register_model
from torch import Tensor, nn

from ..errors import InputError
from ..layers import InputFilter, LipschitzSequential, NormalizedHead, provable
from ..layers.blocks import NO_FLOAT16, Block, PatchEmbed, PatchMerge, has_placed_gain
from ..layers.conv import kernels_about_to_be_loaded
from .base import CertifiedModel
from .builder import (
    State,
    build,
    fill_filter,
    record_shape,
    require_counts,
    require_rates,
    stem_of,
    variant_cfgs,
)
from .placement import compact_from, is_compact, placed
from .widening import expand_core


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
