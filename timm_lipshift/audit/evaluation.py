"""Clean and certified accuracy over a set of images."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data import ImageSet
from ..errors import InputError
from ..models import CertifiedModel
from ..models.base import DEFAULT_EPS
from ..models.inference import strict_inference
from ..models.pixels import converted

_VALUES_PER_BATCH = 1000 * 32 * 32


def evaluate(model: CertifiedModel, images: ImageSet, eps: float = DEFAULT_EPS) -> dict[str, Any]:
    """Give `images`, `eps`, the proven `lipschitz`, and the shares `clean` and `vra` (correct and certified).

    Labels are taken as the model's class indices. Memory does not grow with the number of images.
    """
    if not len(images):
        raise InputError("There are no images to evaluate")
    correct = certified = 0
    for pixels, labels in _batches(model, images):
        certificate = model.certify(pixels, eps)
        right = certificate.label.cpu() == labels
        correct += int(right.sum())
        certified += int((right & certificate.certified.cpu()).sum())
    return {
        "images": len(images),
        "eps": eps,
        "lipschitz": model.lipschitz_constant(images.images.shape[1:]),
        "clean": correct / len(images),
        "vra": certified / len(images),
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
