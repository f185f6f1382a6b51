"""Refuse modules that might compute something other than what their bound describes."""

import inspect
from collections.abc import Iterator
from typing import TypeVar

import torch
from timm.layers import DropPath
from torch import nn

from ..errors import CertificationError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

IDENTITIES_AT_INFERENCE = (nn.Identity, nn.Dropout, DropPath)
_BOOKKEEPING = frozenset(vars(nn.Module()))
_PACKAGE = __name__.partition(".")[0]

# What lies between a call and `forward`, or between a name and its weight.
_PLUMBING = ("__call__", "_call_impl", "__getattribute__")
# What a subclass may define without changing what its parent computes.
_HARMLESS = ("extra_repr", "reset")

# Each trusted class, with the methods that it had when it was registered.
_METHODS: dict[type, dict[str, object]] = {}
# The classes of this package, with all that they held then.
_ATTRIBUTES: dict[type, dict[str, object]] = {}
_BUILT_IN: set[type] = {*IDENTITIES_AT_INFERENCE, nn.Sequential}


def provable(cls: type[ModuleT]) -> type[ModuleT]:
    """Vouch that a class's `prove` bounds its `forward` in eval mode. Subclasses do not inherit this."""
    own = (name for base in cls.__mro__ if base not in (nn.Module, nn.Sequential) for name in vars(base))
    names = {"forward", *(name for name in own if not name.startswith("__"))}
    _METHODS[cls] = {name: getattr(cls, name) for name in names if inspect.isfunction(getattr(cls, name))}
    if _is_ours(cls):
        _BUILT_IN.add(cls)
        _ATTRIBUTES.update({base: dict(vars(base)) for base in cls.__mro__ if _is_ours(base)})
    return cls


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == _PACKAGE


for _known in (*IDENTITIES_AT_INFERENCE, nn.Sequential):
    provable(_known)


def is_built_in(module: nn.Module) -> bool:
    """Such a module reads nothing but its own attributes, so they tell whether it has changed."""
    return type(module) in _BUILT_IN


def users_layers(module: nn.Module) -> tuple[str, ...]:
    """Name the classes inside a module that bring a `prove` which is not this package's."""
    classes = {type(part) for part in module.modules() if not is_built_in(part) and hasattr(part, "prove")}
    authors = {_author_of_proof(cls) for cls in classes} - _BUILT_IN
    return tuple(sorted(f"{cls.__module__}.{cls.__qualname__}" for cls in authors if cls))


def classes_are_intact() -> bool:
    """Say whether no class of this package was given an attribute that its layers could read."""
    return all(
        known.get(name, known) is value or name.startswith("__")
        for cls, known in _ATTRIBUTES.items()
        for name, value in vars(cls).items()
    )


def require_provable(module: nn.Module, name: str) -> None:
    """Raise `CertificationError`, naming the culprit, unless every part of a module is what it seems."""
    require_no_global_hooks()
    cleared: set[type] = set()
    for path, part in module.named_modules(prefix=name):
        cls = type(part)
        reason = None if cls in cleared else next(_class_objections(cls), None)
        if reason := reason or next(_objections(part), None):
            raise CertificationError(f"Cannot certify '{path or 'model'}' ({cls.__name__}): {reason}")
        cleared.add(cls)


def require_no_global_hooks() -> None:
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise CertificationError("Cannot certify while a global forward hook is registered; remove it first")


def _class_objections(cls: type) -> Iterator[str]:
    if cls not in _METHODS:
        yield "it has no known Lipschitz bound"
    for key, method in _METHODS[cls].items():
        if getattr(cls, key) is not method:
            yield f"its class's '{key}' was replaced"
    for key in _PLUMBING:
        if getattr(cls, key) is not getattr(nn.Module, key):
            yield f"its class overrides '{key}', which no proof describes"
    if cls not in _BUILT_IN:
        yield from _inherited_proof_objections(cls)


def _inherited_proof_objections(cls: type) -> Iterator[str]:
    """A proof that is inherited from this package describes the methods that it was written beside."""
    author = _author_of_proof(cls)
    if author in _BUILT_IN:
        for key, method in _METHODS[author].items():
            if key not in _HARMLESS and getattr(cls, key) is not method:
                yield f"it overrides '{key}', but inherits the proof of {author.__name__}; give it a `prove`"


def _author_of_proof(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if "prove" in vars(base)), None)


def _objections(module: nn.Module) -> Iterator[str]:
    if module._forward_hooks or module._forward_pre_hooks:
        yield "it has a forward hook, which could change its output; remove the hook first"
    for key, value in attributes_of(module).items():
        overrides = callable(value) and hasattr(type(module), key)
        if overrides or isinstance(value, nn.Module):  # an unregistered module would escape this check
            yield f"its '{key}' was wrapped or replaced, as compiling and accelerate do; load a fresh copy"
        if not is_built_in(module) and any(isinstance(item, nn.Module) for item in contents(value)):
            yield f"its '{key}' holds unregistered modules; put them in a LipschitzSequential"
        if isinstance(value, torch.Tensor):
            if type(value) not in (nn.Parameter, torch.Tensor) or value.layout != torch.strided:
                yield f"its '{key}' is not a plain dense tensor"
            if value.is_meta:
                yield "its weights are on the meta device, and have no values"


def attributes_of(module: nn.Module) -> dict[str, object]:
    """List a module's own tensors, registered or not, and its settings, but not what every module has."""
    own = vars(module)
    held: dict[str, object] = {**own["_buffers"], **own["_parameters"]}
    for key in own.keys() - _BOOKKEEPING:
        value = own[key]
        # Unwrapping leaves the original method behind as an attribute.
        if not (callable(value) and _is_own_method(module, key, value)):
            held[key] = value
    return held


def _is_own_method(module: nn.Module, key: str, value: object) -> bool:
    own = getattr(type(module), key, None)
    return inspect.ismethod(value) and value.__self__ is module and value.__func__ is own


def contents(value: object) -> Iterator[object]:
    """Look through tuples, lists, sets and dictionaries."""
    if isinstance(value, tuple | list | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from contents(item)
    else:
        yield value
