"""LipShiFTv2: every layer preserves norm, so the bound stays near 1 and gradients do not fade.

Orthogonality is what training aims for. The proof never assumes it. `docs/models.md` credits the ideas.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from timm.models import register_model
from torch import nn

from ..errors import InputError
from ..layers import (
    BatchCenter,
    InputFilter,
    LipschitzSequential,
    NormalizedHead,
    PatchConv,
    Shift,
    provable,
)
from ..layers.conv import identity_
from .activations import Factory, resolve_activation
from .base import CertifiedModel
from .builder import build, fill_filter, record_shape, require_counts, require_rates, stem_of, variant_cfgs


def _unit(conv: PatchConv, act_layer: Factory, shift: Shift | None = None) -> LipschitzSequential:
    center = BatchCenter(len(conv.weight), device=conv.weight.device, dtype=conv.weight.dtype)
    layers = {"shift": shift, "conv": conv, "center": center, "act": act_layer()}
    return LipschitzSequential(OrderedDict((name, layer) for name, layer in layers.items() if layer))


def _block(width: int, act_layer: Factory, shift: Shift, **factory: Any) -> LipschitzSequential:
    conv = PatchConv(width, width, **factory)
    identity_(conv.weight)
    return _unit(conv, act_layer, shift)


@provable
class LipShiFTv2(CertifiedModel):
    """Stages that each merge patches with orthonormal rows, then run blocks of shift, rotate, centre, fold.

    Args:
        global_pool: "avg", or "max", which keeps a small mark that a mean would hide.
        widths: Channels in each stage.
        depths: Blocks in each stage.
        patch_size: Side of the first stage's patches. Later stages merge 2x2.
        activation: "abs" folds half the channels; "maxmin" sorts pairs. timm's names for ordinary
            activations, such as "relu", work too, but those do not preserve norm.
        shift_divisions: One in so many channels moves in each direction.
        drop_rate: Dropout on the pixels.
        drop_path_rate: Must be 0: no block has a skip connection to fall back on.
        activate_merges: Centre and activate after every merge, also where a block follows.
        zero_edges: A shift fills the edge with zeros, and not with what left the other side.
        input_filter: Begin with an `InputFilter`.
        act_layer: Takes the place of `activation`, as in timm: a name, or a class such as `nn.ReLU`.
            The class of your own `LipschitzLayer` will do.
    """

    shape_arguments = (
        *("widths", "depths", "patch_size", "activation", "shift_divisions"),
        *("activate_merges", "zero_edges", "input_filter"),
    )

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 10,
        global_pool: str = "avg",
        img_size: int | Sequence[int] = 32,
        widths: Sequence[int] = (64, 160, 256, 256),
        depths: Sequence[int] = (2, 2, 0, 1),
        patch_size: int = 4,
        activation: str = "abs",
        shift_divisions: int = 32,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        activate_merges: bool = False,
        zero_edges: bool = False,
        input_filter: bool = False,
        act_layer: str | Factory | None = None,
    ) -> None:
        require_counts("depths", depths, 0)
        require_counts("widths", widths, 2)
        require_counts("in_chans and patch_size", (in_chans, patch_size), 1)
        require_rates(drop_rate=drop_rate)
        if len(widths) != len(depths):
            raise InputError(
                f"widths and depths must each give one number a stage; got {widths} and {depths}"
            )
        activation, act_layer = resolve_activation(activation if act_layer is None else act_layer)
        if activation == "maxmin" and any(width % 2 for width in widths):
            raise InputError(f"widths must be even, since MaxMin sorts pairs; got {widths}")
        if drop_path_rate:
            raise InputError("drop_path_rate must be 0: LipShiFTv2 has no residual branches to drop")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        stages = []
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            merge = (
                PatchConv(widths[index - 1], width, 2, **factory)
                if index
                else PatchConv(in_chans, width, patch_size, **factory)
            )
            # An activation gains nothing just before a shift, but the last stage is too small to shift.
            is_linear = depth > 0 and index + 1 < len(widths) and not activate_merges
            opening = (
                LipschitzSequential(OrderedDict[str, nn.Module](conv=merge))
                if is_linear
                else _unit(merge, act_layer)
            )
            shifts = (Shift(shift_divisions, circular=not zero_edges) for _ in range(depth))
            blocks = (_block(width, act_layer, shift, **factory) for shift in shifts)
            stages.append(LipschitzSequential(opening, *blocks))
        super().__init__(
            stem_of(
                1.0, InputFilter(in_chans, **factory) if input_filter else None, drop=nn.Dropout(drop_rate)
            ),
            stages,
            NormalizedHead(widths[-1], num_classes, global_pool, center=False, **factory),
            widths=widths,
            first_reduction=patch_size,
            in_chans=in_chans,
            num_classes=num_classes,
            img_size=img_size,
        )
        self.activation = activation
        record_shape(self, locals())
        if input_filter:
            self.register_load_state_dict_pre_hook(fill_filter)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_model_args":  # timm's record of the arguments, for an export, which cannot hold a class
            value = {key: item for key, item in value.items() if key != "act_layer"}
            value["activation"] = self.activation
        super().__setattr__(name, value)


def _create(variant: str, pretrained: bool, shape: dict[str, Any], /, **kwargs: Any) -> LipShiFTv2:
    return build(LipShiFTv2, variant, pretrained, shape | {"input_filter": True}, **kwargs)


default_cfgs = variant_cfgs(
    [f"lipshiftv2_{size}" for size in ("pico", "nano", "tiny", "photo", "small", "base")],
    "stages.0.0.conv",
    pool_size=(1, 1),
)


@register_model
def lipshiftv2_pico(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    shape = {"widths": (64, 160, 256, 256), "depths": (2, 2, 0, 1)}
    return _create("lipshiftv2_pico", pretrained, shape, **kwargs)


@register_model
def lipshiftv2_nano(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    shape = {"widths": (96, 224, 320, 384), "depths": (3, 4, 1, 1)}
    return _create("lipshiftv2_nano", pretrained, shape, **kwargs)


@register_model
def lipshiftv2_tiny(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    shape = {"widths": (48, 128, 256, 384, 384), "depths": (2, 4, 4, 1, 1)}
    return _create("lipshiftv2_tiny", pretrained, shape | {"patch_size": 2, "shift_divisions": 16}, **kwargs)


@register_model
def lipshiftv2_photo(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    """It ends in a mean over a map, and so fine-tunes at any size."""
    shape = {"widths": (8, 32, 128, 448), "depths": (0, 0, 3, 3), "patch_size": 2, "shift_divisions": 16}
    shape |= {"activation": "maxmin", "activate_merges": True, "zero_edges": True}
    return _create("lipshiftv2_photo", pretrained, shape, **kwargs)


@register_model
def lipshiftv2_small(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    shape = {"widths": (192, 384, 512, 512), "depths": (6, 6, 2, 2)}
    return _create("lipshiftv2_small", pretrained, shape, **kwargs)


@register_model
def lipshiftv2_base(pretrained: bool = False, **kwargs: Any) -> LipShiFTv2:
    shape = {"widths": (384, 768, 1024, 1024), "depths": (8, 8, 2, 2)}
    return _create("lipshiftv2_base", pretrained, shape, **kwargs)
