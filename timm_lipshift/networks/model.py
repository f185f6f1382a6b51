"""Give an ordinary network the guarantees of this package's own models."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import CertificationError, InputError
from ..proof import Certifiable, Size
from ..proof.arguments import as_size
from ..proof.cache import private_arithmetic
from ..proof.inference import strict_arithmetic, without_cudnn
from ..proof.limits import require_affordable_size
from .ends import Key, chosen_tensor, end_of, key_of_logits, tensors_in
from .graph import Graph, Node, Result, leaves, portable, restored
from .proof import GraphProof
from .recording import is_being_traced, name_place, record
from .state import State, private_copy

Channelwise = float | Sequence[float] | Tensor

_AGREEMENT = 1e-3


class _Record(NamedTuple):
    """What a model's network computed when it was last recorded, and what it held then."""

    graph: Graph | None
    """None if it was refused."""
    state: State


# Outside the models, so that a copied or pickled one never brings a bound with it.
_PROOFS: WeakKeyDictionary[nn.Module, GraphProof] = WeakKeyDictionary()
_RECORDS: WeakKeyDictionary[nn.Module, _Record] = WeakKeyDictionary()


def certifiable(
    net: nn.Module,
    input_size: Sequence[int] = (3, 32, 32),
    mean: Channelwise | None = None,
    std: Channelwise | None = None,
    classes: Sequence[str] | None = None,
    output: Key | None = None,
) -> "CertifiableNetwork":
    """Wrap a network, so that it takes [0, 1] pixels and has `certify` and `output_bounds`.

    The model shares the network's parameters, and trains as the network does. Raises `CertificationError`,
    naming the operation and its module, if the network does anything that has no proven bound.

    Args:
        net: It takes NCHW batches, normalised by `mean` and `std`.
        input_size: (channels, height, width). The proof is for this size alone.
        mean: One number, or one for each channel. It is applied inside the bound, as `std` is.
        std: Likewise.
        classes: The names of the classes, in the order of the logits. One logit has two classes.
        output: Where the network gives several tensors, the position or name of the one to certify.
            By default it is the one that plainly holds the logits.
    """
    model = CertifiableNetwork(net, input_size, mean, std, classes, output)
    model.layer_bounds()
    return model


class CertifiableNetwork(Certifiable):
    """What `certifiable` gives. Each call records the network anew, and proves it again if it has changed."""

    shape_arguments = ("graph",)
    source: str | None = None
    """The file or function that it was opened from."""
    _stepwise = False
    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        input_size: Sequence[int],
        mean: Channelwise | None = None,
        std: Channelwise | None = None,
        classes: Sequence[str] | None = None,
        output: Key | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise InputError(f"certifiable takes a torch.nn.Module, not a {type(net).__name__}")
        if len(size := as_size(input_size)) != 3:
            raise InputError(f"input_size must be (channels, height, width); got {input_size!r}")
        require_affordable_size(size, "An input")
        self.net, self.training, self.output = net, net.training, output
        self.in_chans, self.img_size = size[0], (size[1], size[2])
        like = self.like()
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, None if values is None else _by_channel(name, values, size[0], like))
        self._output_keys: list[Key] = []
        graph, copy = self._recorded()
        if keys := copy._output_keys:
            self.output = keys[0] if len(keys) == 1 else key_of_logits(dict(self._record_each(keys)))
            graph = self._recorded()[0]
        self._end = end_of(graph)
        self.num_classes = max(graph.nodes[graph.output].size, 2)
        if classes is not None:
            if isinstance(classes, str) or len(set(map(str, classes))) != len(classes):
                raise InputError("classes must be a list of distinct names")
            if len(classes) != self.num_classes:
                raise InputError(
                    f"The network has {self.num_classes} classes, but {len(classes)} names were given"
                )
            self.pretrained_cfg = {"label_names": list(map(str, classes))}

    def forward(self, x: Tensor) -> Tensor:
        """In eval mode, and at the proven size, the logits are those of the record that is proven."""
        if is_being_traced(x) or any(part.training for part in self.net.modules()):
            return self._through_net(x)
        with without_cudnn(x):
            is_open = x.shape[1:] == self._size() and not isinstance(self.net, _Replay)
            if not is_open or (graph := self._current_graph()) is None:
                return self._through_net(x)
            if not self._is_watched():
                return graph.run(x)
            # The network runs too, to give gradients and to call hooks. What it does to itself is no edit.
            live, logits = self._through_net(x), graph.run(x.detach())
            _RECORDS[self] = _Record(graph, State(self))
            return logits + (live - live.detach()).nan_to_num(0).reshape(logits.shape)

    def _current_graph(self) -> Graph | None:
        """Record again only after an edit: a network that is random could come out otherwise."""
        if (kept := _RECORDS.get(self)) is None or not kept.state.matches(self):
            state, graph = State(self), None
            with suppress(CertificationError):  # then there is no certificate to agree with
                graph = self._recorded()[0]
            kept = _RECORDS[self] = _Record(graph, state)
        return kept.graph

    def _is_watched(self) -> bool:
        """Say whether someone wants more of a pass than its logits, and their gradient to the pixels."""
        parts = list(self.net.modules())
        held = chain(self.parameters(), leaves([vars(part) for part in parts]))
        if torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in held):
            return True
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        return any(getattr(part, name) for part in parts for name in hooks)

    def _through_net(self, x: Tensor) -> Tensor:
        x = x if self.mean is None else x - self.mean
        result = self.net(x if self.std is None else x / self.std)
        if isinstance(result, Tensor) and (self.output is None or self.net.training):
            return result
        if self.output is not None:
            return chosen_tensor(result, self.output)
        # The constructor chooses among these. Or only training gives several, as with an auxiliary head.
        tensors = tensors_in(result)
        self._output_keys = ["logits"] if "logits" in tensors else list(tensors)
        return tensors[self._output_keys[0]] if tensors else result

    def _record_each(self, keys: Sequence[Key]) -> Iterator[tuple[Key, Graph]]:
        for key in keys:
            self.output = key
            with suppress(CertificationError):  # a tensor that does not follow from the images
                yield key, self._recorded()[0]

    def class_logits(self, outputs: Tensor) -> Tensor:
        return super().class_logits(self._end.undone(outputs))

    @property
    def trusted_rules(self) -> tuple[str, ...]:
        return self._proof().steps.trusted_rules

    def frozen(self) -> "CertifiableNetwork":
        """Give a model of just the proven operations, with all weights worked out and fixed, in eval mode."""
        proof, names = self._proof(), getattr(self, "pretrained_cfg", {}).get("label_names")
        with torch.inference_mode(False):
            model = CertifiableNetwork(_Replay(proof.graph), self._size(), classes=names).eval()
        model.source, model.value_range, model._stepwise = self.source, self.value_range, self._stepwise
        model._model_args = {"graph": proof.graph.form_digest()}  # type: ignore[assignment]
        _PROOFS[model] = proof  # it is compared before each use
        return model

    def _as_stepwise(self) -> "CertifiableNetwork":
        """Give the same network, to be recorded and proven as `Graph.stepwise` says."""
        model = shallow_copy(self)
        model._stepwise = True
        return model

    def extra_repr(self) -> str:
        """Attacks that are kept on disk go by this, and the weights alone do not fix the network."""
        return ", ".join(map(str, (self._size(), *getattr(self, "_model_args", {}).values())))

    def like(self) -> Tensor:
        """Give an empty tensor of the type and device that the network computes in."""
        held = (
            tensor for tensor in chain(self.net.parameters(), self.buffers()) if tensor.is_floating_point()
        )
        like = next(held, torch.empty(0))
        if like.dtype not in (torch.float32, torch.float64):
            raise CertificationError(
                f"Cannot certify a network that computes in {like.dtype}: its rounding could change a label "
                "inside the radius. Certify and run net.float()"
            )
        if like.is_meta or nn.parameter.is_lazy(like):
            raise CertificationError("Cannot certify a network whose weights have no values yet")
        return torch.empty(0, dtype=like.dtype, device=like.device)

    def _probe(self, images: int) -> Tensor:
        like, stream = self.like(), torch.Generator().manual_seed(0)
        pixels = torch.rand(images, *self._size(), generator=stream, dtype=like.dtype, device="cpu")
        return pixels.to(like.device)

    def _recorded(self) -> tuple[Graph, Any]:
        probe = self._probe(2)
        with torch.inference_mode(False), strict_arithmetic(probe.device):
            copy = private_copy(self)
            return _record(copy, probe), copy

    def _proof(self, size: Size | None = None) -> GraphProof:
        if size not in (None, self._size()):
            raise CertificationError(
                f"This network is proven for images of size {self._size()}, not {size}. "
                "Resize them, or call certifiable with that input_size"
            )
        state, (graph, copy), proof = State(self), self._recorded(), _PROOFS.get(self)
        if proof is None or not proof.graph.equals(graph) or not _is_like(proof.like(), self.like()):
            with torch.inference_mode(False), strict_arithmetic(self.like().device):
                with private_arithmetic():
                    proof = GraphProof(graph, self.like())
                self._require_repeatable(graph, _record(copy, self._probe(3)))
                _require_same_logits(graph, copy, self._probe(5))
                for x in (self._probe(1), self._probe(2).contiguous(memory_format=torch.channels_last)):
                    _require_same_if_it_runs(graph, copy, x)
            _PROOFS[self] = proof
        _RECORDS[self] = _Record(proof.graph, state)
        return proof

    def _require_repeatable(self, first: Graph, second: Graph) -> None:
        if first.equals(second):
            return
        # Weights that drift do so alike in two copies. Noise, however small, does not.
        twin = private_copy(fresh := private_copy(self))
        is_drift = _record(fresh, self._probe(2)).equals(_record(twin, self._probe(3)))
        if not (is_drift and first.has_form_of(second) and _constants_agree(first, second)):
            raise CertificationError(
                "Cannot certify: in eval mode, two passes of the network compute different functions. "
                "It is random, changes its own weights, or depends on the size of the batch"
            )
        warnings.warn(
            "This network changes its weights a little at each pass, even in eval mode, so certificates do "
            "not cover net(x). Predict with model(x) or model.frozen(), which hold them still",
            stacklevel=5,
        )


class _Replay(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.steps = [(portable(node.op), node.args, node.shape, node.place) for node in graph.nodes]
        self.output = graph.output
        # `torch.export.save` warns of a transposed weight.
        plain = (tensor.clone(memory_format=torch.contiguous_format) for tensor in graph.constants)
        self.constants = nn.ParameterList(nn.Parameter(tensor, False) for tensor in plain)

    def forward(self, x: Tensor) -> Tensor:
        nodes = [Node(restored(op), args, shape, place) for op, args, shape, place in self.steps]
        places = [*(node.place for node in nodes[1:]), ""]
        graph = Graph(nodes, list(self.constants), self.output)
        return graph.run(x, visit=lambda index, _: name_place(x, places[index]))


def _record(copy: Any, x: Tensor) -> Graph:
    return record(copy, x, stepwise=copy._stepwise)


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device)


def _by_channel(name: str, values: Any, channels: int, like: Tensor) -> Tensor:
    try:
        tensor = (
            torch.as_tensor(values, dtype=like.dtype, device=like.device).detach().reshape(-1, 1, 1).clone()
        )
    except (TypeError, ValueError, RuntimeError):
        tensor = like
    if (
        len(tensor) not in (1, channels)
        or not tensor.isfinite().all()
        or (name == "std" and tensor.min() <= 0)
    ):
        kind = "positive" if name == "std" else "finite"
        raise InputError(
            f"{name} must be one {kind} number, or one for each of {channels} channel(s); got {values!r}"
        )
    return tensor


def _own_pass(copy: Any, x: Tensor) -> object:
    """Run the network's own code in a private copy of the model, and not a record of it."""
    _RECORDS[copy] = _Record(None, State(copy))
    return copy(x.clone())


def _require_same_if_it_runs(graph: Graph, net: nn.Module, x: Tensor) -> None:
    """For one image, or another layout. Many networks fail on those, or squeeze them, which is harmless."""
    try:
        found = _own_pass(net, x)
    except Exception:  # the user's code may raise anything
        return
    expected, is_same = graph.run(x), False
    if isinstance(found, Tensor) and found.numel() == expected.numel():
        is_same = _agree(expected, found.reshape(expected.shape))
    with suppress(CertificationError):
        other = _record(net, x)
        is_same = is_same and _work(graph) == _work(other) and _constants_agree(graph, other)
    if not is_same:
        raise CertificationError(
            "Cannot certify: the network computes another function for "
            + ("a batch of one image" if len(x) == 1 else "images that lie channels-last in memory")
        )


def _work(graph: Graph) -> list[object]:
    """List all operations but reshapes, with their settings."""
    return [
        (node.op, [item for item in leaves(node.args) if not isinstance(item, Result)])
        for node in graph.nodes
        if node.kind != "reshape"
    ]


def _constants_agree(first: Graph, second: Graph) -> bool:
    return all(
        a.shape == b.shape and _agree(a, b) for a, b in zip(first.constants, second.constants, strict=True)
    )


def _require_same_logits(graph: Graph, net: nn.Module, x: Tensor) -> None:
    """A last check, for code that treats a recorded tensor unlike a plain one."""
    expected, found = graph.run(x), _own_pass(net, x)
    if not (isinstance(found, Tensor) and found.shape == expected.shape and _agree(expected, found)):
        raise CertificationError(
            "Cannot certify: the operations that were recorded do not give the network's own logits, "
            "or those are not finite"
        )


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _AGREEMENT * first.abs().max())
