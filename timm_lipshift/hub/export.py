"""Write a model as safetensors and a config, and load it back through timm."""

import json
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import timm
import torch
from timm.models._hub import save_for_hf

from ..errors import InputError
from ..models import CertifiedModel
from ..models.builder import MODEL_FORMAT
from ..models.value_range import as_value_range

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

# The rest of a `pretrained_cfg` is about the checkpoint that the model started from: its place, its labels.
_LASTING_KEYS = (
    "architecture",
    "input_size",
    "interpolation",
    "crop_pct",
    "crop_mode",
    "pool_size",
    "first_conv",
    "classifier",
    "license",
)


def export_model(model: CertifiedModel, folder: str | Path, classes: Sequence[str] | None = None) -> None:
    """Write a model from `timm.create_model` so that `local-dir:FOLDER` loads it. No bound is stored.

    Only the names in `classes` are written, since training may have outdated those that the model was loaded
    with. To keep them, pass `class_names(model)`.
    """
    if classes is not None and len(classes) != model.num_classes:
        raise InputError(f"The model has {model.num_classes} classes, but {len(classes)} names were given")
    plain = deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    channels = model.in_chans
    plain.pretrained_cfg = {key: value for key, value in plain.pretrained_cfg.items() if key in _LASTING_KEYS}
    plain.pretrained_cfg.update(mean=(0.0,) * channels, std=(1.0,) * channels)
    save_for_hf(
        plain,
        str(folder),
        model_config={"label_names": list(classes)} if classes else None,
        model_args={"format_version": MODEL_FORMAT},
        data_config={"input_size": (channels, *model.img_size)},
        safe_serialization=True,
    )
    config = read_config(folder)
    # The config holds the class count already, and transformers fails on a second one among the arguments.
    config["model_args"].pop("num_classes", None)
    config["model_args"].pop("value_range", None)  # the attribute may have changed since it was built
    if model.value_range is not None:
        config["model_args"]["value_range"] = as_value_range(model.value_range)
    write_config(folder, config)


def load_model(folder: str | Path) -> CertifiedModel:
    return cast(CertifiedModel, timm.create_model(f"local-dir:{folder}", pretrained=True).eval())


def read_config(folder: str | Path) -> dict[str, Any]:
    return json.loads((Path(folder) / CONFIG_FILE).read_text(encoding="utf-8"))


def write_config(folder: str | Path, config: dict[str, Any]) -> None:
    (Path(folder) / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
