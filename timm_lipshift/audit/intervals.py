"""Confidence intervals, and fair samples, where images come in groups such as the photos of one part."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv


def confidence_interval(count: float, total: float) -> list[float]:
    """Give the Clopper-Pearson interval, at 95%, of a share of independent trials."""
    low = betaincinv(count, total - count + 1, 0.025) if count else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return [float(low), float(high)]


def grouped_interval(hits: ArrayLike, groups: ArrayLike) -> list[float]:
    """Give the 95% interval of the share of images that are `hits`. A group counts as one trial at most.

    Groups of unequal size count as fewer: by Kish's formula, or by the variance between them if that gives
    fewer still (Korn and Graubard 1998).
    """
    hits, places = np.asarray(hits, dtype=bool), np.unique(groups, return_inverse=True)[1]
    sizes, share = np.bincount(places), float(hits.mean())
    if len(sizes) == len(hits):
        return confidence_interval(int(hits.sum()), len(hits))
    trials = len(hits) ** 2 / np.square(sizes).sum()
    if variance := np.square(np.bincount(places, hits) - share * sizes).sum() / len(hits) ** 2:
        trials = min(trials, share * (1 - share) / variance)
    return confidence_interval(share * trials, trials)


def group_numbers(groups: Sequence[int | None]) -> np.ndarray:
    """Give each image that has no group a number of its own."""
    return np.array([-1 - index if group is None else group for index, group in enumerate(groups)], dtype=int)


def seeded_order(count: int) -> np.ndarray:
    # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this order.
    return np.random.PCG64(0).random_raw(count).argsort()


def one_from_each(groups: np.ndarray) -> np.ndarray:
    """Give the places of one seeded image of each group. Those are independent, as a guarantee needs."""
    order = seeded_order(len(groups))
    return np.sort(order[np.unique(groups[order], return_index=True)[1]])
