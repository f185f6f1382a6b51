"""The architectures that timm knows: ours, and those that a user's module registers under any name."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import model_entrypoint

from ..errors import InputError
from .base import CertifiedModel

IMPORT_VARIABLE = "LIPSHIFT_IMPORT"
IMPORT_HINT = (
    f"For your own architecture, import the module that registers it, or name it in {IMPORT_VARIABLE}"
)


def is_ours(name: str) -> bool:
    return _package_of(name) == __name__.partition(".")[0]


def is_users(name: str) -> bool:
    """Say whether this name, without a tag, was registered by neither timm nor this package."""
    return _package_of(name) not in (None, "timm") and not is_ours(name)


def is_architecture(name: str) -> bool:
    return is_ours(name) or is_users(name)


def architectures() -> list[str]:
    return list(filter(is_architecture, timm.list_models()))


def empty_model(name: str, architecture: str | None = None, **arguments: Any) -> CertifiedModel:
    """Build a model for its shape, and draw no random numbers. Name the `architecture` of an export."""
    if is_ours(architecture or name):
        return timm.create_model(name, **arguments, device="meta")  # type: ignore[return-value]
    with torch.random.fork_rng([]):
        return create_users(name, **arguments)


def create_users(name: str, **arguments: Any) -> CertifiedModel:
    """A user's class need not take `device`, or work on the meta device."""
    try:
        model = timm.create_model(name, **arguments)
    except TypeError as error:
        raise InputError(
            f"Cannot build {name}: {error}. Its function must pass its arguments to timm's "
            "build_model_with_cfg, and its class must take in_chans, num_classes and img_size"
        ) from error
    if not isinstance(model, CertifiedModel):
        raise InputError(f"{name} is a {type(model).__name__}, which has no proven bound")
    return model


def import_users_modules() -> None:
    """Only the environment names code to run. No export, config or certificate can."""
    for entry in filter(None, map(str.strip, os.environ.get(IMPORT_VARIABLE, "").split(","))):
        path, name = Path(entry).expanduser().resolve(), entry
        if entry.endswith(".py"):
            if not path.is_file():
                raise InputError(f"{IMPORT_VARIABLE} names {entry}, which does not exist")
            sys.path.append(str(path.parent))
            name = path.stem
        try:
            module = import_module(name)
        except (ImportError, TypeError) as error:
            raise InputError(
                f"Cannot import {entry}: {error}. {IMPORT_VARIABLE} lists modules or .py files, with commas"
            ) from error
        if entry.endswith(".py") and Path(getattr(module, "__file__", None) or "").resolve() != path:
            raise InputError(f"Cannot import {entry}: another module is called {name}. Rename the file")


def _package_of(name: str) -> str | None:
    if "." in name or not timm.is_model(name):
        return None
    return str(model_entrypoint(name).__module__).partition(".")[0]
