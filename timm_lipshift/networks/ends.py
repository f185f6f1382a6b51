"""The ordinary ways in which a network ends: logits inside a tuple or an object, and a last softmax."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CertificationError
from .graph import Graph

Key = int | str
"""A place in a tuple, a key in a mapping, or an attribute."""

_PROBABILITIES = ("_softmax", "_log_softmax", "sigmoid", "hardsigmoid", "log_sigmoid_forward")
_PRODUCTS = ("convolution", "addmm", "mm")


def tensors_in(output: object) -> dict[Key, Tensor]:
    """List the tensors that a network's result holds, by position and by name. A scalar is no output."""
    items: dict[Key, object] = {}
    if isinstance(output, tuple | list):
        items = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        items = dict(output if isinstance(output, Mapping) else getattr(output, "__dict__", {}))
    return {key: item for key, item in items.items() if isinstance(item, Tensor) and item.ndim}


def chosen_tensor(output: object, key: Key) -> Tensor:
    tensors = tensors_in(output)
    found = tensors.get(key)
    if isinstance(key, int) and isinstance(output, tuple | list) and -len(output) <= key < len(output):
        found = output[key]
    if not isinstance(found, Tensor):
        raise CertificationError(f"output={key!r} names no tensor in its result, which has {list(tensors)}")
    return found


def key_of_logits(graphs: Mapping[Key, Graph]) -> Key:
    """Tell the logits from features and the like, given a record of each tensor in a network's result.

    Features are what a tensor of another shape is computed from. The logits must be the first of the others,
    and none of those may be smaller.
    """
    shapes = {key: graph.nodes[graph.output].shape for key, graph in graphs.items()}
    sources = {key: _sources(graph) for key, graph in graphs.items()}
    sizes = {
        key: graph.nodes[graph.output].size
        for key, graph in graphs.items()
        if not any(graph.output in sources[other] and shapes[other] != shapes[key] for other in graphs)
    }
    first = next(iter(sizes))
    if sizes[first] > min(sizes.values()):
        choices = ", ".join(f"output={key!r} of size {shapes[key][1:]}" for key in graphs)
        raise CertificationError(
            f"Cannot certify: the network gives several tensors. Tell certifiable which is meant: {choices}"
        )
    return first


def _sources(graph: Graph, stops: Container[str] = ()) -> set[int]:
    """Give the nodes that the output is computed from, back to the first of a kind in `stops`."""
    found = {graph.output}
    for index in range(graph.output, 0, -1):
        if index in found and graph.nodes[index].kind not in stops:
            found.update(graph.nodes[index].inputs)
    return found


class End(NamedTuple):
    """Where a graph's logits are, and what turns them into its outputs without changing the label."""

    logits: int
    kind: str = ""
    """`_softmax`, `_log_softmax`, `sigmoid`, or nothing."""
    node: int = 0
    """That operation's node."""
    no_label: str = ""
    """Why the outputs give no label, if they do not."""

    def undone(self, outputs: Tensor) -> Tensor:
        """Give logits with the same margins as those that these outputs came from."""
        if self.kind == "sigmoid":
            return torch.logit(outputs, torch.finfo(outputs.dtype).eps)
        return (
            outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log() if self.kind == "_softmax" else outputs
        )


def end_of(graph: Graph) -> End:
    """Look through a softmax over all the outputs, or a sigmoid of the only one."""
    index, output = graph.output, graph.nodes[graph.output]
    if len(output.shape) > 2:
        return End(index, no_label=f"each image gets outputs of size {output.shape[1:]}, not a row of logits")
    while graph.nodes[index].kind in ("reshape", "select", "slice"):  # these keep the entries' order
        index = graph.nodes[index].inputs[0]
    last = graph.nodes[index]
    if last.kind in ("_softmax", "_log_softmax", "sigmoid"):
        together = 1 if last.kind == "sigmoid" else last.shape[last.args["dim"]]
        if together == last.size == output.size and (together > 1 or last.kind == "sigmoid"):
            return End(last.inputs[0], last.kind, index)
    if output.size == 1 and any(graph.nodes[i].kind in _PROBABILITIES for i in _sources(graph, _PRODUCTS)):
        # Its sign could give every image the same label, with a large radius.
        why = "its one output is one of several probabilities, or is worked out from probabilities"
        return End(graph.output, no_label=why)
    return End(graph.output)
