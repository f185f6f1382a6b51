"""Find the names that timm knows a model object by."""

from typing import Any

import torch

from ..errors import InputError
from .base import CertifiedModel
from .lipshift import LipShiFT
from .lipshiftv2 import LipShiFTv2
from .loading import class_names, open_model, shape_of, timm_name, weights_digest
from .shipped import SHIPPED
from .value_range import as_value_range

# Any variant can take any shape of its family.
_FAMILIES: dict[type, str] = {LipShiFT: "lipshift_t", LipShiFTv2: "lipshiftv2_pico"}


def architecture_of(model: CertifiedModel) -> str | None:
    """Give the name under which timm can build this model, also if it was built by hand."""
    return getattr(model, "pretrained_cfg", {}).get("architecture") or _FAMILIES.get(type(model))


def stored_name(model: CertifiedModel) -> str | None:
    """Give the shipped name or the folder that a model was loaded from, if that still loads the same."""
    cfg = getattr(model, "pretrained_cfg", {})
    name = f"{cfg.get('architecture')}.{cfg.get('tag')}"
    source = cfg.get("file") if cfg.get("source") == "local-dir" else name if name in SHIPPED else None
    try:
        with torch.random.fork_rng([]):
            is_same = source and identity_of(open_model(source)) == identity_of(model)
    except InputError:
        return None
    return timm_name(source) if source and is_same else None


def identity_of(model: CertifiedModel) -> tuple[Any, ...]:
    """Give all that decides a model's answer for a file. Stored rules for abstaining hash it."""
    value_range = as_value_range(model.value_range)
    return weights_digest(model), shape_of(model), model.img_size, value_range, class_names(model)
