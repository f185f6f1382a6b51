"""Record all that a network does to its input, below Python, where hooks and aliases cannot hide anything.

The network is given a tensor whose values it cannot read. So whatever else it computes, such as a
parametrised weight, is a constant, and its path through the code is the same for every image. The graph
writes nothing in place: a write gives a new node, and each view of that memory is read from it anew.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..errors import CertificationError
from ..layers import NormalizedHead
from ..proof.limits import require_affordable_map, require_affordable_size
from . import operations
from .building import Builder
from .calls import ModuleCall, Operation, is_intact, is_whole, rule_for
from .graph import (
    Graph,
    Node,
    Refusal,
    Result,
    call,
    kind_of,
    leaves,
    mapped,
    named_arguments,
    place_name,
    refusing,
)
from .linear import axes_of
from .operations import aten
from .rules import Steps
from .spelling import MATMULS, Stacked, pooled_first, respelled

_PADS = (F.pad, torch._C._nn.pad, aten.pad.default)
_READS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
# Memory that is not set yet could read as anything.
_EMPTIES: dict[Any, Any] = {
    torch.empty: wraps(torch.zeros)(lambda *args, **kwargs: torch.empty(*args, **kwargs).zero_()),
    torch.empty_like: torch.zeros_like,
    Tensor.new_empty: Tensor.new_zeros,
}
_NEW = {
    "clone",
    *(form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")),
}


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    base: Tensor
    node: int | None
    """What the base held before the pending writes."""
    pending: list[tuple[Tensor, int]] = field(default_factory=list)
    writes: int = 0

    def numbers(self, view: Tensor) -> Tensor:
        """Give, for each entry of a view, its number in the base, from 1."""
        slots = torch.zeros(
            self.base.untyped_storage().nbytes() // self.base.itemsize, dtype=torch.int64, device="cpu"
        )
        base, seen = (slots.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (self.base, view))
        base.copy_(torch.arange(1, base.numel() + 1, device="cpu").view(base.shape))
        return seen


class _Traced(Tensor):
    """Stands for a node's result. It has no storage of its own, and only the layout of its sample counts."""

    recorder: "_Recorder"
    sample: Tensor
    node: int | None
    memory: _Memory
    writes_seen: int

    @staticmethod
    def __new__(cls: Any, recorder: "_Recorder", sample: Tensor, node: int | None, memory: _Memory) -> Any:
        self: Any = Tensor._make_wrapper_subclass(
            cls, sample.shape, sample.stride(), dtype=sample.dtype, device=sample.device
        )
        self.recorder, self.sample, self.node = recorder, sample, node
        self.memory, self.writes_seen = memory, memory.writes
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<recorded tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _READS or func == Tensor.data.__set__:  # type: ignore[attr-defined]
                recorder = next(filter(_is_traced, args)).recorder
                raise recorder.refuse(func.__name__, "it reaches into an activation's memory")
            if func in _PADS and args:  # below this, circular padding is a series of writes to views
                return args[0].recorder.record(aten.pad.default, args, kwargs)
            if func in MATMULS and any(x.recorder.stepwise for x in filter(_is_traced, args)):
                return func(*args, **kwargs)
            return respelled(func, args, kwargs, _is_traced)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if Stacked in types:
            return NotImplemented
        traced = next(filter(_is_traced, leaves([args, kwargs])))
        with torch._C.DisableTorchFunction():
            return traced.recorder.record(func, args, kwargs or {})


class _Recorder(TorchFunctionMode):
    """As a mode it also sees plain tensors, since one such as `torch.zeros(...)` may be given activations."""

    def __init__(self, x: Tensor, keeps_gradients: bool, stepwise: bool) -> None:
        super().__init__()
        self.graph, self.stepwise = Builder(x, keeps_gradients), stepwise
        self.refusals: list[Refusal] = []
        self._new: dict[int, Tensor] = {}
        self._written: dict[int, _Memory] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, (args, kwargs) = _EMPTIES.get(func, func), self.resolved((args, kwargs or {}))
        output = func(*args, **kwargs)
        if type(output) is Tensor and getattr(func, "__name__", "").partition(".")[0] in _NEW:
            self._new[_address(output)] = output
        return output

    def resolved(self, value: Any) -> Any:
        """Put a traced tensor in place of each plain one that activations were written to."""

        def traced(x: Tensor) -> Tensor:
            if type(x) is not Tensor or not (memory := self._written.get(_address(x))):
                return x
            found = _Traced(self, x.detach(), None, memory)
            found.writes_seen = -1
            return found

        if not self._written:
            return value
        with torch._C.DisableTorchFunction():
            return tree_map_only(Tensor, traced, value)

    def refuse(self, kind: str, reason: object) -> CertificationError:
        """Remember it, since the network could catch the error and go another way."""
        # Once the batch has left its place, all that follows would seem to mix images.
        if not (
            str(reason) == operations.MIXES and any(item.reason == operations.MIXES for item in self.refusals)
        ):
            self.refusals.append(Refusal(kind, self.graph.places[-1], str(reason)))
        return refusing(self.refusals)

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = self.resolved(named_arguments(op, args, kwargs))
        try:
            if operations.changes_nothing(op, named):
                return args[0]
            if twin := operations.out_of_place(op):
                self._write(twin, named)
                return args[0]
            if op is aten.stack.default and not named["dim"] % (named["tensors"][0].ndim + 1):
                return Stacked(self._record(op, named | {"dim": 1}), self.refuse)
            return self._record(op, named)
        except CertificationError as error:
            # What only passes on the type that a refused operation gave is no further cause.
            types = {x.dtype for x in filter(_is_traced, leaves(named))} - {self.graph.dtype, torch.bool}
            is_echo = self.refusals and types and op in operations.COVERED
            refusal = refusing(self.refusals) if is_echo else self.refuse(kind_of(op), error)
        try:
            return args[0] if operations.out_of_place(op) else self._stand_in(op, named)
        except Exception:  # such as where its result depends on values
            raise refusal from None

    def _stand_in(self, op: Any, args: dict[str, Any]) -> Any:
        """Go on past a refused operation without running it, so that one refusal names them all."""

        def blank(like: Tensor) -> _Traced:
            shape = (max(1, len(like) // self.graph.images), *like.shape[1:]) if like.ndim else (1,)
            node = self.graph.add(None, {}, shape)
            return self._traced(torch.zeros_like(like, device=self.graph.device), node, [])

        def meta(item: Any) -> Any:
            return _sample(item).to("meta") if isinstance(item, Tensor) else item

        return tree_map_only(Tensor, blank, call(op, mapped(args, meta)))

    def node_of(self, x: _Traced) -> int:
        if x.recorder is not self:
            raise CertificationError("it uses an activation that was kept from an earlier pass")
        if x.writes_seen != x.memory.writes:
            x.node, x.writes_seen = self._read(x.memory, x.sample), x.memory.writes
        if x.node is None:
            raise CertificationError("it uses the positions of maxima or of sorted entries, which jump")
        return x.node

    # Writes

    def _write(self, op: Any, args: dict[str, Any]) -> None:
        given = args["self"]
        if not _is_traced(given):
            self._adopt(given, next(filter(_is_traced, leaves(args))))
            args = self.resolved(args)
        target, memory = args["self"], args["self"].memory
        for other in filter(_is_traced, leaves(args)):
            if other is not target and other.memory is memory:
                written, read = memory.numbers(target.sample), memory.numbers(other.sample)
                is_same = written.equal(read)
                if is_same and op is aten.copy.default:  # as at the end of `x[:, :2] *= 3`
                    return
                if not (is_same and op in operations.ENTRYWISE) and torch.isin(read, written).any():
                    raise CertificationError(
                        "it may read entries that it has just written. Write that out of place"
                    )
        result = self._record(op, args)
        if not _is_traced(result) or (target.shape, target.dtype) != (result.shape, result.dtype):
            raise CertificationError("its result does not fit the tensor that it writes to")
        memory.pending.append((target.sample, self.node_of(result)))
        memory.writes += 1
        target.node, target.writes_seen = result.node, memory.writes
        if given is not target:  # code that this mode does not see must not take the old values for true
            given.detach().fill_(torch.nan)

    def _adopt(self, target: Tensor, written: _Traced) -> None:
        """From now on a plain tensor stands for a node."""
        if (base := self._new.get(_address(target))) is None or base.dtype != self.graph.dtype:
            raise CertificationError(
                "it writes activations into a tensor that may outlast the pass, or is of another type. "
                "Make that in `forward`, as with x.new_zeros"
            )
        values = self.graph.for_one_image(base.detach())
        zeros = torch.zeros(values.shape, dtype=torch.int64, device="cpu")
        self._written[_address(base)] = _Memory(
            base, self.graph.gathered([self.node_of(written)], zeros, values)
        )

    def _read(self, memory: _Memory, view: Tensor) -> int:
        if memory.node is None:
            raise CertificationError("it uses the positions of maxima or of sorted entries, which jump")
        graph, base = self.graph, self.graph.nodes[memory.node]
        for written, node in memory.pending:
            places = graph.own_numbers(memory.numbers(written), base.size).flatten() - 1
            if len(places.unique()) < len(places):
                raise CertificationError("its input was written to through a view that repeats entries")
            numbers = torch.arange(1, base.size + 1, device="cpu")
            numbers[places] = base.size + torch.arange(1, len(places) + 1, device="cpu")
            memory.node = graph.gathered([memory.node, node], numbers.view(base.shape))
        memory.pending.clear()
        return graph.gathered([memory.node], graph.own_numbers(memory.numbers(view), base.size))

    # Operations

    def _record(self, given: Any, given_args: dict[str, Any]) -> Any:
        graph, inputs = self.graph, list(filter(_is_traced, leaves(given_args)))
        if given in operations.FACTORIES:
            return call(given, mapped(given_args, _sample))
        if given in operations.RESHAPES and inputs[0].memory.node is None:  # positions that nothing may use
            return self._traced(call(given, mapped(given_args, _sample)), None, inputs)
        if rule := rule_for(given):
            varying = [name for name, value in given_args.items() if _is_traced(value)]
            if len(inputs) != 1 or not varying:
                raise CertificationError("a rule covers an operation on one activation only")
            return self._record_whole(Operation(given, given_args, varying[0]), rule, "", inputs[0])
        gates = [x for x in inputs if graph.nodes[self.node_of(x)].kind in operations.GATES]
        op, args = operations.plain_form(given, given_args, gates)
        if op not in operations.COVERED:
            raise CertificationError(operations.reason_against(op))
        operations.check_gates(op, args, inputs, gates)
        varying_names = {name for name, value in args.items() if any(map(_is_traced, leaves(value)))}
        if not (is_gather := operations.is_gather(op, args, varying_names, inputs)):
            operations.check_arguments(op, args, varying_names)
        first = self.node_of(inputs[0])
        if op is aten.convolution.default:
            self._require_affordable_convolution(graph.nodes[first], args)
        output = call(given, mapped(given_args, _sample))

        if op in operations.SPLITS:
            return [*self._split(op, args, output)]
        main, *others = [output] if isinstance(output, Tensor) else output
        if not main.numel():
            return main
        is_gate = kind_of(op) in operations.GATES or (gates and op in operations.COPIES)
        self._require_same_type(main.new_empty(0, dtype=graph.dtype) if is_gate else main)
        keeps_all = op in operations.COPIES | operations.RESHAPES or op is aten.slice.Tensor
        if keeps_all and main.shape == inputs[0].shape:
            node = first
        elif is_gather:
            require_affordable_size((main.numel() // graph.images,), "An output")
            node = graph.gathered([*map(self.node_of, inputs)], *graph.numbered_run(op, args, inputs))
        elif op in operations.SEPARABLE:
            node = graph.separable(op, args, first)
        else:
            node = self._add(op, args, main)
        result = self._traced(main, node, inputs)
        return (result, *(self._traced(other, None, []) for other in others)) if others else result

    def _traced(self, sample: Tensor, node: int | None, inputs: Sequence[_Traced]) -> _Traced:
        shared = (x.memory for x in inputs if _address(x.sample) == _address(sample))
        return _Traced(self, sample, node, next(shared, None) or _Memory(sample, node))

    def _require_same_type(self, output: Tensor) -> None:
        dtype, device = self.graph.dtype, self.graph.device
        if (output.dtype, output.device) != (dtype, device):
            raise CertificationError(f"it turns {dtype} on {device} into {output.dtype} on {output.device}")

    def _require_affordable_convolution(self, source: Node, args: dict[str, Any]) -> None:
        """Before it runs. Unless it is one matrix for each patch, it is proven frequency by frequency."""
        axes, weight = axes_of(args, source.shape, args["weight"].shape), args["weight"]
        if args["transposed"]:
            size, sides = (weight.shape[1] * args["groups"], *(axis.pixels for axis in axes)), [0] * len(axes)
        else:
            # A map counts the same whether the convolution pads it, or an operation before.
            bare = self.graph.nodes[source.inputs[0]] if source.kind == "pad" else source
            size, sides = (len(weight), *(axis.outputs for axis in axes)), list(bare.shape[2:])
        require_affordable_size(size, "An output")
        *counts, width = (
            max(axis.outputs, pixels // axis.stride) if axis.grid() > 1 else 1
            for axis, pixels in zip(axes, sides, strict=True)
        )
        require_affordable_map(math.prod(counts), width)

    def _split(self, op: Any, args: dict[str, Any], parts: list[Tensor]) -> Iterator[Tensor]:
        start, along = 0, {"self": args["self"], "dim": args["dim"]}
        for index, part in enumerate(parts):
            if op is aten.unbind.int:
                yield self._traced(
                    part, self._add(aten.select.int, along | {"index": index}, part), [args["self"]]
                )
            elif part.numel():
                span = {"start": start, "end": (start := start + part.shape[args["dim"]]), "step": 1}
                yield self._traced(part, self._add(aten.slice.Tensor, along | span, part), [args["self"]])
            else:
                yield part

    def _add(self, op: Any, args: dict[str, Any], output: Tensor) -> int:
        def for_any_image(item: Any) -> Any:
            is_batch = isinstance(item, Tensor) and not _is_traced(item) and item.ndim == output.ndim > 0
            return item[:1] if is_batch and len(item) > 1 and (item == item[:1]).all() else item

        def reference(item: Any) -> Any:
            if _is_traced(item):
                return Result(self.node_of(item))
            return (
                self.graph.constant(item, op is not aten.index_select.default)
                if isinstance(item, Tensor)
                else item
            )

        if op in operations.RESHAPES:
            operations.check_reshape(output, self.graph.images)
            op, args = aten.reshape.default, {"self": args["self"], "shape": [-1, *output.shape[1:]]}
        else:
            args = mapped(args, for_any_image) if op in operations.ENTRYWISE else args
            operations.check_rows(op, args, list(filter(_is_traced, leaves(args))), output)
        if op is aten.expand.default:
            args = args | {"size": [-1, *output.shape[1:]]}
        return self.graph.add(
            op, mapped(args, reference), (len(output) // self.graph.images, *output.shape[1:])
        )

    # Modules that bring their own bound

    def intercept(self, module: nn.Module, rule: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the forward of a module that `is_whole`."""
        inputs = self.resolved([*args, *kwargs.values()])
        if not any(map(_is_traced, leaves(inputs))):
            return type(module).forward(module, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            is_plain = len(inputs) == 1 and _is_traced(inputs[0]) and len(inputs[0]) == self.graph.images
            is_plain = is_plain and (rule or inputs[0].ndim - 1 in module.input_ranks)  # type: ignore[operator]
            try:
                if is_plain:
                    return self._record_whole(module, rule, path, inputs[0])
                if rule:
                    raise CertificationError(
                        "a rule covers a module that takes one tensor, with a row for each image"
                    )
            except CertificationError as error:
                raise self.refuse(type(module).__name__, error) from None
        return type(module).forward(module, *args, **kwargs)

    def _record_whole(self, module: nn.Module, rule: Any, path: str, x: _Traced) -> _Traced:
        version = x.sample._version
        output = type(module).forward(module, x.sample)  # first, since it may work out weights and keep them
        if x.sample._version != version:
            raise CertificationError("it changes its input in place. Write that out of place")
        op, weights = ModuleCall.of(module, rule, path)
        return self._add_call(op, x, weights, output)

    def record_call(self, op: ModuleCall, x: _Traced, weights: Sequence[Tensor]) -> _Traced:
        if self.stepwise:
            return op.module(weights).forward(x)
        with torch._C.DisableTorchFunction():
            return self._add_call(op, x, weights, op(x.sample, weights))

    def _add_call(self, op: ModuleCall, x: _Traced, weights: Sequence[Tensor], output: object) -> _Traced:
        graph, source = self.graph, self.node_of(x)
        is_batch = type(output) is Tensor and output.ndim and len(output) == len(x) == graph.images
        if (
            not (isinstance(output, Tensor) and is_batch and output.numel())
            or graph.nodes[source].kind in operations.GATES
        ):
            raise CertificationError(
                "it must take one tensor of numbers and give one, with a row for each image"
            )
        self._require_same_type(output)
        if not graph.keeps_gradients:
            op = op.as_of_now(weights, tuple(x.shape[1:]))
        args = {"self": Result(source), "weights": [graph.constant(item, False) for item in weights]}
        return self._traced(output.detach(), graph.add(op, args, (1, *output.shape[1:])), [x])


def _is_traced(item: object) -> bool:
    return isinstance(item, _Traced)


def _sample(item: Any) -> Any:
    return item.sample if _is_traced(item) else item


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0


def is_being_traced(x: Tensor) -> bool:
    """Say whether this package or PyTorch is reading a network's operations, and not just running them."""
    by_torch = torch.compiler.is_compiling() or torch.jit.is_tracing()
    by_us = isinstance(torch.overrides._get_current_function_mode(), _Recorder) if not by_torch else False
    return (
        by_torch
        or by_us
        or isinstance(x, _Traced | torch.fx.Proxy)
        or torch._C._are_functorch_transforms_active()
    )


def name_place(x: Tensor, place: str) -> None:
    """For a module that replays a graph: say where the operations that follow came from."""
    if isinstance(x, _Traced):
        x.recorder.graph.places[-1] = place


def _watch(net: nn.Module, recorder: _Recorder, undo: ExitStack) -> None:
    """Follow which module runs, and take over the forward of those that bring their own bound."""
    places, inside = recorder.graph.places, set[nn.Module]()

    def enter(place: str, *_: object) -> None:
        places.append(place)

    def leave(*_: object) -> None:
        places.pop()

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    modules = [
        (path, part) for path, part in net.named_modules() if not isinstance(part, torch.jit.ScriptModule)
    ]
    for path, module in [] if recorder.stepwise else modules:
        if module not in inside and is_whole(module):
            forwards[module] = partial(recorder.intercept, module, rule_for(module), path)
            inside |= {*module.modules()} - {module}
        elif type(module) is NormalizedHead and is_intact(module):
            forwards[module] = partial(pooled_first, module)
    for path, module in modules:
        if module not in inside:
            undo.enter_context(
                module.register_forward_pre_hook(partial(enter, place_name(path, type(module).__name__)))
            )
            undo.enter_context(module.register_forward_hook(leave))
            if module in forwards:
                undo.callback(vars(module).pop, "forward")
                vars(module)["forward"] = forwards[module]


def record(net: nn.Module, x: Tensor, keeps_gradients: bool = False, stepwise: bool = False) -> Graph:
    """Record a pass. It sets hooks for a while, so give it a private copy.

    Only a batch of two or more shows whether images stay apart. With `keeps_gradients`, for training,
    the graph holds the weights themselves, and not copies.
    """
    recorder, sample, failure = _Recorder(x, keeps_gradients, stepwise), x.clone(), None
    built = recorder.graph
    try:
        with ExitStack() as undo:
            _watch(net, recorder, undo)
            with recorder:
                output = recorder.resolved(net(_Traced(recorder, sample, 0, _Memory(sample, 0))))
    except Exception as error:  # the user's code may raise anything
        if not recorder.refusals:
            where = f", in {built.places[-1]}" if built.places[-1] else ""
            raise CertificationError(
                f"Cannot certify: the network fails on a batch of shape {tuple(x.shape)}{where}: {error}"
            ) from error
        failure = error
    if recorder.refusals:
        more = Steps.refusals_in(Graph(built.nodes, [item.detach() for item in built.constants], 0))
        raise refusing(recorder.refusals + more) from failure
    if not isinstance(output, _Traced) or len(output) != len(x) or output.dtype != x.dtype:
        found = (
            f"{output.dtype} of shape {tuple(output.shape)}"
            if isinstance(output, Tensor)
            else f"a {type(output).__name__}"
        )
        raise CertificationError(
            "Cannot certify: the network must give one tensor that follows from its input, with the images "
            f"along its first dimension. For {len(x)} images it gives {found}"
        )
    try:
        return Graph(built.nodes, built.constants, recorder.node_of(output), stepwise)
    except CertificationError as error:
        raise recorder.refuse("return", error) from None
