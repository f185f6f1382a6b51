"""Label generated images with a certified classifier, or with a teacher fitted to real images."""

import sys
from typing import Any

import timm
import torch
from torch import Tensor

from ...errors import InputError
from ...models import class_names, open_model
from ..loading import load_splits
from ..teaching import Teacher
from ..teaching.backbones import of_timm_model, open_backbone
from ..teaching.teacher import first_of_each_class

_FITTED_PER_CLASS = 200


class Labeller:
    """With `data`, any teacher gives features, and a head is fitted to those real images."""

    def __init__(
        self, source: str, data: str | None, device: torch.device, labels: str | None = None
    ) -> None:
        backbone = open_backbone(source, "labeller") if data else of_timm_model(_classifier(source))
        self.teacher, self.device = Teacher(backbone, device), device
        self.model: Any = self.teacher.model
        if not data:
            self.classes = class_names(self.model)
            return
        real = load_splits(data, max_side=max(self.teacher.size), labels=labels).train
        real = real.subset(first_of_each_class(real.labels, _FITTED_PER_CLASS))
        # Sampling an image costs more than labelling it, so only the fit is worth making cheaper.
        self.teacher.afford(len(real))
        accuracy, self.classes = self.teacher.fit(real), real.classes
        print(
            f"The labeller, at {'x'.join(map(str, self.teacher.size))}, is right for {accuracy:.1%} of "
            f"{len(real):,} real images that it was not fitted to (cross-validation)",
            file=sys.stderr,
        )

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give each uint8 image's label, and its lead over the next class."""
        verdicts = self.teacher.label(images)
        return verdicts.labels, verdicts.lead


def _classifier(source: str) -> Any:
    if timm.is_model(source) and not source.startswith("lipshift"):
        raise InputError(
            f"{source} does not know your classes. Give --data, to fit a head to your real images"
        )
    try:
        return open_model(source)
    except InputError as error:
        raise InputError(f"{error}. Any other pretrained model needs --data, to fit a head to") from error
