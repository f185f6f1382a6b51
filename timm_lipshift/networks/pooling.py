"""Read poolings of any rank: the sums of an average's weights, and how the windows of a maximum overlap."""

import math

from ..bounds.entrywise import largest_sums, most_adaptive_windows
from ..bounds.strided import most_windows
from ..errors import CertificationError
from .graph import Graph, Node
from .linear import per_axis

AVERAGES = {
    "avg_pool2d",
    "avg_pool3d",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
    "col2im",
    "mean",
    "sum",
}
"""Linear maps with no negative weight."""
MAXIMA = {"max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"}


def sums_of(graph: Graph, node: Node) -> tuple[float, float, int]:
    """Give an average's largest row sum and column sum, and the most terms in a row."""
    source = node.inputs[0]
    shape, terms = graph.nodes[source].shape, graph.nodes[source].size // node.size
    if "kernel_size" in node.args:
        terms = math.prod(per_axis(node.args["kernel_size"], len(node.shape) - 2))
        if (divisor := node.args.get("divisor_override")) is not None and divisor < 1:
            raise CertificationError("its divisor is not positive")
    elif "output_size" in node.args:
        terms = math.prod(side // count + 2 for side, count in zip(shape[2:], node.shape[2:], strict=True))
    return *largest_sums(lambda x: node.run({source: x}, []), shape), terms


def overlap_of(graph: Graph, node: Node) -> int:
    """Count the most windows of a max pooling that hold one pixel."""
    args, sides = node.args, graph.nodes[node.inputs[0]].shape[2:]
    if "output_size" in args:
        return math.prod(map(most_adaptive_windows, sides, node.shape[2:]))
    settings = (args["kernel_size"], args["stride"] or args["kernel_size"], args["dilation"])
    return math.prod(map(most_windows, *(per_axis(values, len(sides)) for values in settings)))
