"""What a network computes for one image, as a list of ATen operations with constant weights."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CertificationError


@dataclass(frozen=True)
class Result:
    """The output of an earlier node. Node 0 is the input."""

    index: int


@dataclass(frozen=True)
class Constant:
    """A tensor that does not depend on the input."""

    index: int


class Opaque(ABC):
    """An operation that is not ATen's, and brings its own bound."""

    kind: str

    @abstractmethod
    def __call__(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class Node:
    """One operation. Along the first dimension of every result, each image has its own `shape[0]` rows."""

    op: Any
    """None for the input, and for what stands in for an operation that was refused."""
    args: dict[str, Any]
    shape: tuple[int, ...]
    place: str = field(default="", compare=False)
    """The module that it ran in."""

    @property
    def kind(self) -> str:
        return kind_of(self.op) if self.op else "input"

    @property
    def size(self) -> int:
        """Its entries for one image."""
        return math.prod(self.shape)

    @property
    def inputs(self) -> list[int]:
        return [item.index for item in leaves(self.args) if isinstance(item, Result)]

    def run(self, results: Mapping[int, Tensor], constants: Sequence[Tensor]) -> Tensor:
        def fill(item: object) -> object:
            if isinstance(item, Result):
                return results[item.index]
            return constants[item.index] if isinstance(item, Constant) else item

        output = call(self.op, mapped(self.args, fill))
        return output if isinstance(output, Tensor) else output[0]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    constants: list[Tensor]
    output: int
    stepwise: bool = False
    """No layer, block or ensemble is taken as a whole. Certificate files of release 0.3 were made so."""

    def run(
        self,
        x: Tensor,
        constants: Sequence[Tensor] | None = None,
        visit: Callable[[int, Tensor], None] = lambda index, result: None,
    ) -> Tensor:
        """Give a batch's logits, with other `constants` if given. `visit` sees each node's result."""
        results = {0: x}
        visit(0, x)
        for index, node in enumerate(self.nodes[1:], 1):
            results[index] = node.run(results, self.constants if constants is None else constants)
            visit(index, results[index])
            for used in set(node.inputs) - {self.output}:
                if self.readers[used][-1] == index:
                    del results[used]
        return results[self.output]

    @cached_property
    def readers(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for used in node.inputs:
                found[used].append(index)
        return found

    def before_reshapes(self, index: int) -> int:
        while self.nodes[index].kind == "reshape":
            index = self.nodes[index].inputs[0]
        return index

    def has_form_of(self, other: "Graph") -> bool:
        """Say whether the two differ in the values of their constants at most."""
        own, theirs = ([(c.shape, c.dtype, c.device) for c in graph.constants] for graph in (self, other))
        is_alike = (self.nodes, self.output, own) == (other.nodes, other.output, theirs)
        return is_alike and self.stepwise == other.stepwise

    def equals(self, other: "Graph") -> bool:
        return self.has_form_of(other) and all(map(Tensor.equal, self.constants, other.constants))

    def form_digest(self) -> str:
        """Give the SHA-256 of all but the constants."""
        form = [(str(node.op), sorted(node.args.items()), node.shape) for node in self.nodes]
        return hashlib.sha256(repr((form, self.output)).encode()).hexdigest()


def operation(name: str) -> Any:
    """Look up `relu`, `add.Tensor` or `aten.add.Tensor`."""
    kind, _, overload = name.removeprefix("aten.").partition(".")
    return getattr(getattr(torch.ops.aten, kind), overload or "default")


def portable(op: Any) -> Any:
    """Give what stands for a node's operation in a copy or a pickle, which an ATen operation cannot enter."""
    return str(op) if isinstance(op, torch._ops.OpOverload) else op


def restored(op: Any) -> Any:
    return operation(op) if isinstance(op, str) else op


def kind_of(op: Any) -> str:
    return op.kind if isinstance(op, Opaque) else op._schema.name.removeprefix("aten::")


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give all of an ATen operation's arguments by name, the defaults too."""
    return {
        slot.name: args[position] if position < len(args) else kwargs.get(slot.name, slot.default_value)
        for position, slot in enumerate(op._schema.arguments)
    }


def call(op: Any, args: Mapping[str, Any]) -> Any:
    if isinstance(op, Opaque):
        return op(args["self"], args["weights"])
    slots = op._schema.arguments
    keywords = {slot.name: args[slot.name] for slot in slots if slot.kwarg_only}
    return op(*(args[slot.name] for slot in slots if not slot.kwarg_only), **keywords)


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: mapped(item, convert) for key, item in value.items()}
    return [mapped(item, convert) for item in value] if isinstance(value, list | tuple) else convert(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def place_name(path: str, kind: str) -> str:
    """`path` starts at the model, whose `net` is the user's own."""
    path = path.removeprefix("net.")
    return f"{path} ({kind})" if path else ""


class Refusal(NamedTuple):
    kind: str
    place: str
    reason: str


def refusing(refusals: Sequence[Refusal]) -> CertificationError:
    """Name every operation that has no proof, with all the modules that run it."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for kind, place, reason in refusals:
        places.setdefault((kind, reason), {})[place or "the network"] = None
    lines = [f"'{kind}' in {', '.join(found)}: {reason}" for (kind, reason), found in places.items()]
    if len(lines) == 1:
        return CertificationError(f"Cannot certify {lines[0]}")
    return CertificationError("\n- ".join([f"Cannot certify these {len(lines)} operations:", *lines]))
