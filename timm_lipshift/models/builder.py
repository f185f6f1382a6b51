"""Build either family through timm."""

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

from timm.models import build_model_with_cfg, resolve_pretrained_cfg
from timm.models._input import update_model_args

from ..errors import InputError
from .base import CertifiedModel

Model = TypeVar("Model", bound=CertifiedModel)

MODEL_FORMAT = 1
"""The version of exported models, which their `model_args` carry as `format_version`."""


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


def build(cls: type[Model], variant: str, pretrained: bool, **kwargs: Any) -> Model:
    version = kwargs.pop("format_version", MODEL_FORMAT)
    if version != MODEL_FORMAT:
        raise InputError(f"This model was exported in format {version!r}; upgrade timm-lipshift to load it")
    cfg = resolve_pretrained_cfg(variant, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay"))
    if pretrained and not (cfg.has_weights or cfg.state_dict):
        raise InputError(
            f"No pretrained weights exist for {variant}. Train some with `lipshift train --config {variant}`"
        )
    kwargs.setdefault("img_size", tuple(cfg.input_size[1:]))
    levels = tuple(range(len(kwargs["depths"])))
    feature_cfg = {"out_indices": levels, "flatten_sequential": True}
    model = build_model_with_cfg(cls, variant, pretrained, feature_cfg=feature_cfg, **kwargs)
    # An export spells out its whole shape, so that it loads the same if a variant's defaults change.
    defaults = {name: option.default for name, option in inspect.signature(cls).parameters.items()}
    update_model_args(model, **{name: kwargs.get(name, defaults[name]) for name in cls.shape_arguments})
    return model


def require_counts(name: str, values: Sequence[int], least: int) -> None:
    whole = isinstance(values, Sequence) and all(type(value) is int and value >= least for value in values)
    if not (whole and values):
        raise InputError(f"{name} must be whole numbers, each at least {least}; got {values!r}")


def require_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise InputError(f"{name} must be at least 0 and below 1; got {rate!r}")
