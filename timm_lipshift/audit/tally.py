"""Count certified images into accuracies with confidence intervals. Every proven VRA is counted here."""

from array import array
from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np

from .intervals import grouped_interval
from .records import AtRadius, ClassRecall, ImageRecord, Recall, Summary

_NO_LABEL = -1


def is_verified(correct: Any, radius: Any, eps: float) -> Any:
    """Say if an image counts towards VRA. It takes one image's values, or arrays or tensors of many."""
    return correct & (radius > eps)


def vra(correct: Any, radii: Any, eps: float) -> float:
    """Give the share of images, in arrays or tensors, that are correct and have a radius above `eps`."""
    return int(is_verified(correct, radii, eps).sum()) / len(radii)


class Tally:
    """It keeps five numbers an image. The first of `radii` is the main one."""

    def __init__(self, radii: Sequence[float], classes: Sequence[str], top_k: int | None = None) -> None:
        self.radii, self.classes, self.top_k = [float(eps) for eps in radii], classes, top_k
        self._rows = array("d")

    def add(
        self,
        true_label: int | None,
        correct: bool,
        radius: float,
        group: int | None = None,
        top_k_radius: float | None = None,
    ) -> None:
        """Both radii are those to compare with `eps`."""
        truth = _NO_LABEL if true_label is None else true_label
        alone = -1 - len(self._rows)
        self._rows.extend((truth, correct, radius, alone if group is None else group, top_k_radius or 0))

    def add_image(self, image: ImageRecord, original_pixels: bool | None) -> None:
        radius = image.radius_in(original_pixels)
        self.add(image.true_label, image.correct, radius, image.group, image.top_k_radius)

    def summary(self) -> Summary:
        truth, right, radius, groups, top_k_radius = np.array(self._rows).reshape(-1, 5).T
        correct, labelled = right > 0, bool((truth != _NO_LABEL).all())

        def share(name: str, hits: np.ndarray, is_known: object = labelled) -> dict[str, Any]:
            return _share(name, hits, groups) if is_known else {name: None, f"{name}_interval": None}

        main, *others = (
            AtRadius(
                eps=eps,
                certified=float((radius > eps).mean()),
                **share("vra", is_verified(correct, radius, eps)),
                **share("top_k_vra", top_k_radius > eps, self.top_k),
            )
            for eps in self.radii
        )
        verified = is_verified(correct, radius, main.eps)
        return Summary(
            **main.model_dump(),
            images=len(truth),
            group_count=_group_count(groups),
            **share("clean", correct),
            recall=self._recall(truth, correct, verified, groups) if labelled else None,
            top_k=self.top_k,
            **share("top_k_clean", top_k_radius > 0, self.top_k),
            other_radii=others,
        )

    def _recall(
        self, truth: np.ndarray, correct: np.ndarray, verified: np.ndarray, groups: np.ndarray
    ) -> Recall:
        rows = []
        for label in np.unique(truth):
            own = np.flatnonzero(truth == label)
            rows.append(
                ClassRecall(
                    name=self.classes[int(label)],
                    images=len(own),
                    group_count=_group_count(groups[own]),
                    **_share("clean", correct[own], groups[own]),
                    **_share("vra", verified[own], groups[own]),
                )
            )
        return Recall(clean=mean(row.clean for row in rows), vra=mean(row.vra for row in rows), classes=rows)


def _share(name: str, hits: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    return {name: float(hits.mean()), f"{name}_interval": grouped_interval(hits, groups)}


def _group_count(groups: np.ndarray) -> int | None:
    count = len(np.unique(groups))
    return count if count < len(groups) else None
