"""Write a model as safetensors and a config, and load it back through timm."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import cast

import timm
import torch
from timm.models._hub import save_for_hf

from ..errors import InputError
from ..models import CertifiedModel
from ..models.builder import MODEL_FORMAT


def export_model(model: CertifiedModel, folder: str | Path, classes: Sequence[str] | None = None) -> None:
    """Write a model from `timm.create_model` so that `local-dir:FOLDER` loads it. No bound is stored."""
    if classes is not None and len(classes) != model.num_classes:
        raise InputError(f"The model has {model.num_classes} classes, but {len(classes)} names were given")
    plain = deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    channels = model.in_chans
    plain.pretrained_cfg.update(mean=(0.0,) * channels, std=(1.0,) * channels, tag=None)
    # The config holds the class count already, and transformers fails on a second one among the arguments.
    plain._model_args.pop("num_classes", None)
    save_for_hf(
        plain,
        str(folder),
        model_config={"label_names": list(classes)} if classes else None,
        model_args={"format_version": MODEL_FORMAT},
        data_config={"input_size": (channels, *model.img_size)},
        safe_serialization=True,
    )


def load_model(folder: str | Path) -> CertifiedModel:
    return cast(CertifiedModel, timm.create_model(f"local-dir:{folder}", pretrained=True).eval())
