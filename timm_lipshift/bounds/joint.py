"""Bounds on a chain of linear maps and activations as a whole, which beat the product of their norms.

An activation whose slopes lie in [m - w, m + w] changes by m times its input's change, plus a remainder that
is at most w times as long. The first part is linear, so the maps on both sides of it fuse (Combettes and
Pesquet).
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arithmetic import frobenius_up, gamma, rescaled, round_up
from .enclosure import Enclosure
from .matrix import cholesky_or_none, matrix_norm, row_distances

_UNDERFLOW = 2.0**-900
_SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)  # ECLipsE-Fast takes one half
_RANK, _ITERATIONS = 8, 60


class Slopes(NamedTuple):
    """The range of an activation's difference quotients."""

    low: float
    high: float

    @property
    def gain(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def spread(self) -> float:
        return round_up(max(self.high - self.middle, self.middle - self.low))


class Link(NamedTuple):
    """A map that changes by M times its input's change d, plus a remainder of at most `spread * |d|`."""

    pull: Callable[[Tensor], Tensor]
    """Takes rows A, [N, outputs], to A M, [N, inputs]."""
    error: float
    """Bounds the rounding of `pull`, per unit of A's Frobenius norm."""
    spread: float
    lipschitz: float
    """A Lipschitz bound on its input."""

    @classmethod
    def of_activation(cls, slopes: Slopes, lipschitz: float) -> "Link":
        return cls(lambda rows: rows * slopes.middle, gamma(1) * slopes.gain, slopes.spread, lipschitz)


class Ellipsoid(NamedTuple):
    """For every vector v, `v . z` has a Lipschitz constant of at most `|v R| + slack * |v|`."""

    factor: Tensor
    slack: float


def ellipsoid_of(
    matrix: Enclosure, lipschitz: float, links: Sequence[Link], typical: Tensor
) -> Ellipsoid | None:
    """Bound z = W h, where `lipschitz` bounds h, which comes from `links`, the last one first.

    Walking back leaves a sum of terms `c_k |v B_k|`. By Cauchy-Schwarz that is at most `|v F|`, where F holds
    each `c_k B_k / sqrt(p_k)` side by side and the shares p sum to 1.
    None means that the figures left float64's range.
    The shares are chosen to suit the vectors v in the rows of `typical`, which no proof depends on.
    """
    rows, slack, terms = matrix.value, matrix.error_norm() * lipschitz, []
    for link in links:
        lipschitz = link.lipschitz
        if link.spread:
            terms.append((rows, link.spread * lipschitz))
        slack += (link.error * frobenius_up(rows) + _UNDERFLOW) * lipschitz
        rows = link.pull(rows)
        if not rows.abs().max() < 2.0**400:
            return None
    terms.append((rows, lipschitz))
    if not 2.0**-400 < sum(frobenius_up(block) * weight for block, weight in terms) < 2.0**400:
        return None
    typical = rescaled(typical - typical.mean(0))[0]
    sizes = [frobenius_up(typical @ block) * weight + _UNDERFLOW for block, weight in terms]
    shares = [size / sum(sizes) + 2.0**-40 for size in sizes]
    total = sum(shares) * (1 + gamma(len(shares)))
    factors = [round_up(weight * math.sqrt(total / p)) for (_, weight), p in zip(terms, shares, strict=True)]
    wide = torch.cat([block * factor for (block, _), factor in zip(terms, factors, strict=True)], 1)
    return _compressed(wide, slack + gamma(1) * frobenius_up(wide))


def ellipsoid_after(
    inner: Ellipsoid, slopes: Slopes, matrix: Enclosure, lipschitz: float, typical: Tensor
) -> Ellipsoid | None:
    """Bound `W activation(z)` as ECLipsE does (Xu and Sivaranjani). `lipschitz` bounds the activation.

    But for the slack, z changes by `R u` with |u| <= 1, and the activation by `m R u + r`, |r| <= w |R u|.
    For any D, G and t > 0, that is `[G, I / t] [D u; t r] + (m R - G D) u`, and the stacked vector is at most
    as long as the norm of `[D; t w R]`. So D, G and t need no proof.
    """
    unit, scale = rescaled(inner.factor)
    values, vectors = torch.linalg.eigh(unit.T @ unit)
    rows, typical = matrix.value, rescaled(typical - typical.mean(0))[0] @ matrix.value
    if slopes.spread < 2.0**-20:
        return None

    def proposal(share: float) -> tuple[Tensor, Tensor, float]:
        roots = (1 - share * values / values[-1]).sqrt()
        t = math.sqrt(share / float(values[-1])) / slopes.spread
        return roots[:, None] * vectors.T, slopes.middle * unit @ vectors / roots, t

    def size(choice: tuple[Tensor, Tensor, float]) -> float:
        return math.hypot((typical @ choice[1]).norm(), typical.norm() / choice[2])

    d, g, t = min(map(proposal, _SHARES), key=size)
    stack = torch.cat([d, t * slopes.spread * unit])
    length = matrix_norm(Enclosure(stack, stack.abs(), 2))
    rounding = gamma(len(unit) + 4)
    terms = slopes.gain * frobenius_up(unit) + frobenius_up(g) * frobenius_up(d)
    residual = frobenius_up(slopes.middle * unit - g @ d) + rounding * terms
    # All that is left over is a vector in front of W, the rounding of `wide` too.
    left = (residual + rounding * length * (frobenius_up(g) + 1 / t)) * scale + slopes.gain * inner.slack
    wide = torch.cat([rows @ g, rows / t], 1) * (length * scale)
    return _compressed(wide, left * frobenius_up(rows) + matrix.error_norm() * lipschitz)


def _compressed(wide: Tensor, slack: float) -> Ellipsoid | None:
    """R is a Cholesky factor of `F F'` plus enough of the identity to outweigh the rounding of both."""
    if not 2.0**-400 < wide.abs().max() < 2.0**400:
        return None
    unit, scale = rescaled(wide)
    gram = unit @ unit.T
    gram.diagonal().add_(2 * gamma(sum(unit.shape) + 8) * frobenius_up(unit) ** 2)
    if (factor := cholesky_or_none(gram)) is None:
        return None
    return Ellipsoid(factor * scale, 2 * (slack + _UNDERFLOW))


def margins_within(ellipsoid: Ellipsoid) -> Tensor:
    """Bound each `z_i - z_j`: [K, K]."""
    distances = row_distances(Enclosure(ellipsoid.factor, ellipsoid.factor.abs()))
    return (distances + 2 * ellipsoid.slack) * (1 + gamma(2))


def margins_after(ellipsoid: Ellipsoid, slopes: Slopes, head: Enclosure, lipschitz: float) -> Tensor:
    """Bound each margin of `head @ activation(z)`, [K, K]. `lipschitz` bounds the activation's output.

    A margin with row d changes as `(d * s) . z` does, for slopes `s = m + w u` with each |u| <= 1. And
    `(d * s) R = [1, u] M`, where M has the row `m d R` above the rows `w d_i R_i`. For any y > 0, that is
    at most `|y| * |M / y|` long. So y needs no proof, and the best one solves LipSDP for this layer.
    """
    factor, factor_scale = rescaled(ellipsoid.factor)
    table = torch.zeros(len(head.value), len(head.value), dtype=torch.float64)
    for i, j in torch.combinations(torch.arange(len(table))).tolist():
        row, row_scale = rescaled(head.value[i] - head.value[j])
        value, magnitude = (
            torch.cat([(middle * d @ r)[None], slopes.spread * d[:, None] * r])
            for middle, d, r in ((slopes.middle, row, factor), (abs(slopes.middle), row.abs(), factor.abs()))
        )
        y = _proposed_lengths(value)[:, None]
        norm = matrix_norm(Enclosure(value / y, magnitude / y, len(row) + 4)) + 2.0**-500
        length = frobenius_up(row) * row_scale
        remainder = (
            ellipsoid.slack * slopes.gain * length + (gamma(1) * length + 2 * head.error_norm()) * lipschitz
        )
        table[i, j] = table[j, i] = round_up(
            norm * frobenius_up(y) * row_scale * factor_scale + remainder + _UNDERFLOW
        )
    return table


def _proposed_lengths(matrix: Tensor) -> Tensor:
    """Maximise `tr(V' M M' V)` over V with unit rows, by power steps, and read y off its multipliers."""
    unit = rescaled(matrix)[0]
    gram = unit @ unit.T
    # Of all random streams only raw bits never change, and a certificate must come out the same anywhere.
    pulled = torch.from_numpy(np.random.PCG64(0).random_raw((len(gram), _RANK)) / 2.0**63 - 1)
    for _ in range(_ITERATIONS):
        pulled = gram @ torch.nn.functional.normalize(pulled, dim=1, eps=1e-150)
    multipliers = pulled.norm(dim=1)
    return (multipliers + 1e-6 * multipliers.max() + 1e-30).sqrt()
