"""Measure a loaded model for its card."""

import hashlib
import re
from pathlib import Path

import torch

from ..data import ImageSet
from ..errors import InputError
from ..models import CertifiedModel, class_names, weights_digest
from .record import Accuracy, CardRecord, Certified

RADII = (36 / 255, 72 / 255, 108 / 255)
_BATCH = 500


def describe(model: CertifiedModel, name: str, file: Path) -> CardRecord:
    """Prove a model that was loaded from `file`, and record all that takes no images."""
    model.margin_lipschitz(classes=[0])  # refuses what has a bound but no certificates, as without a head
    licence = str(getattr(model, "pretrained_cfg", {}).get("license") or "unknown").lower()
    with file.open("rb") as stream:
        file_digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return CardRecord(
        name=name,
        parameters=sum(weight.numel() for weight in model.parameters()),
        input_size=(model.in_chans, *model.img_size),
        value_range=model.value_range,
        classes=class_names(model),
        license=licence if re.fullmatch(r"[a-z0-9][a-z0-9.-]*", licence) else "other",
        lipschitz=model.lipschitz_constant(),
        weights_sha256=weights_digest(model),
        file_sha256=file_digest,
    )


def measure_accuracy(model: CertifiedModel, images: ImageSet, split: str) -> Accuracy:
    """Give clean accuracy, and VRA at each of `RADII`, from one pass."""
    size, names = (model.in_chans, *model.img_size), class_names(model)
    if not len(images) or images.images.shape[1:] != size:
        raise InputError(f"The model takes images of size {size}; got {tuple(images.images.shape)}")
    if len(images.classes) != len(names):
        raise InputError(f"The model has {len(names)} classes, and the images have {len(images.classes)}")
    if images.classes != names and set(images.classes) == set(names):
        raise InputError("The images list the model's classes in another order")
    certificates = [model.certify(pixels) for pixels in images.images.split(_BATCH)]
    right = torch.cat([certificate.label for certificate in certificates]) == images.labels
    radii = torch.cat([certificate.radius for certificate in certificates])[right]
    return Accuracy(
        split=split,
        images=len(images),
        clean=len(radii) / len(images),
        certified=tuple(Certified(eps=eps, vra=int((radii > eps).sum()) / len(images)) for eps in RADII),
    )
