"""Proven norms of dense matrices."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .arithmetic import eigenvalue_bound, gamma, rescaled, round_up
from .enclosure import Enclosure

_MOST_TABULATED_ROWS = 256
_CLOSE = 2.0**-12  # of two rows' squared lengths; above it, cancellation leaves nine digits


def matrix_norm(matrix: Enclosure) -> float:
    """Bound the largest singular value of a matrix, to about nine digits."""
    unit, scale = rescaled(matrix.value)
    norm = largest_norm([used_part(unit)[None]]) * scale if unit.any() else 0.0
    return round_up(norm + matrix.error_norm())


def used_part(matrix: Tensor) -> Tensor:
    """Drop the rows and columns of zeros, which changes no norm."""
    rows, columns = matrix.any(1), matrix.any(0)
    matrix = matrix if rows.all() or not rows.any() else matrix[rows]
    return matrix if columns.all() or not columns.any() else matrix[:, columns]


def largest_norm(batches: Iterable[Tensor]) -> float:
    """Bound the largest singular value in batches of float64 matrices, rescaled to entries near 1.

    An eigenvalue solver only proposes a figure. Cholesky proves it.
    """
    shift, bound = 0.125, 0.0
    for batch in batches:
        wide = batch if batch.shape[1] <= batch.shape[2] else batch.mT
        _, order, terms = wide.shape
        unproven = wide @ wide.mT
        gram_error = gamma(terms) * float(unproven.diagonal(0, 1, 2).sum(1).max())
        while len(unproven := unproven[~_are_below(unproven, shift)]):
            # Eigenvalues cost far more than a factor, and those of a few often settle all the others.
            chosen = torch.arange(len(unproven), device="cpu") % 8 == 0
            few, unproven = unproven[chosen], unproven[~chosen]
            proposal, slack = max(shift, float(torch.linalg.eigvalsh(few).max())), 2.0**-32
            while not _are_below(few, shift := proposal * (1 + slack)).all():
                slack *= 64
        bound = max(bound, round_up(math.sqrt(eigenvalue_bound(shift, order) + gram_error)))
    return bound


def cholesky_or_none(matrix: Tensor) -> Tensor | None:
    """Factor a symmetric matrix, read from its lower triangle."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    return factor if _succeeded(factor, info) else None


def _are_below(grams: Tensor, shift: float) -> Tensor:
    shifted = -grams
    shifted.diagonal(0, 1, 2).add_(shift)
    return _succeeded(*torch.linalg.cholesky_ex(shifted))


def _succeeded(factors: Tensor, info: Tensor) -> Tensor:
    """Not every LAPACK reports a NaN pivot."""
    pivots = factors.diagonal(0, -2, -1)
    return (info == 0) & ((pivots > 0) & pivots.isfinite()).all(-1)


def row_distances(matrix: Enclosure) -> Tensor:
    """Bound the l2 distance between each pair of rows."""
    return RowDistances(matrix).from_rows(torch.arange(len(matrix.value), device="cpu"))


class RowDistances:
    """Bounds on the l2 distances between a matrix's rows. Of many rows, only those asked for are computed."""

    def __init__(self, matrix: Enclosure) -> None:
        self._unit, self._scale = rescaled(matrix.value)
        self._error, self._squares = matrix.error_norm(), self._unit.square().sum(1)
        self.largest = float(self._raised(3 * self._squares.max().sqrt()))
        """No bound exceeds this."""
        self.lengths = self._raised(self._squares.sqrt())
        """Bounds on the rows' distances from zero."""
        few = len(self._unit) <= _MOST_TABULATED_ROWS
        self._table = self._raised(self._directly(self._unit)).fill_diagonal_(0) if few else None

    def __len__(self) -> int:
        return len(self._unit)

    def from_rows(self, rows: Tensor) -> Tensor:
        """Bound the distance from each of N rows to each of all K: [N, K]."""
        if self._table is not None:
            return self._table[rows]
        chosen, own = self._unit[rows], rows[:, None]
        lengths = self._squares[own] + self._squares
        squares = lengths - 2 * (chosen @ self._unit.T)
        distances = (squares + 2 * gamma(chosen.shape[1] + 4) * lengths).clamp_min(0).sqrt()
        if not torch.compiler.is_compiling():  # a graph cannot branch, and is only looser for it
            close = (squares < _CLOSE * lengths).scatter_(1, own, False).any(1)
            distances[close] = self._directly(chosen[close])
        return self._raised(distances).scatter(1, own, 0.0)

    def _directly(self, chosen: Tensor) -> Tensor:
        """Slower than a matrix product, which cancels for rows that nearly agree."""
        return torch.cdist(chosen, self._unit, compute_mode="donot_use_mm_for_euclid_dist")

    def _raised(self, distances: Tensor) -> Tensor:
        """The spare roundings cover this formula's own."""
        underflow = 2.0**-500
        return ((distances + underflow) * self._scale + 2 * self._error) * (
            1 + gamma(self._unit.shape[1] + 8)
        )
