"""Proven norms of dense matrices."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .arithmetic import eigenvalue_bound, frobenius_up, gamma, rescaled, round_up
from .enclosure import Enclosure


def matrix_norm(matrix: Enclosure) -> float:
    """Bound the largest singular value of a matrix, to about nine digits."""
    unit, scale = rescaled(matrix.value)
    norm = largest_norm([unit]) * scale if unit.any() else 0.0
    return round_up(norm + matrix.error_norm())


def largest_norm(matrices: Iterable[Tensor]) -> float:
    """Bound the largest singular value among float64 matrices of one shape, rescaled to entries near 1.

    An eigenvalue solver only proposes a figure. Cholesky proves it.
    """
    shift, bound = 0.125, 0.0
    for matrix in matrices:
        wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
        order, terms = wide.shape
        gram = wide @ wide.T
        if not _is_below(gram, shift):
            proposal, slack = max(shift, float(torch.linalg.eigvalsh(gram)[-1])), 2.0**-32
            while not _is_below(gram, shift := proposal * (1 + slack)):
                slack *= 64
        gram_error = gamma(terms) * frobenius_up(wide) ** 2
        bound = max(bound, round_up(math.sqrt(eigenvalue_bound(shift, order) + gram_error)))
    return bound


def cholesky_or_none(matrix: Tensor) -> Tensor | None:
    """Factor a symmetric matrix, read from its lower triangle. Not every LAPACK reports a NaN pivot."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    pivots = factor.diagonal()
    return factor if info == 0 and ((pivots > 0) & pivots.isfinite()).all() else None


def _is_below(gram: Tensor, shift: float) -> bool:
    shifted = -gram
    shifted.diagonal().add_(shift)
    return cholesky_or_none(shifted) is not None


def row_distances(matrix: Enclosure) -> Tensor:
    """Bound the l2 distance between each pair of rows."""
    unit, scale = rescaled(matrix.value)
    # Expanding the square into a matrix product would cancel for rows that nearly agree.
    distances = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
    underflow = 2.0**-500
    upper = ((distances + underflow) * scale + 2 * matrix.error_norm()) * (1 + gamma(unit.shape[1] + 8))
    return upper.nextafter(upper.new_tensor(math.inf)).fill_diagonal_(0)
