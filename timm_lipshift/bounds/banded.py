"""The norm of a 3x3 convolution M itself: `s * I - M'M` has a Cholesky factor only if s > |M|^2."""

import math
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .arithmetic import eigenvalue_bound, frobenius_up, gamma, round_up
from .matrix import cholesky_or_none

_FIRST_SLACK = 3e-4
_TOLERANCE = 1e-3  # of the squared norm, so the norm is within 0.05%


def banded_norm(kernel: Tensor, height: int, width: int) -> float:
    """Bound the norm for a float64 kernel whose largest entry in use is in [1/2, 1)."""
    if width > height:  # the band spans two rows of pixels, so keep rows short
        kernel, height, width = kernel.transpose(2, 3), width, height
    gram = _BandedGram(kernel, height, width)

    low, slack = max(0.25, _lanczos(kernel, height, width)), _FIRST_SLACK
    while not gram.is_below(high := low * (1 + slack)):
        low, slack = high, slack * 3
    while high > low * (1 + _TOLERANCE):
        middle = (low + high) / 2
        low, high = (low, middle) if gram.is_below(middle) else (middle, high)

    outputs, inputs = kernel.shape[:2]
    gram_error = gamma(9 * outputs) * (3 * frobenius_up(kernel)) ** 2
    return round_up(math.sqrt(eigenvalue_bound(high, inputs * height * width) + gram_error))


class _BandedGram:
    """M'M in blocks of one pixel by one pixel. Only pixels at most two apart meet."""

    def __init__(self, kernel: Tensor, height: int, width: int) -> None:
        self.taps = kernel.permute(2, 3, 0, 1).contiguous()
        self.height, self.width, self.channels = height, width, kernel.shape[1]
        self.products: dict[tuple[tuple[int, int], tuple[int, int]], Tensor] = {}

    def is_below(self, shift: float) -> bool:
        """Run left-looking Cholesky on `shift * I - M'M`, holding only the columns still in the band."""
        size, width = self.channels, self.width
        band: list[tuple[int, int, Tensor]] = []  # a column's pixel, its end, its part below the diagonal
        end = 0
        for pixel in range(self.height * width):
            y, x = divmod(pixel, width)
            end = max(end, min(y + 2, self.height - 1) * width + min(x + 2, width - 1) + 1)
            column = self._negated_column(pixel, end)
            column[:size].diagonal().add_(shift)
            band = [entry for entry in band if entry[1] > pixel]
            for earlier, _, below in band:
                rest = below[(pixel - earlier - 1) * size :]
                column[: len(rest)].addmm_(rest, rest[:size].T, alpha=-1)
            pivot = cholesky_or_none(column[:size])
            if pivot is None:
                return False
            band.append((pixel, end, torch.linalg.solve_triangular(pivot, column[size:].T, upper=False).T))
        return True

    def _negated_column(self, pixel: int, end: int) -> Tensor:
        column = self.taps.new_zeros(end - pixel, self.channels, self.channels)
        y, x = divmod(pixel, self.width)
        for out_y, out_x in self._neighbours(y, x):
            tap = (y - out_y + 1, x - out_x + 1)
            for other_y, other_x in self._neighbours(out_y, out_x):
                other = other_y * self.width + other_x
                if other >= pixel:
                    column[other - pixel] -= self._product((other_y - out_y + 1, other_x - out_x + 1), tap)
        return column.flatten(0, 1)

    def _neighbours(self, y: int, x: int) -> list[tuple[int, int]]:
        rows = range(max(y - 1, 0), min(y + 2, self.height))
        return list(product(rows, range(max(x - 1, 0), min(x + 2, self.width))))

    def _product(self, left: tuple[int, int], right: tuple[int, int]) -> Tensor:
        if (left, right) not in self.products:
            self.products[left, right] = self.taps[left].T @ self.taps[right]
        return self.products[left, right]


def _start(order: int) -> Tensor:
    """The bound's last digits follow the start, and of all random streams only raw bits never change."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(order) / 2.0**63 - 1)


def _lanczos(kernel: Tensor, height: int, width: int) -> float:
    """Propose the squared norm. A poor proposal costs more factorisations, and nothing else."""
    matrix, order = kernel.flatten(1), kernel.shape[1] * height * width
    steps = min(order, 200)
    basis, tridiagonal = kernel.new_zeros(steps, order), kernel.new_zeros(steps + 1, steps + 1)
    vector = _start(order)
    proposal = 0.0

    def image(vector: Tensor) -> Tensor:
        return F.unfold(vector.view(-1, height, width), 3, padding=1).T @ matrix.T

    for step in range(steps):
        basis[step] = vector / vector.norm()
        vector = F.fold((image(basis[step]) @ matrix).T, (height, width), 3, padding=1).flatten()
        known = basis[: step + 1]
        overlaps = known @ vector
        vector = vector - overlaps @ known
        vector = vector - (known @ vector) @ known  # one pass is too few where singular values crowd
        tridiagonal[step, step], tridiagonal[step + 1, step] = overlaps[-1], vector.norm()
        exhausted = step + 1 == steps or vector.norm() < 1e-7
        if exhausted or step % 8 == 7:
            values, vectors = torch.linalg.eigh(tridiagonal[: step + 1, : step + 1])
            previous, proposal = proposal, float(values[-1])
            if exhausted or proposal < previous * (1 + _FIRST_SLACK / 8):
                break
    # A gain that some input really has is never too high, whatever rounding did to the iteration.
    best = vectors[:, -1] @ known
    return float(image(best).square().sum() / best.square().sum())
