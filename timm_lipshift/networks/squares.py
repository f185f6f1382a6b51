"""Follow sums of squares to their root, as in l2 pooling. Only the root has a Lipschitz bound."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..bounds import product_up, round_up
from ..errors import CertificationError
from .graph import Graph, Node
from .linear import Scaling, number
from .pooling import AVERAGES, sums_of

PRODUCT = "a product of two activations has no Lipschitz bound, but for x * sigmoid(x) and l2 norms"
_HIGHEST_PEAK = 2.0**60


@dataclass(frozen=True)
class Squares:
    """Sums of the squares of some nodes' entries and of a constant, with no negative weight."""

    columns: tuple[tuple[int, float], ...]
    """Each such node, and the most weight that one of its entries has in all the sums together."""
    roundings: int = 1
    peak: float = 1.0
    """No value so far exceeds this many times the largest square, but for the constant."""
    constant: float = 0.0
    is_sign: bool = False
    """Only the sign of those sums, which `lp_pool2d` multiplies them by."""
    equal_to: int = -1
    """The first node with these same sums."""


def is_square(node: Node, known: Mapping[int, Squares]) -> bool:
    power = {"pow": node.args.get("exponent"), "sqrt": 0.5}.get(node.kind)
    if any(source in known for source in node.inputs):
        return power != 0.5
    return power == 2 or (node.kind == "mul" and len(node.inputs) == 2 and len(set(node.inputs)) == 1)


def squares_of(graph: Graph, index: int, known: Mapping[int, Squares], scaling: Scaling | None) -> Squares:
    node = graph.nodes[index]
    held = [known.get(source) for source in node.inputs]
    parts = [item for item in held if item and not item.is_sign]
    if not any(held):
        return Squares(((node.inputs[0], 1.0),), equal_to=index)
    if not parts:
        raise CertificationError(PRODUCT)
    sums, keeps_size = parts[0], all(graph.nodes[source].size == node.size for source in node.inputs)
    if node.kind in ("abs", "relu", "sign"):
        return replace(sums, is_sign=node.kind == "sign")
    if node.kind == "mul" and replace(sums, is_sign=True) in held:
        return sums
    if node.kind in AVERAGES:
        found = _weighted(sums, *sums_of(graph, node))
    elif node.kind in ("mul", "div", "add") and scaling and keeps_size and _is_positive(scaling):
        found = _weighted(sums, scaling.gain, scaling.gain, 1)
        found = replace(found, constant=round_up(found.constant + float(scaling.offset.magnitude.max())))
    elif node.kind == "add" and len(parts) == 2 and keeps_size and number(node.args["alpha"]) == 1:
        other = parts[1]
        found = Squares(
            tuple(
                (i, round_up(weight))
                for i, weight in (Counter(dict(sums.columns)) + Counter(dict(other.columns))).items()
            ),
            max(sums.roundings, other.roundings) + 1,
            sums.peak + other.peak,
            round_up(sums.constant + other.constant),
        )
    else:
        raise CertificationError(PRODUCT)
    if max(found.peak, found.constant) > _HIGHEST_PEAK:
        raise CertificationError("it scales squares so far that they could overflow")
    return replace(found, equal_to=index)


def _is_positive(scaling: Scaling) -> bool:
    return bool(scaling.scale.value.min() > 0 and scaling.offset.value.min() >= 0)


def _weighted(sums: Squares, rows: float, columns: float, terms: int) -> Squares:
    return Squares(
        tuple((source, product_up([weight, columns])) for source, weight in sums.columns),
        sums.roundings + terms + 2,
        sums.peak * max(rows, terms),
        sums.constant * max(rows, terms),
    )
