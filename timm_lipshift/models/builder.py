"""Build either family through timm."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from timm.models import build_model_with_cfg, create_model, generate_default_cfgs, resolve_pretrained_cfg
from timm.models._input import get_model_input_config, update_model_args
from torch import Tensor, nn

from ..errors import InputError
from ..layers import InputFilter, LipschitzSequential, PixelNorm
from ..layers.input_filter import damping_for
from .base import CertifiedModel
from .shipped import SHIPPED, default_tag, nearest
from .value_range import as_value_range

Model = TypeVar("Model", bound=CertifiedModel)
State = dict[str, Tensor]

MODEL_FORMAT = 1
"""The version of exported models, which their `model_args` carry as `format_version`."""
_WEIGHT_SOURCES = ("state_dict", "file", "hf_hub_id", "url")
OPTIONS = ("input_filter", "skip_gains")
"""Arguments that add tensors. Fresh models have them on, and stored ones only if they say so."""
FILTER_KEY = "stem.filter.damping"


def default_cfg(first_conv: str, pool_size: tuple[int, int]) -> dict[str, Any]:
    """With these, timm's own transform yields the [0, 1] pixels that radii are stated in."""
    return {
        "input_size": (3, 32, 32),
        "pool_size": pool_size,
        "num_classes": 10,
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "interpolation": "bilinear",
        "mean": (0.0, 0.0, 0.0),
        "std": (1.0, 1.0, 1.0),
        "first_conv": first_conv,
        "classifier": "head.fc",
        "license": "apache-2.0",
    }


def variant_cfgs(variants: Sequence[str], first_conv: str, pool_size: tuple[int, int]) -> Any:
    """Give each variant its shipped tags, the default first, and the tag `untrained`."""
    base = default_cfg(first_conv, pool_size)
    shipped: dict[str, Any] = {
        name: base | entry.pretrained_cfg()
        for name, entry in SHIPPED.items()
        if name.partition(".")[0] in variants
    }
    return generate_default_cfgs(shipped | {f"{variant}.untrained": base for variant in variants})


def build(
    cls: type[Model],
    variant: str,
    pretrained: bool,
    shape: dict[str, Any],
    expand: Callable[[State, Model], State] | None = None,
    /,
    **kwargs: Any,
) -> Model:
    """Build a variant of this `shape`. A shipped tag's arguments, and then the caller's, override it.

    `expand` turns the tensors of a file into the model's, where those differ.
    """
    if "format_version" in kwargs:  # an export names each option that it has
        shape = {key: value for key, value in shape.items() if key not in OPTIONS}
    version = kwargs.pop("format_version", MODEL_FORMAT)
    if version != MODEL_FORMAT:
        raise InputError(f"This model was exported in format {version!r}; upgrade timm-lipshift to load it")
    tag, overlay = kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay") or {}
    by_name = tag is None or isinstance(tag, str)
    has_own_weights = any(overlay.get(key) for key in _WEIGHT_SOURCES)
    if pretrained and by_name and not has_own_weights:
        name = f"{variant}.{tag or default_tag(variant)}"
        if namespace := os.environ.get("LIPSHIFT_HUB_NAMESPACE"):
            own = {key: value for key, value in kwargs.items() if key != "pretrained_cfg"}
            return cast(Model, create_model(f"hf-hub:{namespace}/{name}", pretrained=True, **own))
        if name not in SHIPPED:
            raise _no_weights(name if tag else variant, variant)
    if by_name and not tag and not pretrained:  # random weights have no class names
        kwargs["pretrained_cfg"] = "untrained"
    cfg = resolve_pretrained_cfg(variant, kwargs.get("pretrained_cfg"), overlay)
    if pretrained and not (cfg.has_weights or cfg.state_dict):
        raise _no_weights(variant, variant)
    shipped = SHIPPED.get(f"{variant}.{cfg.tag}") if by_name else None
    if shipped and (tag or not has_own_weights):  # own weights may hold options that the default tag lacks
        shape = {key: value for key, value in shape.items() if key not in OPTIONS} | shipped.arguments
    kwargs = {**shape, "pretrained_filter_fn": partial(_loaded, expand), **kwargs}
    kwargs.setdefault("img_size", tuple(cfg.input_size[1:]))
    value_range = as_value_range(kwargs.pop("value_range", None))
    levels = tuple(range(len(kwargs["depths"])))
    feature_cfg = {"out_indices": levels, "flatten_sequential": True}
    model = build_model_with_cfg(cls, variant, pretrained, feature_cfg=feature_cfg, **kwargs)
    model.value_range = value_range
    fit_pretrained_cfg(model)
    return model


def _loaded(expand: Callable[[State, Any], State] | None, state: State, model: CertifiedModel) -> State:
    """timm's checkpoint filter. It adapts the first convolution to `in_chans`, and this the input filter."""
    state = expand(state, model) if expand else state
    if FILTER_KEY in state:
        state = state | {FILTER_KEY: damping_for(state[FILTER_KEY], model.in_chans)}
    return state


def stem_of(std: float, input_filter: InputFilter | None, **later: nn.Module) -> LipschitzSequential:
    first = {"pixels": PixelNorm(std)} | ({"filter": input_filter} if input_filter else {})
    return LipschitzSequential(OrderedDict[str, nn.Module](**first, **later))


def fill_filter(model: CertifiedModel, state: State, prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`: stages that were trained without a filter get the identity."""
    if any(key.startswith(f"{prefix}stages.") for key in state):
        state.setdefault(prefix + FILTER_KEY, torch.zeros_like(model.get_buffer(FILTER_KEY), device="cpu"))


def record_shape(model: CertifiedModel, arguments: Mapping[str, Any]) -> None:
    """An export spells out its whole shape, so that it loads the same if a variant's defaults change."""
    # Stored rules for abstaining hash the shape, so an option that is off must not add a key.
    shape = {name: arguments[name] for name in model.shape_arguments if arguments[name] is not False}
    update_model_args(model, **shape, img_size=model.img_size)


def fit_pretrained_cfg(model: nn.Module) -> None:
    """timm leaves it describing the source's input, but makes this model's transform from it."""
    cfg = cast(dict[str, Any], model.pretrained_cfg)
    own = isinstance(model, CertifiedModel) and (model.in_chans, *model.img_size)
    channels, *sides = size = own or get_model_input_config(model)["input_size"]
    for key in ("mean", "std"):
        if len(cfg[key]) != channels:
            cfg[key] = (sum(cfg[key]) / len(cfg[key]),) * channels
    cfg["input_size"] = size
    if isinstance(model, CertifiedModel):
        reduction = cast(int, model.feature_info[-1]["reduction"])
        cfg["pool_size"] = tuple(math.ceil(side / reduction) for side in sides)


def _no_weights(name: str, variant: str) -> InputError:
    return InputError(
        f"No pretrained weights exist for {name}. The nearest that has some is {nearest(name)}. All: "
        f"{', '.join(SHIPPED)}. Train your own with `lipshift train --config {variant}`"
    )


def require_counts(name: str, values: Sequence[int], least: int) -> None:
    whole = isinstance(values, Sequence) and all(type(value) is int and value >= least for value in values)
    if not (whole and values):
        raise InputError(f"{name} must be whole numbers, each at least {least}; got {values!r}")


def require_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise InputError(f"{name} must be at least 0 and below 1; got {rate!r}")
