"""Measure clean accuracy and verified robust accuracy (VRA) on images in memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..data import ImageSet
from ..errors import InputError
from ..models.loading import class_count
from ..proof import DEFAULT_EPS, Certifiable, ProvenPass, as_eps
from ..proof.devices import converted
from ..proof.inference import strict_inference
from .image_map import map_between
from .records import counted_radius
from .tally import Tally

_PLAIN_KEYS = ("images", "eps", "lipschitz", "clean", "vra", "top_k", "top_k_clean", "top_k_vra")
_VALUES_PER_BATCH = 1000 * 32 * 32


def evaluate(
    model: Certifiable,
    images: ImageSet,
    eps: float = DEFAULT_EPS,
    sizes: Sequence[Sequence[int]] | None = None,
    top_k: int | None = None,
) -> dict[str, Any]:
    """Give `images`, `eps`, the proven `lipschitz`, and the shares `clean` and `vra` (correct and certified).

    Labels are taken as the model's class indices. Given the `sizes` (channels, height, width) that the images
    had in their files, the radius must be above `eps` in those pixels too.

    With `top_k`, it also gives `top_k_clean` and `top_k_vra`: the shares of images in which fewer than k
    classes reach the true one, and can reach it within `eps`.
    """
    figures = measure(model, images, eps, sizes, top_k)
    return {key: value for key, value in figures.items() if key in _PLAIN_KEYS}


def measure(
    model: Certifiable,
    images: ImageSet,
    eps: float = DEFAULT_EPS,
    sizes: Sequence[Sequence[int]] | None = None,
    top_k: int | None = None,
) -> dict[str, Any]:
    """Give what `evaluate` does, with intervals that count the images' groups, and each class's `recall`."""
    if not len(images):
        raise InputError("There are no images to evaluate")
    check_top_k(top_k, class_count(model))
    size, tally = tuple(images.images.shape[1:]), Tally([as_eps(eps)], images.classes, top_k)
    maps = (map_between(tuple(original), size) for original in sizes or repeat(size))
    groups = repeat(None) if images.groups is None else iter(images.groups.tolist())
    for pixels, labels in _batches(model, images):
        proven, truth = model.proven_pass(pixels), labels.cpu()
        k_radii = top_k_radii(proven, truth, top_k) if top_k else proven.radius
        columns = (column.tolist() for column in (truth, proven.label == truth, proven.radius, k_radii))
        for true_label, correct, *radii in zip(*columns, strict=True):
            image_map = next(maps)
            radius, top_k_radius = (counted_radius(one, image_map.original_radius(one)) for one in radii)
            tally.add(true_label, correct, radius, next(groups), top_k_radius)
    figures = tally.summary().model_dump(exclude={"certified", "other_radii"})
    figures = {key: value for key, value in figures.items() if top_k or not key.startswith("top_k")}
    return {**figures, "eps": eps, "lipschitz": model.lipschitz_constant(size)}


def check_top_k(top_k: int | None, classes: int) -> None:
    if top_k is not None and not (type(top_k) is int and 0 < top_k < classes):
        raise InputError(
            f"For top-k accuracy, k must be a whole number from 1 to {classes - 1}, since the model has "
            f"{classes} classes; got {top_k!r}"
        )


def top_k_radii(proven: ProvenPass, labels: Tensor, top_k: int) -> Tensor:
    """Give the radius within which fewer than `top_k` classes can reach each image's true one."""
    return proven.pair_radii(labels).kthvalue(top_k, 1).values


def predict(model: Certifiable, images: ImageSet) -> Tensor:
    """Give the logits at inference, on the CPU."""
    return torch.cat([logits for logits, _ in predictions(model, images)])


def predictions(model: Certifiable, images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's logits at inference, on the CPU, and its labels."""
    like = next(model.parameters())
    for pixels, labels in _batches(model, images):
        with strict_inference(model, like.device):
            logits = model.class_logits(model(converted(pixels, like) / 255)).cpu()
        yield logits, labels


def batch_size_for(model: Certifiable, sides: Sequence[int]) -> int:
    """Each image takes memory for its pixels, and for its margin against every class."""
    return max(1, _VALUES_PER_BATCH // max(math.prod(sides), class_count(model)))


def _batches(model: Certifiable, images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    count = batch_size_for(model, images.images.shape[2:])
    return zip(images.images.split(count), images.labels.split(count), strict=True)
