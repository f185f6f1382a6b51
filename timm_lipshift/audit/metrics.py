"""Clean accuracy and verified robust accuracy (VRA). Every proven VRA is counted here."""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from scipy.special import betaincinv
from torch import Tensor

from ..data import ImageSet
from ..errors import InputError
from ..models import CertifiedModel
from ..models.base import DEFAULT_EPS, as_eps
from ..models.pixels import converted
from ..proof.inference import strict_inference
from .inputs import map_between
from .records import AtRadius, CertificateFile, ImageRecord, Summary, counted_radius

_VALUES_PER_BATCH = 1000 * 32 * 32


def is_verified(correct: Any, radius: Any, eps: float) -> Any:
    """Say if an image counts towards VRA. It takes one image's values, or arrays or tensors of many."""
    return correct & (radius > eps)


def vra(correct: Any, radii: Any, eps: float) -> float:
    """Give the share of images, in arrays or tensors, that are correct and have a radius above `eps`."""
    return int(is_verified(correct, radii, eps).sum()) / len(radii)


def evaluate(
    model: CertifiedModel,
    images: ImageSet,
    eps: float = DEFAULT_EPS,
    sizes: Sequence[Sequence[int]] | None = None,
) -> dict[str, Any]:
    """Give `images`, `eps`, the proven `lipschitz`, and the shares `clean` and `vra` (correct and certified).

    Labels are taken as the model's class indices. Memory does not grow with the number of images.
    Given the `sizes` (channels, height, width) that the images had in their files, the radius must be above
    `eps` in those pixels too.
    """
    if not len(images):
        raise InputError("There are no images to evaluate")
    size, limit = tuple(images.images.shape[1:]), as_eps(eps)
    correct = verified = 0
    maps = (map_between(tuple(original), size) for original in sizes or repeat(size))
    for pixels, labels in _batches(model, images):
        certificate = model.certify(pixels, eps)
        for right, radius in zip(
            certificate.label.cpu().eq(labels).tolist(), certificate.radius.tolist(), strict=True
        ):
            correct += right
            verified += is_verified(right, counted_radius(radius, next(maps).original_radius(radius)), limit)
    return {
        "images": len(images),
        "eps": eps,
        "lipschitz": model.lipschitz_constant(images.images.shape[1:]),
        "clean": correct / len(images),
        "vra": verified / len(images),
    }


def predict(model: CertifiedModel, images: ImageSet) -> Tensor:
    """Give the logits at inference, on the CPU."""
    return torch.cat([logits for logits, _ in predictions(model, images)])


def predictions(model: CertifiedModel, images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's logits at inference, on the CPU, and its labels."""
    like = next(model.parameters())
    for pixels, labels in _batches(model, images):
        with strict_inference(model, like.device):
            logits = model(converted(pixels, like) / 255).cpu()
        yield logits, labels


def batch_size_for(model: CertifiedModel, sides: Sequence[int]) -> int:
    """Each image takes memory for its pixels, and for its margin against every class."""
    return max(1, _VALUES_PER_BATCH // max(math.prod(sides), model.num_classes))


def _batches(model: CertifiedModel, images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    count = batch_size_for(model, images.images.shape[2:])
    return zip(images.images.split(count), images.labels.split(count), strict=True)


# Count a stream of certified images into accuracies with confidence intervals.


class Tally:
    """The first of `radii` is the main one."""

    def __init__(self, radii: Sequence[float], original_pixels: bool | None = False) -> None:
        self.original_pixels = original_pixels
        self.radii = [float(eps) for eps in radii]
        self.images = self.correct = 0
        self.labelled = True
        self.certified, self.verified = [0] * len(radii), [0] * len(radii)

    def add(self, image: ImageRecord) -> None:
        correct = image.label is not None and image.label == image.true_label
        self.images += 1
        self.correct += correct
        self.labelled &= image.true_label is not None
        radius = image.radius_in(self.original_pixels)
        for index, eps in enumerate(self.radii):
            self.certified[index] += radius > eps
            self.verified[index] += is_verified(correct, radius, eps)

    def summary(self) -> Summary:
        main, *others = (
            AtRadius(
                eps=eps,
                certified=certified / self.images,
                vra=self._share(verified),
                vra_interval=self._interval(verified),
            )
            for eps, certified, verified in zip(self.radii, self.certified, self.verified, strict=True)
        )
        return Summary(
            **main.model_dump(),
            images=self.images,
            clean=self._share(self.correct),
            clean_interval=self._interval(self.correct),
            other_radii=others,
        )

    def _share(self, count: int) -> float | None:
        return count / self.images if self.labelled else None

    def _interval(self, count: int) -> list[float] | None:
        return confidence_interval(count, self.images) if self.labelled else None


def is_weaker_in_its_file(image: ImageRecord, radii: Sequence[float]) -> bool:
    """Enlarging an image, or repeating its grey, lengthens every change to it."""
    return any(image.original_radius <= eps < image.radius for eps in radii)


def count_weaker_in_their_files(certificate: CertificateFile) -> int:
    """Count what a stored certificate that compares only the resized radius with `eps` overstates."""
    radii = [row.eps for row in certificate.summary.all_radii() if not certificate.threat_model.eps_in]
    return sum(is_weaker_in_its_file(image, radii) for image in certificate.results)


def resize_caveat(count: int) -> str:
    return (
        f"{count:,} image(s) are certified only as the model sees them, enlarged or in colour. "
        "In their files' own pixels the radius (original_radius) is not above eps"
    )


def confidence_interval(count: int, total: int) -> list[float]:
    """Give the Clopper-Pearson interval, at 95%, of a share."""
    low = betaincinv(count, total - count + 1, 0.025) if count else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return [float(low), float(high)]
