"""Open a model by any of the names that users give it, and identify its weights."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch

from ..errors import InputError
from ..proof import Certifiable
from .base import CertifiedModel
from .builder import OPTIONS
from .registry import IMPORT_HINT, is_ours, is_users


def open_model(source: str | Path, **arguments: Any) -> CertifiedModel:
    """Load a timm name, `hf-hub:REPO`, an exported folder or a run's folder, in eval mode."""
    name = timm_name(source)
    try:
        model = timm.create_model(name, pretrained=True, **arguments)
    except InputError:
        raise
    except Exception as error:  # timm, the Hub client and safetensors each raise their own kinds
        reason = " ".join(str(error).split())
        hint = f". {IMPORT_HINT}" if reason.startswith("Unknown model") else ""
        raise InputError(f"Cannot load the model {source}: {reason}{hint}") from error
    if not isinstance(model, CertifiedModel):
        raise InputError(f"{source} is a {type(model).__name__}, which has no proven bound")
    return model.eval()


def timm_name(source: str | Path) -> str:
    """Give the name that `timm.create_model` knows a source by. Folders become absolute."""
    name = str(source)
    if isinstance(source, str) and name.startswith(("hf-hub:", "hf_hub:")):
        return name
    if isinstance(source, str) and is_ours(name.partition(".")[0]):
        return name
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    for candidate in (folder, folder / "model"):
        if (candidate / "config.json").is_file():
            return f"local-dir:{candidate.absolute()}"
    if isinstance(source, str) and is_users(name.partition(".")[0]):
        return name
    shipped = ", ".join(timm.list_pretrained("lipshift*"))
    raise InputError(
        f"{name!r} is not a model: give a folder with a config.json, hf-hub:REPO, or one of {shipped}"
    )


def class_count(model: Certifiable) -> int:
    """Count the classes that a label can name. One logit tells two apart."""
    return 2 if model.num_classes == 1 else model.num_classes


def class_names(model: Certifiable) -> tuple[str, ...]:
    """Give the names that the model was trained with, else its class numbers."""
    cfg = getattr(model, "pretrained_cfg", {})
    names = cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(len(names))]
    count = class_count(model)
    return tuple(map(str, names if names and len(names) == count else range(count)))


def shape_of(model: Certifiable) -> dict[str, Any]:
    """Give the arguments that, with the weights, fix what a model of either family computes."""
    recorded = getattr(model, "_model_args", {})
    # An option that is off is the same as one that was never named.
    names = [name for name in model.shape_arguments if name not in OPTIONS or recorded.get(name)]
    shape = {name: recorded[name] for name in names if name in recorded}
    if isinstance(model, CertifiedModel) and model.head.pool_type == "max":
        shape["global_pool"] = "max"
    return json.loads(json.dumps(shape))


def weights_digest(model: torch.nn.Module) -> str:
    """Give the SHA-256 of the weights as loaded, so that it does not depend on how a file stored them."""
    return tensors_digest(model.state_dict())


def tensors_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
