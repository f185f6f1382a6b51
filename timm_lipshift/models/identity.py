"""Find the names that timm knows a model object by."""

from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..proof import Certifiable
from .base import CertifiedModel
from .lipshift import LipShiFT
from .lipshiftv2 import LipShiFTv2
from .loading import class_names, open_model, shape_of, weights_digest
from .shipped import SHIPPED
from .value_range import as_value_range

# Any variant can take any shape of its family.
_FAMILIES: dict[type, str] = {LipShiFT: "lipshift_t", LipShiFTv2: "lipshiftv2_pico"}


def architecture_of(model: Certifiable) -> str | None:
    """Give the name under which timm can build this model, also if it was built by hand."""
    return getattr(model, "pretrained_cfg", {}).get("architecture") or _FAMILIES.get(type(model))


def folder_of(model: Certifiable) -> Path | None:
    """Give the export that a model was loaded from."""
    cfg = getattr(model, "pretrained_cfg", {})
    return Path(cfg["file"]).absolute() if cfg.get("source") == "local-dir" and cfg.get("file") else None


def source_of(model: Certifiable) -> str | None:
    """Give the timm name that a model was loaded by. The model, or what the name loads, may have changed."""
    cfg = getattr(model, "pretrained_cfg", {})
    if folder := folder_of(model):
        return f"local-dir:{folder}"
    if cfg.get("hf_hub_id"):
        return f"hf-hub:{cfg['hf_hub_id']}"
    name = f"{cfg.get('architecture')}.{cfg.get('tag')}"
    return name if name in SHIPPED else None


def as_loaded(model: Certifiable) -> CertifiedModel | None:
    """Load a model's source again, to compare with."""
    try:
        with torch.random.fork_rng([]):
            return open_model(source) if (source := source_of(model)) else None
    except InputError:
        return None


def stored_name(model: Certifiable) -> str | None:
    """Give the timm name that a model was loaded by, if that still loads the same."""
    again = as_loaded(model)
    return source_of(model) if again and identity_of(again) == identity_of(model) else None


def identity_of(model: Certifiable) -> tuple[Any, ...]:
    """Give all that decides a model's answer for a file. Stored rules for abstaining hash it."""
    value_range = as_value_range(model.value_range)
    return weights_digest(model), shape_of(model), model.img_size, value_range, class_names(model)
