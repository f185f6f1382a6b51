"""Clean and certified accuracy over a set of images."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..data import ImageSet
from ..errors import InputError
from ..models import CertifiedModel
from ..models.base import DEFAULT_EPS
from ..models.inference import strict_inference

_PIXELS_PER_BATCH = 1000 * 32 * 32


def evaluate(model: CertifiedModel, images: ImageSet, eps: float = DEFAULT_EPS) -> dict[str, Any]:
    """Give `images`, `eps`, the proven `lipschitz`, and the shares `clean` and `vra` (correct and certified).

    Labels are taken as the model's class indices. Memory does not grow with the number of images.
    """
    if not len(images):
        raise InputError("There are no images to evaluate")
    correct = certified = 0
    for pixels, labels in _batches(images):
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
    like = next(model.parameters())
    with strict_inference(model, like.device):
        return torch.cat([model(pixels.to(like) / 255).cpu() for pixels, _ in _batches(images)])


def _batches(images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    count = max(1, _PIXELS_PER_BATCH // images.images[0, 0].numel())
    return zip(images.images.split(count), images.labels.split(count), strict=True)
