"""Bound the exponential series of a skew-symmetric map as a whole, as in SOC (Singla and Feizi 2021).

If `A' = -A`, then A is normal with eigenvalues `i t`, where `|t| <= |A|`. So the norm of a polynomial in A is
the polynomial's largest modulus there. The exponential has modulus 1, and its series up to degree n differs
from it by at most `|t|^(n + 1) / (n + 1)!`. Coefficients are kept as exact fractions.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import zip_longest
from typing import NamedTuple

from ..bounds import round_up
from .graph import Graph, Node
from .linear import Linear

_HIGHEST_DEGREE = 40


class Polynomial(NamedTuple):
    """A polynomial in the map of node `first`, applied to node `source`. Biases change no bound."""

    source: int
    first: int
    coefficients: tuple[Fraction, ...]

    def gain(self, norm: float) -> float:
        """Bound it by the exponential that begins alike, given a bound on the map."""
        height, slope, t = *self.coefficients[:2], Fraction(norm)
        rate, count = slope / height if height else Fraction(0), len(self.coefficients)
        total = abs(height) * (1 + abs(rate * t) ** count / math.factorial(count))
        for k, coefficient in enumerate(self.coefficients):
            total += abs(coefficient - height * rate**k / math.factorial(k)) * t**k
        return round_up(float(total)) if total < 2**500 else math.inf


def polynomials_in(graph: Graph, linears: Mapping[int, Linear]) -> dict[int, Polynomial]:
    """Give each node of a series that applies one skew-symmetric map again and again."""
    found: dict[int, Polynomial] = {}
    for index, node in enumerate(graph.nodes):
        if linear := linears.get(index):
            last = found.get(linear.source)
            if (
                last
                and len(last.coefficients) <= _HIGHEST_DEGREE
                and _is_multiple(linear, linears[last.first], 1)
            ):
                found[index] = last._replace(coefficients=(Fraction(0), *last.coefficients))
            elif node.shape == graph.nodes[linear.source].shape and _is_multiple(
                linear.adjoint(), linear, -1
            ):
                found[index] = Polynomial(linear.source, index, (Fraction(0), Fraction(1)))
        elif any(source in found for source in node.inputs) and (combined := _combined(node, found)):
            found[index] = combined
    repeated = {each.first for each in found.values() if len(each.coefficients) > 2}
    return {index: each for index, each in found.items() if each.first in repeated}


def _is_multiple(first: Linear | None, second: Linear, sign: int) -> bool:
    return (
        first is not None
        and (first.axes, first.groups, first.is_transposed)
        == (second.axes, second.groups, second.is_transposed)
        and first.kernel.value.equal(sign * second.kernel.value)
        and bool(first.kernel.value.any())
    )


def _combined(node: Node, found: Mapping[int, Polynomial]) -> Polynomial | None:
    known = max((found[source] for source in node.inputs if source in found), key=lambda each: each.first)
    factor = node.args.get("alpha" if node.kind == "add" else "other")
    if not (isinstance(factor, int | float) and 2.0**-100 < abs(factor) < 2.0**100):
        return None
    if node.kind in ("mul", "div"):
        scale = Fraction(factor) ** (1 if node.kind == "mul" else -1)
        return known._replace(coefficients=tuple(scale * value for value in known.coefficients))
    identity = known._replace(coefficients=(Fraction(1),))
    parts = [identity if source == known.source else found.get(source) for source in node.inputs]
    if node.kind != "add" or len(parts) != 2 or any(part is None or part[:2] != known[:2] for part in parts):
        return None
    pairs = zip_longest(*(part.coefficients for part in parts if part), fillvalue=Fraction(0))
    return known._replace(coefficients=tuple(own + Fraction(factor) * other for own, other in pairs))
