"""What abstaining below a radius buys, and a threshold whose accuracy is guaranteed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..data.groups import joined, link_equal
from ..errors import CheckFailedError
from .figures import share_text
from .intervals import confidence_interval, group_numbers, one_from_each
from .policy import abstains
from .records import ImageRecord

CONFIDENCE = 0.95
_SHARES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)
# Each row, with those for 0 and eps, takes an equal part of the risk. So any may be picked after seeing all.
_RISK = (1 - CONFIDENCE) / (len(_SHARES) + 2)


class ThresholdRow(NamedTuple):
    """Of so many `images`, those `answered` have a radius above `threshold`."""

    threshold: float
    images: int
    answered: int
    right: int

    @property
    def share(self) -> float:
        return self.answered / self.images

    @property
    def share_interval(self) -> list[float]:
        return confidence_interval(self.answered, self.images)

    @property
    def accuracy(self) -> float:
        return self.right / self.answered

    @property
    def accuracy_interval(self) -> list[float]:
        return confidence_interval(self.right, self.answered)

    @property
    def guaranteed(self) -> float:
        """A lower limit on the accuracy of future answers. With `CONFIDENCE`, all rows' hold at once."""
        return float(betaincinv(self.right, self.answered - self.right + 1, _RISK)) if self.right else 0.0


def independent(images: Sequence[ImageRecord]) -> list[int]:
    """Give the places of the images that a guarantee may count: one from each group, or set of copies."""
    places, numbers = np.arange(len(images)), group_numbers([image.group for image in images])
    links = [link_equal(places, keys) for keys in (numbers, np.array([image.sha256 for image in images]))]
    return one_from_each(joined(places, links)).tolist()


def threshold_table(radii: Sequence[float], right: Sequence[bool], eps: float) -> list[ThresholdRow]:
    """Give a row for 0, for `eps`, and for radii at fixed ranks.

    No label enters a threshold, so the images above it are a fair sample of all images above it.
    """
    ranked = sorted(radii, reverse=True)
    thresholds = {0.0, eps, *(ranked[int(share * len(ranked))] for share in _SHARES)}
    rows = (row_at(threshold, radii, right) for threshold in sorted(thresholds))
    return [row for row in rows if row.answered]


def row_at(threshold: float, radii: Sequence[float], right: Sequence[bool]) -> ThresholdRow:
    answered = ~abstains(np.array(radii), threshold, False)
    return ThresholdRow(threshold, len(radii), int(answered.sum()), int(np.array(right)[answered].sum()))


def row_for(target: float, table: Sequence[ThresholdRow]) -> ThresholdRow:
    """Give the row that answers most while its accuracy is guaranteed to reach `target`."""
    for row in table:
        if row.guaranteed >= target:
            return row
    needed, best = math.ceil(math.log(_RISK) / math.log(target)), max([0, *(r.guaranteed for r in table)])
    most = table[0].answered if table else 0
    if most < needed:
        cause = f"There are too few images: that takes {needed:,} answers with none wrong, and has {most:,}"
    elif any(row.accuracy > target for row in table):
        cause = "Some thresholds reach it on these images, but there are too few images to be sure"
    else:
        cause = "No threshold exceeds it on these images, so it takes a better model"
    raise CheckFailedError(
        f"An accuracy of {100 * target:g}% cannot be guaranteed. {cause}. "
        f"The most that can is {share_text(best)}"
    )
