"""Tell whether a network still holds what it held, without running it."""

import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from ..proof.cache import same_bits

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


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
    for item in _held([net, *net.parameters(), *net.buffers()], {}):
        if isinstance(item, Tensor) and item.layout == torch.strided:
            settings.append((item.dtype, item.device, item.shape))
            tensors.append(item)
        elif isinstance(item, np.ndarray | np.generic):
            settings.append((item.shape, item.tobytes()))
        elif isinstance(item, _PLAIN):
            settings.append(repr(item))
        else:
            # An address can be used again, once its object is gone.
            settings.append((id(item), weakref.ref(item) if type(item).__weakrefoffset__ else None))
    return settings, tensors


def _held(item: object, seen: dict[int, object]) -> Iterator[object]:
    """Look through containers and attributes, as a deep copy does."""
    if isinstance(item, _PLAIN):
        yield item
    elif id(item) not in seen:
        seen[id(item)] = item
        if isinstance(item, dict | list | tuple | set | frozenset):
            yield len(item)
            for part in (*item, *item.values()) if isinstance(item, dict) else item:
                yield from _held(part, seen)
        else:
            yield item
            if not isinstance(item, Tensor | type | FunctionType | MethodType | ModuleType):
                own = getattr(item, "__dict__", {})
                yield from _held([value for key, value in own.items() if key != "training"], seen)
