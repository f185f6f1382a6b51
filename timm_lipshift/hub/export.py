"""Write a model as safetensors and a config, and load it back through timm."""

import json
import shutil
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import timm
import torch
from timm.layers import DropPath
from timm.models import resolve_pretrained_cfg
from timm.models._hub import save_for_hf
from torch import nn

from ..atomic import atomic_write
from ..audit.abstention import CONFIG_KEY, Abstention
from ..errors import InputError
from ..models import CertifiedModel, weights_digest
from ..models.builder import MODEL_FORMAT, default_cfg, fit_pretrained_cfg
from ..models.identity import architecture_of
from ..models.registry import is_ours, is_users, sketch_of
from ..models.value_range import as_value_range

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_ALTERNATIVE = (
    "Save its state_dict, or register a function that builds it with timm's register_model "
    "and build_model_with_cfg"
)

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
# timm's defaults would crop the images, and leave the head's size fixed.
_USERS_CFG = {
    key: default_cfg("", (1, 1))[key] for key in ("crop_pct", "crop_mode", "interpolation", "classifier")
}


def export_model(model: CertifiedModel, folder: str | Path, classes: Sequence[str] | None = None) -> None:
    """Write a model that timm knows so that `local-dir:FOLDER` loads it. No bound is stored.

    Only the names in `classes` are written, since training may have outdated those that the model was loaded
    with. To keep them, pass `class_names(model)`.
    """
    architecture = architecture_of(model) if isinstance(model, CertifiedModel) else None
    if architecture is None:
        raise InputError(f"timm cannot build a {type(model).__name__} again. {_ALTERNATIVE}")
    if classes is not None and len(classes) != model.num_classes:
        raise InputError(f"The model has {model.num_classes} classes, but {len(classes)} names were given")
    plain = deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    cfg = getattr(plain, "pretrained_cfg", None) or resolve_pretrained_cfg(architecture).to_dict()
    plain.pretrained_cfg = {key: value for key, value in cfg.items() if key in _LASTING_KEYS}
    plain.pretrained_cfg.update(mean=(0.0,), std=(1.0,))
    if is_users(architecture):
        plain.pretrained_cfg.update(_USERS_CFG)
    fit_pretrained_cfg(plain)
    with (
        atomic_write(Path(folder, CONFIG_FILE)) as config_draft,
        atomic_write(Path(folder, WEIGHTS_FILE)) as draft,
    ):
        save_for_hf(
            plain,
            str(draft.parent),
            model_config={"label_names": list(classes)} if classes else None,
            model_args={"format_version": MODEL_FORMAT} if is_ours(architecture) else None,
            safe_serialization=True,
        )
        config = read_config(draft.parent)
        # The config holds the class count already, and transformers fails on a second among the arguments.
        config.setdefault("model_args", {}).pop("num_classes", None)
        config["model_args"].pop("value_range", None)  # the attribute may have changed since it was built
        if is_users(architecture) and config["model_args"].get("global_pool") == "avg":
            del config["model_args"]["global_pool"]  # timm adds it, and a user's class need not take it
        if model.value_range is not None:
            config["model_args"]["value_range"] = as_value_range(model.value_range)
        write_config(config_draft.parent, config)
        _check_rebuilds(plain, architecture, config_draft.parent)
        if is_users(architecture):
            _check_loads(plain, config_draft.parent, draft)


def _check_rebuilds(model: CertifiedModel, architecture: str, folder: Path) -> None:
    """A config holds only arguments, so a layer that was changed by hand would load as it was before."""
    rebuilt = sketch_of(f"local-dir:{folder}", architecture)
    if as_value_range(rebuilt.value_range) != as_value_range(model.value_range):
        raise InputError(
            f"The export would lose its value_range: {architecture} must take and keep that argument"
        )
    for own, other in zip_longest(_layout(model), _layout(rebuilt)):
        if own != other:
            raise InputError(
                f"The export would load as another network: {(own or other)[0] or 'the model'!r} is not as "
                f"the model's arguments build it. {_ALTERNATIVE}"
            )


def _check_loads(model: CertifiedModel, folder: Path, weights: Path) -> None:
    """A user's function may ignore `pretrained`, and then would quietly give random weights."""
    with TemporaryDirectory() as whole, torch.random.fork_rng([]):
        for file in (folder / CONFIG_FILE, weights):
            shutil.copy(file, whole)
        if weights_digest(load_model(whole)) != weights_digest(model):
            raise InputError(
                "The export would load with other weights. The function that is registered with timm must "
                "pass `pretrained` and its other arguments to build_model_with_cfg"
            )


def _layout(model: nn.Module) -> Iterator[tuple[str, object]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, nn.Identity | nn.Dropout | DropPath):  # these do nothing at inference
            yield name, (type(module), module.extra_repr())
    yield from ((name, tensor.shape) for name, tensor in model.state_dict().items())


def store_abstention(folder: str | Path, rule: Abstention) -> None:
    """Keep a rule with the exported model that it was chosen for, in place of any earlier one."""
    config = {**read_config(folder), CONFIG_KEY: rule.model_dump()}
    with atomic_write(Path(folder, CONFIG_FILE)) as draft:
        write_config(draft.parent, config)


def load_model(folder: str | Path) -> CertifiedModel:
    return cast(CertifiedModel, timm.create_model(f"local-dir:{folder}", pretrained=True).eval())


def read_config(folder: str | Path) -> dict[str, Any]:
    return json.loads((Path(folder) / CONFIG_FILE).read_text(encoding="utf-8"))


def write_config(folder: str | Path, config: dict[str, Any]) -> None:
    (Path(folder) / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
