"""Open a network from a `torch.export` file, or from a function that the user names."""

import re
import sys
from importlib import import_module
from pathlib import Path

from ..errors import InputError
from ..models import open_model, timm_name
from ..proof import Certifiable
from .exported import ExportedNetwork
from .model import CertifiableNetwork

FROM_CODE = "function "
"""How a certificate starts the source of a model that a function made. Nothing opens such a source."""

_FUNCTION = re.compile(r"(?!hf_hub:)(?P<module>[^\W\d]\w*(\.\w+)*):(?P<function>\w+)")


def open_stored(source: str | Path) -> tuple[Certifiable, str]:
    """Give the model at any source that is only data, and a name for it that holds in any folder."""
    if str(source).startswith(FROM_CODE):
        raise InputError(
            f"This model was made by the {source}, and a certificate never runs code. "
            "If you trust that code, name it yourself with --model"
        )
    path = Path(source).expanduser()
    if path.suffix != ".pt2" or path.is_dir() or str(source).startswith(("hf-hub:", "hf_hub:")):
        return open_model(source), timm_name(source)
    net = ExportedNetwork(path)
    model = CertifiableNetwork(net, net.input_size, classes=net.classes)
    model.source = str(path.absolute())
    return model.frozen(), model.source


def proven_stepwise(model: str | Path | Certifiable) -> str | Path | Certifiable:
    """Give a wrapped network as release 0.3 recorded and proved it, and any other model as it is."""
    opened = open_stored(model)[0] if isinstance(model, str | Path) else model
    return opened._as_stepwise() if isinstance(opened, CertifiableNetwork) else model


def named_by_user(name: str) -> str | Certifiable:
    """Give the model that `module:function` makes, and any other name back. Never pass it a file's words."""
    if not (match := _FUNCTION.fullmatch(name)) or Path(name).exists():
        return name
    here = str(Path.cwd())
    sys.path.insert(0, here)  # as `python -m` does
    try:
        model = getattr(import_module(match["module"]), match["function"])()
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"Cannot get a model from {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(here)
    if not isinstance(model, Certifiable):
        raise InputError(f"{name} gives a {type(model).__name__}. Return timm_lipshift.certifiable(net, ...)")
    if isinstance(model, CertifiableNetwork):
        model.source = FROM_CODE + name
    return model
