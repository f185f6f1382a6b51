"""Record all that a network does to its input, below Python, where hooks and aliases cannot hide anything.

The network is given a tensor whose values it cannot read. So whatever else it computes, such as a
parametrised weight, is a constant, and its path through the code is the same for every image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bounds.strided import Axis
from ..errors import CertificationError
from ..proof.limits import require_affordable_map, require_affordable_size
from . import operations
from .graph import (
    Constant,
    Graph,
    Node,
    Result,
    call,
    kind_of,
    leaves,
    mapped,
    named_arguments,
    place_name,
    refusal,
)
from .linear import pair
from .operations import aten

_PADS = (F.pad, torch._C._nn.pad, aten.pad.default)
_LINEARS = (F.linear, aten.linear.default)
_READS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    writes: int = 0


class _Traced(Tensor):
    """Stands for a node's result. It has no storage of its own."""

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
                raise args[0].recorder.refuse(func.__name__, "it reaches into an activation's memory")
            if func in _PADS and args:  # below this, circular padding is a series of writes to views
                return args[0].recorder.record(aten.pad.default, args, kwargs)
            if func in _LINEARS and args:  # or it could become a product of batches
                args = (args[0].contiguous(), *args[1:])
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        traced = next(item for item in leaves([args, kwargs]) if isinstance(item, _Traced))
        with torch._C.DisableTorchFunctionSubclass():
            return traced.recorder.record(func, args, kwargs or {})


class _Recorder:
    def __init__(self, x: Tensor, keeps_gradients: bool) -> None:
        self.keeps_gradients = keeps_gradients
        self.images, self.dtype, self.device = len(x), x.dtype, x.device
        self.nodes = [Node(None, {}, (1, *x.shape[1:]))]
        self.constants: list[Tensor] = []
        self.places = [""]
        self.refused: CertificationError | None = None

    def refuse(self, kind: str, reason: object) -> CertificationError:
        """Remember it, since the network could catch the error and go another way."""
        self.refused = self.refused or refusal(kind, self.places[-1], reason)
        return self.refused

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            named = named_arguments(op, args, kwargs)
            if operations.changes_nothing(op, named):
                return named["self"]
            if twin := operations.out_of_place(op):
                return self._write(named["self"], named.get("other"), self._record(twin, named))
            return self._record(op, named)
        except CertificationError as error:
            raise self.refuse(kind_of(op), error) from None

    def node_of(self, x: _Traced) -> int:
        if x.recorder is not self:
            raise CertificationError("it uses an activation that was kept from an earlier pass")
        if x.node is None:
            raise CertificationError("it uses the positions of maxima or of sorted entries, which jump")
        if x.writes_seen != x.memory.writes:
            raise CertificationError("its input was changed in place through a view. Write that out of place")
        return x.node

    def _write(self, target: Tensor, other: object, result: _Traced) -> _Traced:
        if not isinstance(target, _Traced) or target.shape != result.shape:
            raise CertificationError("it writes activations into a tensor that does not come from the input")
        if isinstance(other, _Traced) and other is not target and other.memory is target.memory:
            raise CertificationError("it may read entries that it has just written. Write that out of place")
        target.memory.writes += 1
        target.node, target.writes_seen = result.node, target.memory.writes
        return target

    def _record(self, given: Any, given_args: dict[str, Any]) -> Any:
        op, args = operations.plain_form(given, given_args)
        if op not in operations.KNOWN | operations.COPIES | operations.RESHAPES | operations.SPLITS:
            raise CertificationError(operations.reason_against(op))
        varying = {name for name, value in args.items() if any(map(_is_traced, leaves(value)))}
        operations.check_arguments(op, args, varying)
        inputs = list(filter(_is_traced, leaves(args)))
        first = [self.node_of(x) for x in inputs][0]
        if op is aten.convolution.default and not args["transposed"]:
            self._require_affordable_convolution(self.nodes[first], args)
        output = call(given, mapped(given_args, lambda item: item.sample if _is_traced(item) else item))

        def traced(sample: Tensor, node: int | None) -> _Traced:
            address = sample.untyped_storage().data_ptr()
            shared = (x.memory for x in inputs if x.sample.untyped_storage().data_ptr() == address)
            return _Traced(self, sample, node, next(shared, _Memory()))

        if op in operations.SPLITS:
            nodes = self._split(op, args, output)
            return [traced(part, node) for part, node in zip(output, nodes, strict=True)]
        main, *others = [output] if isinstance(output, Tensor) else output
        if (main.dtype, main.device) != (self.dtype, self.device):
            raise CertificationError(
                f"it turns {self.dtype} on {self.device} into {main.dtype} on {main.device}"
            )
        keeps_all = op in operations.COPIES | operations.RESHAPES or op is aten.slice.Tensor
        node = first if keeps_all and main.shape == inputs[0].shape else self._add(op, args, main)
        result = traced(main, node)
        return (result, *(traced(other, None) for other in others)) if others else result

    def _require_affordable_convolution(self, source: Node, args: dict[str, Any]) -> None:
        """Before it runs. Unless it is one matrix for each patch, it is proven frequency by frequency."""
        settings = (pair(args[name]) for name in ("stride", "dilation", "padding"))
        sides = zip(source.shape[2:], args["weight"].shape[2:], *settings, strict=True)
        axes = [
            Axis(pixels, (pixels + 2 * pad - gap * (taps - 1) - 1) // stride + 1, taps, stride, gap, pad)
            for pixels, taps, stride, gap, pad in sides
        ]
        require_affordable_size((len(args["weight"]), *(axis.outputs for axis in axes)), "An output")
        # A map counts the same whether the convolution pads it, or an operation before.
        bare = self.nodes[source.inputs[0]] if source.kind == "pad" else source
        counts = (
            max(axis.outputs, pixels // axis.stride) if axis.grid() > 1 else 1
            for axis, pixels in zip(axes, bare.shape[2:], strict=True)
        )
        require_affordable_map(*counts)

    def _split(self, op: Any, args: dict[str, Any], parts: list[Tensor]) -> list[int]:
        nodes, start, along = [], 0, {"self": args["self"], "dim": args["dim"]}
        for index, part in enumerate(parts):
            if op is aten.unbind.int:
                nodes.append(self._add(aten.select.int, along | {"index": index}, part))
            else:
                span = {"start": start, "end": (start := start + part.shape[args["dim"]]), "step": 1}
                nodes.append(self._add(aten.slice.Tensor, along | span, part))
        return nodes

    def _add(self, op: Any, args: dict[str, Any], output: Tensor) -> int:
        if not output.numel():
            raise CertificationError("its output is empty")
        if op in operations.RESHAPES:
            operations.check_reshape(output, self.images)
            op, args = aten.reshape.default, {"self": args["self"], "shape": [-1, *output.shape[1:]]}
        else:
            operations.check_rows(op, args, list(filter(_is_traced, leaves(args))), output)
        if op is aten.expand.default:
            args = args | {"size": [-1, *output.shape[1:]]}
        shape = (len(output) // self.images, *output.shape[1:])
        require_affordable_size(shape, "An output")
        self.nodes.append(Node(op, mapped(args, partial(self._reference, op)), shape, self.places[-1]))
        return len(self.nodes) - 1

    def _reference(self, op: Any, item: object) -> object:
        if isinstance(item, _Traced):
            return Result(self.node_of(item))
        if not isinstance(item, Tensor):
            return item
        if type(item) not in (Tensor, nn.Parameter) or item.layout != torch.strided or item.is_meta:
            raise CertificationError("its weights are not a plain dense tensor")
        is_kept = item.is_floating_point() or op is aten.index_select.default
        if not (self.keeps_gradients and item.requires_grad):
            item = item.detach().to(item.dtype if is_kept else self.dtype, copy=True)
        self.constants.append(item)
        return Constant(len(self.constants) - 1)


def _is_traced(item: object) -> bool:
    return isinstance(item, _Traced)


def is_being_traced(x: Tensor) -> bool:
    """Say whether this package or PyTorch is reading a network's operations, and not just running them."""
    by_torch = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return by_torch or isinstance(x, _Traced | torch.fx.Proxy) or torch._C._are_functorch_transforms_active()


def name_place(x: Tensor, place: str) -> None:
    """For a module that replays a graph: say where the operations that follow came from."""
    if isinstance(x, _Traced):
        x.recorder.places[-1] = place


def record(net: nn.Module, x: Tensor, keeps_gradients: bool = False) -> Graph:
    """Record a pass. It sets hooks for a while, so give it a private copy.

    Only a batch of two or more shows whether images stay apart. With `keeps_gradients`, for training,
    the graph holds the weights themselves, and not copies.
    """
    recorder, handles = _Recorder(x, keeps_gradients), []

    def enter(place: str, *_: object) -> None:
        recorder.places.append(place)

    def leave(*_: object) -> None:
        recorder.places.pop()

    for path, module in net.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            handles.append(
                module.register_forward_pre_hook(partial(enter, place_name(path, type(module).__name__)))
            )
            handles.append(module.register_forward_hook(leave))
    try:
        logits = net(_Traced(recorder, x.clone(), 0, _Memory()))
    except Exception as error:  # the user's code may raise anything
        where = f", in {recorder.places[-1]}" if recorder.places[-1] else ""
        raise recorder.refused or CertificationError(
            f"Cannot certify: the network fails on a batch of shape {tuple(x.shape)}{where}: {error}"
        ) from error
    finally:
        for handle in handles:
            handle.remove()
    if recorder.refused:
        raise recorder.refused
    if not isinstance(logits, _Traced) or len(logits) != len(x):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise CertificationError(
            "Cannot certify: the network must give one tensor that follows from its input, with the images "
            f"along its first dimension. For {len(x)} images it gives {found}"
        )
    try:
        return Graph(recorder.nodes, recorder.constants, recorder.node_of(logits))
    except CertificationError as error:
        raise refusal("return", "", error) from None
