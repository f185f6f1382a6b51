"""Keep a layer's proofs for as long as it is unchanged.

Writes through `.data` leave no trace on a tensor, so a copy of the weights is kept and compared in full.
The cache lives outside the modules: a copied, pickled or loaded model never brings a bound with it.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..bounds.arithmetic import flushes_subnormals
from ..errors import CertificationError
from .audit import audit, contents, settings_of, tensors_of

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

# The `repr` of these is the whole value. An array's is cut short, and an object's is its address.
_COMPARABLE = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass
class _Entry:
    settings: list[object]
    tensors: list[Tensor]
    proofs: dict[Hashable, Any] = field(default_factory=dict)


_ENTRIES: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()


def remembered(module: nn.Module, name: str, key: Key, prove: Callable[[Key], Result]) -> Result:
    """Audit a module, then give `prove(key)`, computed again if anything in the module has changed."""
    audit(module, name)
    settings, tensors = _state(module)
    entry = _ENTRIES.get(module)
    if entry is None or entry.settings != settings or not all(map(torch.equal, entry.tensors, tensors)):
        entry = _ENTRIES[module] = _Entry(settings, [tensor.clone() for tensor in tensors])
    if key not in entry.proofs:
        try:
            with torch.no_grad(), _on_cpu(), torch.autocast("cpu", enabled=False):
                entry.proofs[key] = prove(key)
        except CertificationError as error:
            raise CertificationError(f"Cannot certify '{name}' ({type(module).__name__}): {error}") from None
    return entry.proofs[key]


def _on_cpu() -> AbstractContextManager[Any]:
    """A device context slows each small operation, so enter one only to override another."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _state(module: nn.Module) -> tuple[list[object], list[Tensor]]:
    settings: list[object] = [flushes_subnormals()]
    tensors = []
    for path, part in module.named_modules(remove_duplicate=False):
        own = tensors_of(part)
        plain = {key: _snapshot(value) for key, value in settings_of(part).items()}
        layouts = {key: (tensor.dtype, tensor.device) for key, tensor in own.items()}
        settings.append((path, type(part), plain, layouts))
        tensors += [tensor.detach() for tensor in own.values()]
    return settings, tensors


def _snapshot(value: object) -> object:
    """What cannot be compared counts as changed, so its layer is proven anew at each call."""
    return repr(value) if all(type(item) in _COMPARABLE for item in contents(value)) else object()
