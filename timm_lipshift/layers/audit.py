"""Refuse modules that might compute something other than what their bound describes."""

import inspect
from collections.abc import Iterator

import torch
from timm.layers import DropPath
from torch import nn

from ..errors import CertificationError

IDENTITIES_AT_INFERENCE = (nn.Identity, nn.Dropout, DropPath)
_BOOKKEEPING = frozenset(vars(nn.Module()))

# Each trusted class, with the methods that it had when it was registered.
_METHODS: dict[type, dict[str, object]] = {}


def register(cls: type[nn.Module]) -> None:
    own = (name for base in cls.__mro__ if base not in (nn.Module, nn.Sequential) for name in vars(base))
    names = {"forward", *(name for name in own if not name.startswith("__"))}
    _METHODS[cls] = {name: getattr(cls, name) for name in names if inspect.isfunction(getattr(cls, name))}


for _known in (*IDENTITIES_AT_INFERENCE, nn.Sequential):
    register(_known)


def audit(module: nn.Module, name: str) -> None:
    """Raise `CertificationError`, naming the culprit, unless every part of a module is what it seems."""
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise CertificationError("Cannot certify while a global forward hook is registered; remove it first")
    for path, part in module.named_modules(prefix=name):
        for reason in _objections(part):
            raise CertificationError(f"Cannot certify '{path or 'model'}' ({type(part).__name__}): {reason}")


def _objections(module: nn.Module) -> Iterator[str]:
    cls = type(module)
    if cls not in _METHODS:
        yield "it has no known Lipschitz bound"
    for key, method in _METHODS[cls].items():
        if getattr(cls, key) is not method:
            yield f"its class's '{key}' was replaced"
    if module._forward_hooks or module._forward_pre_hooks:
        yield "it has a forward hook, which could change its output; remove the hook first"
    for key, value in vars(module).items():
        overrides = callable(value) and hasattr(cls, key) and not _is_own_method(module, key)
        if overrides or isinstance(value, nn.Module):  # an unregistered module would escape this audit
            yield f"its '{key}' was wrapped or replaced, as compiling and accelerate do; load a fresh copy"
    for key, value in settings_of(module).items():
        if any(isinstance(item, nn.Module) for item in contents(value)):
            yield f"its '{key}' holds unregistered modules; put them in a LipschitzSequential"
    for key, tensor in tensors_of(module).items():
        if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
            yield f"its '{key}' is not a plain dense tensor"
        if tensor.is_meta:
            yield "its weights are on the meta device, and have no values"


def _is_own_method(module: nn.Module, key: str) -> bool:
    """Unwrapping leaves the original method behind as an attribute."""
    value = vars(module)[key]
    own = getattr(type(module), key, None)
    return inspect.ismethod(value) and value.__self__ is module and value.__func__ is own


def settings_of(module: nn.Module) -> dict[str, object]:
    """List a module's own attributes, other than tensors, its methods and what every module has."""
    return {
        key: value
        for key, value in vars(module).items()
        if key not in _BOOKKEEPING and not isinstance(value, torch.Tensor) and not _is_own_method(module, key)
    }


def contents(value: object) -> Iterator[object]:
    """Look through tuples, lists, sets and dictionaries."""
    if isinstance(value, tuple | list | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from contents(item)
    else:
        yield value


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """List a module's own tensors, also those that were assigned without being registered."""
    held = {**module._parameters, **module._buffers, **vars(module)}
    return {key: value for key, value in held.items() if isinstance(value, torch.Tensor)}
