"""Take a private copy of a network, and tell whether it still holds what it held, without running it."""

import inspect
import weakref
from collections.abc import Iterator
from copy import deepcopy
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import CertificationError
from ..proof.cache import same_bits
from .graph import leaves, place_name

PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def private_copy(net: nn.Module) -> nn.Module:
    """Copy a network in eval mode, so that recording neither changes it nor is disturbed by its training."""
    # `deepcopy` refuses a tensor that autograd made, such as a weight that a hook has left behind.
    tensors = (item for module in net.modules() for item in leaves(vars(module)) if isinstance(item, Tensor))
    ready = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    try:
        copy, captured = deepcopy(net, ready), set(map(id, _captured_by_functions(net)))
    except Exception as error:  # whatever it holds may raise anything
        raise CertificationError(f"Cannot certify a network that cannot be copied: {error}") from error
    copies = dict(copy.named_modules(remove_duplicate=False))
    for path, module in net.named_modules(remove_duplicate=False):
        place = place_name(path, type(module).__name__) or "the network"
        if _additions(module) != _additions(copies.get(path)):  # torch.fx and torch.jit drop them
            raise CertificationError(
                f"Cannot certify: a copy of {place} loses its hooks or its replaced forward. "
                "Put those on an ordinary module around it"
            )
        if module.training and id(module) in captured:
            raise CertificationError(
                f"Cannot certify: a function holds on to {place} itself, so a copy would still run that "
                "in training mode. Call net.eval() first"
            )
    copy.eval()
    return copy


def _additions(module: nn.Module | None) -> list[int]:
    """Count what a call runs besides the forward of the module's class."""
    own = {} if module is None else vars(module)
    hooks = [len(own.get(name, ())) for name in ("_forward_pre_hooks", "_forward_hooks")]
    return [*hooks, "forward" in own and not isinstance(own["forward"], torch.ScriptMethod)]


def _captured_by_functions(net: nn.Module) -> Iterator[object]:
    """Give what a network's lambdas and hooks refer to. A copy shares those functions."""
    for module in net.modules():
        for function in filter(inspect.isfunction, leaves(vars(module))):
            names = inspect.getclosurevars(function)
            for item in leaves([names.nonlocals, names.globals, function.__defaults__]):
                yield item.__self__ if inspect.ismethod(item) else item


class State:
    """A copy of a network's weights, settings and hooks, but not of its mode. It keeps no module alive."""

    def __init__(self, net: nn.Module) -> None:
        self._settings, tensors = _split(net)
        self._tensors = [tensor.detach().clone() for tensor in tensors]

    def matches(self, net: nn.Module) -> bool:
        settings, tensors = _split(net)
        return settings == self._settings and all(map(same_bits, tensors, self._tensors))


def _split(net: nn.Module) -> tuple[list[object], list[Tensor]]:
    settings: list[object] = []
    tensors = []
    # TorchScript keeps its weights out of Python's sight.
    for item in held([net, *net.parameters(), *net.buffers()], {}):
        if isinstance(item, Tensor) and item.layout == torch.strided:
            settings.append((item.dtype, item.device, item.shape))
            tensors.append(item)
        elif isinstance(item, np.ndarray | np.generic):
            settings.append((item.shape, item.tobytes()))
        elif isinstance(item, PLAIN):
            settings.append(repr(item))
        else:
            # An address can be used again, once its object is gone.
            settings.append((id(item), weakref.ref(item) if type(item).__weakrefoffset__ else None))
    return settings, tensors


def held(item: object, seen: dict[int, object]) -> Iterator[object]:
    """Look through containers and attributes, as a deep copy does."""
    if isinstance(item, PLAIN):
        yield item
    elif id(item) not in seen:
        seen[id(item)] = item
        if isinstance(item, dict | list | tuple | set | frozenset):
            yield len(item)
            for part in (*item, *item.values()) if isinstance(item, dict) else item:
                yield from held(part, seen)
        else:
            yield item
            if not isinstance(item, Tensor | type | FunctionType | MethodType | ModuleType):
                own = getattr(item, "__dict__", {})
                yield from held([value for key, value in own.items() if key != "training"], seen)
