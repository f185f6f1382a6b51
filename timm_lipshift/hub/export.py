"""Write a model as safetensors and a config, and load it back through timm."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

import timm
import torch
from safetensors import SafetensorError
from timm.layers import DropPath
from timm.models import resolve_pretrained_cfg
from timm.models._hub import save_for_hf
from torch import nn

from ..audit.rules import Abstention, Coverage, Rules, stored_rules
from ..audit.seen import SEEN_FILE, Seen, seen_by
from ..errors import InputError
from ..models import CertifiedModel, class_names, weights_digest
from ..models.builder import MODEL_FORMAT, default_cfg, fit_pretrained_cfg
from ..models.identity import architecture_of, as_loaded, source_of
from ..models.loading import class_count
from ..models.registry import empty_model, is_ours, is_users
from ..models.value_range import as_value_range
from ..proof import Certifiable
from ..utils.atomic import atomic_folder, atomic_write, is_unfinished

_log = logging.getLogger(__name__)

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


def export_model(
    model: Certifiable,
    folder: str | Path,
    classes: Sequence[str] | None = None,
    *,
    rules: Rules | None = None,
    seen: Seen | None = None,
) -> None:
    """Write a model that timm knows so that `local-dir:FOLDER` loads it. No bound is stored.

    A loaded model keeps its class names and its calibrated rules while its weights are unchanged, since
    training may outdate them. It always keeps the fingerprints of the images that it saw. `classes`, `rules`
    and `seen` take their place. The folder appears whole, and replaces only an export of this package.
    """
    if not isinstance(model, CertifiedModel) or not (architecture := architecture_of(model)):
        raise InputError(f"timm cannot build a {type(model).__name__} again. {_ALTERNATIVE}")
    if classes is not None and len(classes) != class_count(model):
        raise InputError(f"The model has {class_count(model)} classes, but {len(classes)} names were given")
    folder = Path(folder)
    _require_replaceable(folder, architecture)
    classes, seen = _lasting_names(model) if classes is None else classes, seen or seen_by(model)
    plain = deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    cfg = getattr(plain, "pretrained_cfg", None) or resolve_pretrained_cfg(architecture).to_dict()
    plain.pretrained_cfg = {key: value for key, value in cfg.items() if key in _LASTING_KEYS}
    plain.pretrained_cfg.update(mean=(0.0,), std=(1.0,))
    if is_users(architecture):
        plain.pretrained_cfg.update(_USERS_CFG)
    fit_pretrained_cfg(plain)
    with atomic_folder(folder, CONFIG_FILE, (WEIGHTS_FILE, SEEN_FILE)) as draft:
        try:
            save_for_hf(
                plain,
                str(draft),
                model_config={"label_names": list(classes)} if classes else None,
                model_args={"format_version": MODEL_FORMAT} if is_ours(architecture) else None,
                safe_serialization=True,
            )
        except SafetensorError as error:
            raise OSError(f"Could not write {folder}: {error}") from None
        config = read_config(draft)
        # The config holds the class count already, and transformers fails on a second among the arguments.
        config.setdefault("model_args", {}).pop("num_classes", None)
        config["model_args"].pop("value_range", None)  # the attribute may have changed since it was built
        if is_users(architecture) and config["model_args"].get("global_pool") == "avg":
            del config["model_args"]["global_pool"]  # timm adds it, and a user's class need not take it
        if model.value_range is not None:
            config["model_args"]["value_range"] = as_value_range(model.value_range)
        plain.pretrained_cfg["label_names"] = classes
        config |= _lasting_rules(plain, f"local-dir:{folder}", source_of(model)) | (rules or Rules()).dump()
        write_config(draft, config)
        if seen:
            seen.write(draft / SEEN_FILE, weights_digest(plain))
        _check_rebuilds(plain, architecture, draft)
        if is_users(architecture):
            _check_loads(plain, draft)


def _require_replaceable(folder: Path, architecture: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file and not a folder")
    if is_unfinished(folder) or not any((folder / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE)):
        return
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        found = str(read_config(folder)["architecture"])
        if found == architecture or is_ours(found):
            return
    raise InputError(
        f"{folder} holds another kind of model, which an export would replace. Choose another folder"
    )


def _lasting_names(model: CertifiedModel) -> Sequence[str] | None:
    if not getattr(model, "pretrained_cfg", {}).get("label_names"):
        return None
    if (again := as_loaded(model)) and weights_digest(again) == weights_digest(model):
        return class_names(model)
    _log.warning(
        "The export has no class names, since these are not the weights that its source holds. "
        "If they still apply, pass classes=class_names(model)"
    )
    return None


def _lasting_rules(exported: CertifiedModel, *sources: str | None) -> dict[str, Any]:
    """Give the stored rules that were chosen for this very model. A later source's come first."""
    found: dict[str, Any] = {}
    for source in filter(None, sources):
        with suppress(OSError, ValueError):
            found |= stored_rules(source, exported, on_error=lambda _: None).dump()
    return found


def _check_rebuilds(model: CertifiedModel, architecture: str, folder: Path) -> None:
    """A config holds only arguments, so a layer that was changed by hand would load as it was before."""
    rebuilt = empty_model(f"local-dir:{folder}", architecture)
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


def _check_loads(model: CertifiedModel, folder: Path) -> None:
    """A user's function may ignore `pretrained`, and then would quietly give random weights."""
    with torch.random.fork_rng([]):
        if weights_digest(load_model(folder)) != weights_digest(model):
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
    store_rules(folder, Rules(abstention=rule))


def store_coverage(folder: str | Path, rule: Coverage) -> None:
    """Do the same for a rule that lists candidates."""
    store_rules(folder, Rules(coverage=rule))


def store_rules(folder: str | Path, rules: Rules) -> None:
    config = read_config(folder) | rules.dump()
    with atomic_write(Path(folder, CONFIG_FILE)) as draft:
        write_config(draft.parent, config)


def load_model(folder: str | Path) -> CertifiedModel:
    return cast(CertifiedModel, timm.create_model(f"local-dir:{folder}", pretrained=True).eval())


def read_config(folder: str | Path) -> dict[str, Any]:
    return json.loads((Path(folder) / CONFIG_FILE).read_text(encoding="utf-8"))


def write_config(folder: str | Path, config: dict[str, Any]) -> None:
    (Path(folder) / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
