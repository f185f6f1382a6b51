"""Modules that are bounded as a whole: our own layers by their `prove`, and others by a user's rule."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from numbers import Real
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..bounds import round_up
from ..bounds.entrywise import curve_roundings
from ..errors import CertificationError, InputError
from ..layers import AvgPool, LayerBound, LipschitzLayer, NormalizedHead, NormalizedLinear
from ..proof.integrity import attributes_of, require_provable, users_layers
from .graph import Constant, Opaque, call
from .operations import COVERED
from .state import PLAIN, held

Size = tuple[int, ...]
Rule = Callable[[Any, Size], "float | Tensor | LayerBound"]
RuleT = TypeVar("RuleT", bound=Rule)

# A head is followed operation by operation, so that margins go by its rows.
_HEAD_PARTS = (NormalizedHead, AvgPool, NormalizedLinear)
_RULES: dict[type | str, Rule] = {}


def register_rule(target: Any) -> Callable[[RuleT], RuleT]:
    """Give `certifiable` the l2 Lipschitz bound of a module's class, or of an operation such as `torch.sin`.

    The function takes `(module, size)`, where size is one input's shape, and gives the bound as a number, or
    as a tensor if training is to lower it. An operation comes as a module that has its arguments as
    attributes. To state its rounding too, give a `LayerBound`. Subclasses do not inherit a rule.

    Certificates are then only as true as the rule, and name it. Test it with `check_rule`.
    """
    key = target if isinstance(target, type) and issubclass(target, nn.Module) else _operation_name(target)

    def register(rule: RuleT) -> RuleT:
        _RULES[key] = rule
        return rule

    return register


def _operation_name(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    packet = getattr(getattr(target, "_opoverload", target), "overloadpacket", target)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        packet = None if isinstance(target, type) else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        raise InputError(
            "register_rule takes a module's class, or one PyTorch operation such as torch.sin; "
            f"got {target!r}. Wrap a function of your own in a module"
        )
    overloads = [getattr(packet, name) for name in packet.overloads()]
    if COVERED & set(overloads) or overloads[0].has_kernel_for_dispatch_key(
        torch.DispatchKey.CompositeImplicitAutograd
    ):
        raise InputError(
            f"'{packet.__name__}' has a rule already, or is made of other operations. "
            "Wrap your use of it in a module, and register that module's class"
        )
    return packet._qualified_op_name


class Operation(nn.Module):
    """One call of an operation that has a user's rule. Its other arguments are attributes."""

    def __init__(self, op: Any, args: dict[str, Any], varying: str) -> None:
        super().__init__()
        self._name, self._overload, self._varying = op._schema.name, op._overloadname, varying
        vars(self).update({name: value for name, value in args.items() if name != varying})

    def forward(self, x: Tensor) -> Tensor:
        space, _, name = self._name.partition("::")
        op = getattr(getattr(getattr(torch.ops, space), name), self._overload)
        return call(op, vars(self) | {self._varying: x})


def rule_for(target: Any) -> Rule | None:
    """Look up a module, or an operation as PyTorch dispatches it."""
    if isinstance(target, nn.Module) and not isinstance(target, Operation):
        return None if "forward" in vars(target) else _RULES.get(type_before_parametrizations(target))
    return _RULES.get(target._name if isinstance(target, Operation) else target._schema.name)


def is_intact(module: nn.Module) -> bool:
    """Say whether a layer computes what its `prove` describes. Hooks on the layer itself run outside that."""
    try:
        require_provable(_rebuilt(module, Tensor, lambda tensor: tensor), "")
    except CertificationError:
        return False
    return "forward" not in attributes_of(module)


def is_whole(module: nn.Module) -> bool:
    """Say whether a module brings its own bound. All others are recorded operation by operation."""
    if rule_for(module):
        return True
    return isinstance(module, LipschitzLayer) and type(module) not in _HEAD_PARTS and is_intact(module)


@dataclass(frozen=True, repr=False)
class ModuleCall(Opaque):
    """A module without its weights. Those are the graph's constants, so they move and widen as others do."""

    template: nn.Module = field(compare=False)
    rule: Rule | None
    settings: str
    functions: tuple[object, ...]
    """Those among its settings, which their names do not tell apart."""
    path: str = field(compare=False)
    code: tuple[object, ...] = ()
    stated: LayerBound | None = None
    """A user's bound when it was recorded. It may depend on anything, and a change calls for a new proof."""

    kind = "module"

    @classmethod
    def of(cls, module: nn.Module, rule: Rule | None, path: str) -> tuple["ModuleCall", list[Tensor]]:
        weights: list[Tensor] = []

        def take(tensor: Tensor) -> Constant:
            weights.append(tensor)
            return Constant(len(weights) - 1)

        items = list(_contents(template := _rebuilt(module, Tensor, take)))
        functions = tuple(item for item in items if isinstance(item, FunctionType | type))
        return cls(template, rule, " ".join(map(_described, items)), functions, path), weights

    def as_of_now(self, weights: Sequence[Tensor], size: Size) -> "ModuleCall":
        """Note what may have changed since it was recorded: its classes' code, and a user's bound."""
        code = tuple(type(part).forward for part in self.template.modules())
        if self.rule is None:
            require_provable(self.module(weights), self.path)
        return replace(self, code=code, stated=self.bound(weights, size) if self.authors else None)

    def __repr__(self) -> str:
        return self.settings

    def __call__(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        if recorder := getattr(x, "recorder", None):  # a frozen model is being recorded again
            return recorder.record_call(self, x, weights)
        if self.authors:  # what a user's module does to these must not outlast the call
            x, weights = x.clone(), [item.clone() for item in weights]
        return self.module(weights).forward(x)

    @property
    def name(self) -> str:
        if isinstance(self.template, Operation):
            return self.template._name.removeprefix("aten::")
        return type_before_parametrizations(self.template).__name__

    @property
    def authors(self) -> tuple[str, ...]:
        """Name what is taken on a user's word."""
        if self.rule is None:
            return users_layers(self.template)
        if isinstance(self.template, Operation):
            return (self.template._name.replace("::", "."),)
        return (_described(type_before_parametrizations(self.template)),)

    def module(self, weights: Sequence[Tensor]) -> Any:
        return _rebuilt(self.template, Constant, lambda place: weights[place.index])

    def bound(self, weights: Sequence[Tensor], size: Size) -> LayerBound:
        if self.rule is None:
            return self.module(weights).proven(self.path or self.name, size)
        module = self.module([in_float64(item) for item in weights])
        found = self.rule(module, size)
        value = found.lipschitz if isinstance(found, LayerBound) else found
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        if not (is_number and 0 <= float(value) < math.inf):
            raise CertificationError(f"its rule must give one finite number, zero or more; got {value!r}")
        if isinstance(found, LayerBound):
            return replace(found, lipschitz=float(value))
        origin = module.forward(torch.zeros(1, *size, dtype=torch.float64, device="cpu"))
        gain, height = round_up(float(value)), 1 + float(origin.abs().max())
        more = math.isqrt(math.prod(size)) if weights else 0
        rounding, worst_case = curve_roundings(origin.numel(), max(1.0, gain), height, more)
        return LayerBound(gain, "rule", tuple(origin.shape[1:]), rounding, worst_case=worst_case)


def in_float64(tensor: Tensor) -> Tensor:
    """Give a copy on the CPU."""
    return tensor.detach().cpu().to(torch.float64 if tensor.is_floating_point() else None, copy=True)


def _rebuilt(module: nn.Module, kind: type, convert: Callable[[Any], Any], is_top: bool = True) -> nn.Module:
    """Copy a module's structure in eval mode, and convert what it holds of this kind."""

    def converted(items: dict[str, Any]) -> dict[str, Any]:
        return {
            key: convert(item)
            if isinstance(item, kind)
            else copy(item)
            if isinstance(item, dict | list)
            else item
            for key, item in items.items()
        }

    twin, state = object.__new__(type(module)), converted(vars(module))
    state |= {name: converted(state[name]) for name in ("_parameters", "_buffers")}
    state["_modules"] = {
        key: None if part is None else _rebuilt(part, kind, convert, False)
        for key, part in module._modules.items()
    }
    if is_top:  # the recorder sees these by itself
        state["_forward_hooks"].clear()
        state["_forward_pre_hooks"].clear()
        state.pop("forward", None)
    vars(twin).update(state, training=False)
    return twin


def _contents(template: nn.Module) -> Iterator[object]:
    for path, part in template.named_modules():
        hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        yield from (path, type_before_parametrizations(part))
        yield from held([sorted(attributes_of(part).items()), hooks], {})


def _described(item: Any) -> str:
    """Give the same words in any process."""
    if isinstance(item, Tensor | np.ndarray | np.generic):
        array = in_float64(item).numpy() if isinstance(item, Tensor) else item
        return hashlib.sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()
    if isinstance(item, PLAIN):
        return repr(item)
    named = item if isinstance(item, FunctionType | type) else type(item)
    is_ours = named.__module__.startswith("timm_lipshift.")
    return named.__qualname__ if is_ours else f"{named.__module__}.{named.__qualname__}"
