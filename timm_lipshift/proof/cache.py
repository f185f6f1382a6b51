"""Freeze layers into private copies, which are what is proven and run, and keep those that still match.

No other thread can change a copy's weights or mode. Writes through `.data` leave no trace on a tensor, so a
kept copy is compared with its layer in full. Only built-in layers are kept: another's `prove` may read
anything. The cache lives outside the modules: a copied, pickled or loaded model never brings a bound with it.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import Error as CopyError
from copy import deepcopy
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..bounds.arithmetic import flushes_subnormals
from ..errors import CertificationError
from .integrity import attributes_of, classes_are_intact, contents, is_built_in, require_provable

Result = TypeVar("Result")
Place = tuple[str, str]
"""A module's path within a layer, and the name of one of its attributes."""

# The `repr` of these is the whole value. An array's is cut short, and an object's is its address.
_COMPARABLE = (type(None), bool, int, float, str, torch.dtype, torch.device)
_OPAQUE = object()
_ATTEMPTS = 4


class Frozen:
    """A private copy of a layer in eval mode, and all that was derived from it."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        with private_arithmetic():
            self.module: Any = copy_of(layer, Tensor.clone, _stand_ins(name, layer))
        require_provable(self.module, name)
        self.settings, self.tensors = _state(self.module)
        self.built_in = all(map(is_built_in, self.module.modules()))
        self.can_be_kept = self.built_in and _OPAQUE not in self.settings.values()
        self._in_training = {path for path, part in layer.named_modules() if part.training}
        self._results: dict[Hashable, Any] = {}

    def leave_training(self, name: str) -> None:
        """A user's `train(False)` may work out the weights of eval mode. So match the copy before this."""
        if self.built_in or not self._in_training:
            return
        for path, part in self.module.named_modules():
            part.training = path in self._in_training
        with private_arithmetic():
            self.module.eval()
        for part in self.module.modules():
            part.training = False
        require_provable(self.module, name)

    def matches(self, layer: nn.Module) -> bool:
        settings, tensors = _state(layer)
        return settings == self.settings and all(
            same_bits(tensor, self.tensors[place]) for place, tensor in tensors.items()
        )

    def floating_weights(self) -> list[Tensor]:
        held = (item for part in self.module.modules() for item in attributes_of(part).values())
        return [item for item in held if isinstance(item, Tensor) and item.is_floating_point()]

    def derived(self, name: str, key: Hashable, compute: Callable[[Any], Result]) -> Result:
        """Give `compute(module)`, once for each key. A refusal gets the layer's name."""
        if key not in self._results:
            try:
                with private_arithmetic():
                    self._results[key] = compute(self.module)
            except CertificationError as error:
                raise refusal(name, self.module, error) from None
        return self._results[key]


FrozenStep = tuple[str, Frozen]

_KEPT: WeakKeyDictionary[nn.Module, Frozen] = WeakKeyDictionary()


def freeze(steps: Sequence[tuple[str, nn.Module]]) -> list[FrozenStep]:
    """Give a copy of each audited layer, all as they were at one moment."""
    may_keep = classes_are_intact() and not flushes_subnormals()
    for _ in range(_ATTEMPTS):
        copies, any_new = [], False
        for name, layer in steps:
            copy = _KEPT.get(layer) if may_keep else None
            if copy is None or not copy.matches(layer):
                copy, any_new = Frozen(name, layer), True
                if may_keep and copy.can_be_kept:
                    _KEPT[layer] = copy
            copies.append((name, copy))
        pairs = zip(copies, steps, strict=True)
        if not any_new or all(copy.matches(layer) for (_, copy), (_, layer) in pairs):
            break
    else:
        warnings.warn(
            "The weights kept changing while they were copied, so this result is about a mix of older and "
            "newer ones. Pause the thread that writes them",
            stacklevel=2,
        )
    for name, copy in copies:
        copy.leave_training(name)
    return copies


def refusal(name: str, layer: nn.Module, reason: object) -> CertificationError:
    return CertificationError(f"Cannot certify '{name}' ({type(layer).__name__}): {reason}")


@contextmanager
def private_arithmetic() -> Iterator[None]:
    """What is kept must not bear the marks of its first caller's autocast, device or inference mode."""
    # A device context slows each small operation, so enter one only to override another.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), on_cpu, torch.autocast("cpu", enabled=False):
        yield


def copy_of(module: nn.Module, convert: Callable[[Tensor], Tensor], copied: dict[int, Any]) -> nn.Module:
    """Copy a module in eval mode, without hooks or gradients. `copied` maps ids to ready copies."""
    if id(module) in copied:
        return copied[id(module)]
    copy = copied[id(module)] = object.__new__(type(module))
    nn.Module.__init__(copy)
    copy.training = False
    for key, child in list(module._modules.items()):
        copy._modules[key] = None if child is None else copy_of(child, convert, copied)
    attributes = attributes_of(module)
    copied.setdefault(id(copied), []).append(attributes)  # as in `deepcopy`, so that no id is used again
    for held in contents(attributes):
        if isinstance(held, Tensor) and id(held) not in copied:
            tensor = convert(held.detach())
            copied[id(held)] = nn.Parameter(tensor, False) if isinstance(held, nn.Parameter) else tensor
    for key, value in attributes.items():
        registry = next((kind for kind in ("_parameters", "_buffers") if key in vars(module)[kind]), None)
        (vars(copy)[registry] if registry else vars(copy))[key] = _copy_if_possible(value, copied)
    return copy


def _copy_if_possible(value: object, copied: dict[int, Any]) -> object:
    """A lock or an open file cannot be copied, and is shared."""
    count = len(copied)
    try:
        return deepcopy(value, copied)
    except (TypeError, CopyError):
        while len(copied) > count:  # or its next holder would get the half-made copy
            copied.popitem()
        return value


def _stand_ins(name: str, layer: nn.Module) -> dict[int, Any]:
    """Weights that no forward pass reads are not copied. Broken ones still deserve a word, once."""
    stand_ins = {}
    for tensor in _unread(layer):
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise refusal(name, layer, "its weights hold NaN or infinite values")
        stand_ins[id(tensor)] = nn.Parameter(tensor.new_zeros(()).expand(tensor.shape), False)
    return stand_ins


def _unread(layer: Any) -> tuple[Tensor, ...]:
    return layer.unread_weights() if is_built_in(layer) else ()


def _state(layer: nn.Module) -> tuple[dict[Place, object], dict[Place, Tensor]]:
    settings: dict[Place, object] = {}
    tensors, unread = {}, set(map(id, _unread(layer)))
    # A name is no place: the order of a sequence's parts counts too.
    parts = layer.named_modules(remove_duplicate=False) if layer._modules else [("", layer)]
    for order, (path, part) in enumerate(parts):
        settings[path, ""] = order, type(part)
        for key, value in attributes_of(part).items():
            if isinstance(value, Tensor):
                settings[path, key] = value.dtype, value.device, value.shape, id(value) in unread
                if id(value) not in unread:
                    tensors[path, key] = value
            else:
                settings[path, key] = _snapshot(value)
    return settings, tensors


def _snapshot(value: object) -> object:
    if type(value) in _COMPARABLE:
        return type(value), value
    return repr(value) if all(type(item) in _COMPARABLE for item in contents(value)) else _OPAQUE


def same_bits(live: Tensor, copy: Tensor) -> bool:
    if live.numel() > 4096 and _packs(live) and _packs(copy):  # eight bytes at a time are twice as fast
        return torch.equal(live.detach().view(-1).view(torch.int64), copy.view(-1).view(torch.int64))
    return torch.equal(live, copy) or bool(((live == copy) | (live.isnan() & copy.isnan())).all())


def _packs(tensor: Tensor) -> bool:
    return (
        tensor.is_contiguous() and not tensor.nbytes % 8 and not tensor.storage_offset() * tensor.itemsize % 8
    )
