"""Read the functions that act on each entry by itself, with their slopes and their rounding."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..bounds import round_up
from ..bounds.entrywise import CURVES, Roundings, counted_roundings, curve_roundings, with_jump
from ..bounds.joint import Slopes
from ..errors import CertificationError
from .graph import Constant, Graph, Node
from .linear import Scaling, constant, number

_EXACT = {"relu": Slopes(0, 1), "abs": Slopes(-1, 1), "neg": Slopes(-1, -1)}
_CLAMPS = {"hardtanh", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
_SELF_GATED = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


class Activation(NamedTuple):
    source: int
    slopes: Slopes
    roundings: Roundings | None = None


def activation_of(graph: Graph, node: Node, scalings: Mapping[int, Scaling]) -> Activation | None:
    if node.kind == "mul" and len(node.inputs) == 2:
        return _self_gated(graph, node, scalings)
    if len(node.inputs) != 1 or not (found := _slopes(graph, node)):
        return None
    if node.size != graph.nodes[node.inputs[0]].size:
        raise CertificationError("its constant is larger than its input")
    return Activation(node.inputs[0], *found)


def _slopes(graph: Graph, node: Node) -> tuple[Slopes, Roundings | None] | None:
    kind, args, entries = node.kind, node.args, node.size
    if kind in _EXACT:
        return _EXACT[kind], None
    if kind in CURVES:
        return CURVES[kind], curve_roundings(entries, max(1.0, CURVES[kind].gain))
    if kind in ("leaky_relu", "_prelu_kernel"):
        leak = constant(graph, args["negative_slope" if kind == "leaky_relu" else "weight"]).value
        slopes = Slopes(min(float(leak.min()), 1), max(float(leak.max()), 1))
        return slopes, counted_roundings(entries, 2, slopes.gain)
    if kind == "elu":
        alpha, scale, rate = (_moderate(args[name]) for name in ("alpha", "scale", "input_scale"))
        slopes = Slopes(0, round_up(scale * max(1, alpha * rate)))
        return slopes, curve_roundings(entries, slopes.gain, alpha * scale)
    if kind == "celu":
        return Slopes(0, 1), curve_roundings(entries, 1.0, _moderate(args["alpha"]))
    if kind == "softplus":
        beta, threshold = _moderate(args["beta"]), number(args["threshold"])
        if not 15 <= threshold <= 80:
            raise CertificationError("it jumps at a threshold under 15, and overflows below one over 80")
        # Past the threshold PyTorch gives x itself, which is lower by less than exp(-threshold) / beta.
        jump = 2 * math.exp(-threshold) / beta * math.sqrt(entries)
        return Slopes(0, 1), with_jump(curve_roundings(entries, 1.0, 1 / beta), 0.0, jump)
    if kind == "softshrink":
        return Slopes(0, 1), counted_roundings(entries, 2, 1.0, number(args["lambd"]) * math.sqrt(entries))
    if kind in _CLAMPS:
        given = [value for value in args.values() if isinstance(value, Constant | int | float)]
        ends = [constant(graph, end).value for end in given if end not in (math.inf, -math.inf)]
        if (
            args.get("min", args.get("min_val")) == math.inf
            or args.get("max", args.get("max_val")) == -math.inf
        ):
            raise CertificationError("its output is infinite")
        # An end that float32 cannot hold moves by a rounding.
        moved = [float(end.abs().max()) for end in ends if not end.float().double().equal(end)]
        offset = max(moved, default=0) * math.sqrt(entries)
        return Slopes(0, 1), counted_roundings(entries, 1, 1.0, offset) if moved else None
    return None


def _moderate(value: object) -> float:
    if not 2.0**-20 < number(value) < 2.0**20:
        raise CertificationError("it is only covered for positive constants of moderate size")
    return number(value)


def _self_gated(graph: Graph, node: Node, scalings: Mapping[int, Scaling]) -> Activation | None:
    """Read `x * sigmoid(b * x)`. Its slope at x is SiLU's at `b * x`, whatever b is.

    The gate lies in [0, 1] and errs by a small absolute amount, so the product errs in proportion to x.
    """
    for x, gate in (node.inputs, node.inputs[::-1]):
        if curve := _SELF_GATED.get(graph.nodes[gate].kind):
            inner = graph.nodes[gate].inputs[0]
            if inner != x and (scaling := scalings.get(inner)) and not scaling.offset.magnitude.any():
                inner = scaling.source
            if inner == x and graph.nodes[x].shape == node.shape:
                return Activation(x, CURVES[curve], curve_roundings(node.size, CURVES[curve].gain, more=12))
    return None
