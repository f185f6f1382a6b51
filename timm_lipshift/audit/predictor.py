"""From a user's image, in any form and at any size, to an answer."""

import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from ..data.decoding import Original, is_one_image, read_original
from ..data.pixels import Scale
from ..errors import InputError
from ..models import class_names, weights_digest
from ..models.value_range import ValueRange
from ..proof import Certifiable
from .certification import claimed_radius, private_model
from .coverage import likeliest_first
from .figures import allowance_text
from .image_map import ImageMap, float32_allowance, map_between
from .metrics import batch_size_for
from .policy import Policy
from .records import counted_radius
from .results import default_eps, run_of
from .rules import stored_rules


class Answer(NamedTuple):
    name: str | None
    """The class, or None for a tie. It is given also where the model abstains."""
    label: int | None
    radius: float
    """No smaller l2 change to the resized [0, 1] pixels alters the class."""
    original_radius: float
    """The same, in the image's own grey or RGB pixels, after any transparency is laid over white."""
    certified: bool
    abstained: bool
    unfamiliar: bool
    """The image is unlike the training set, by a statistic and not a proof."""
    size: tuple[int, ...]
    """The image's own channels, height and width."""
    value_range: ValueRange | None
    """The measured values that pixels of 0 and 1 stand for."""
    candidates: tuple[str, ...] | None = None
    """The classes that it may be, likeliest first. None without a rule from `calibrate --coverage`."""

    @property
    def allows(self) -> str:
        """What `original_radius` comes to, in words."""
        return allowance_text(self.original_radius, self.size, self.value_range)


class Predictor:
    """Load and prove a model once, then answer as `lipshift certify` does, from any number of threads.

    It abstains by the rule that `lipshift calibrate` stored or, without one, wherever it cannot certify.
    `classes` holds the names, by label.

    Args:
        model: A run's folder, an export, a timm name, `hf-hub:REPO`, or a model, which is copied.
        eps: The radius for `certified`. By default the stored rule's, else the run's own, else 36/255.
        original_pixels: Whether only `original_radius` must be above `eps`. By default both radii must.
        exact: If false, compute in float32: faster, with slightly smaller radii and a tested allowance.
    """

    def __init__(
        self,
        model: str | Path | Certifiable,
        eps: float | None = None,
        original_pixels: bool = False,
        exact: bool = True,
    ) -> None:
        if eps is not None and not (isinstance(eps, Real) and 0 <= eps < math.inf):
            raise InputError(f"eps must be a finite number, zero or more, such as 36 / 255; got {eps!r}")
        self.model, source = private_model(model)
        self.classes, self.size = class_names(self.model), (self.model.in_chans, *self.model.img_size)
        self.rules = stored_rules(source, self.model)
        self.abstention, self.coverage = self.rules
        if eps is None:
            rule = self.abstention or self.coverage
            eps = rule.eps if rule else default_eps(run_of(source, weights_digest(self.model)))
        self.eps, self.original_pixels, self.exact = float(eps), original_pixels, exact
        self.policy = Policy(self.size, self.eps, original_pixels, self.rules)
        self.model.certify(torch.zeros(self.size), exact=exact)  # so that a refusal comes now

    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Answer]: ...
    @overload
    def __call__(self, images: Original) -> Answer: ...
    def __call__(self, images: Any) -> Any:
        """Take a path, a file's bytes, a PIL image, an HWC array or a CHW tensor. Several give a list."""
        if is_one_image(images) or not isinstance(images, Iterable):
            return next(self._answers([("The image", images)]))
        return list(self._answers((f"Image {index}", image) for index, image in enumerate(images)))

    def _answers(self, images: Iterable[tuple[str, Any]]) -> Iterator[Answer]:
        scale, count = Scale(self.model.value_range), batch_size_for(self.model, self.model.img_size)
        stream = (self._resized(read_original(image, origin, scale)) for origin, image in images)
        while batch := list(islice(stream, count)):
            if scale.clipped:
                warnings.warn(scale.clipped, stacklevel=3)
            maps, pixels = [image_map for image_map, _ in batch], torch.stack([x for _, x in batch])
            yield from self._answer_batch(maps, pixels)

    def _resized(self, pixels: Tensor) -> tuple[ImageMap, Tensor]:
        image_map = map_between(tuple(pixels.shape), self.size)
        return image_map, image_map(pixels)

    def _answer_batch(self, maps: list[ImageMap], pixels: Tensor) -> Iterator[Answer]:
        proven = self.model.proven_pass(pixels, exact=self.exact)
        allowance = 0.0 if self.exact else float32_allowance(self.size)
        radii = [claimed_radius(radius - allowance) for radius in proven.radius.tolist()]
        original_radii = list(map(ImageMap.original_radius, maps, radii))
        logits = proven.logits
        abstained, unfamiliar, listed = self.policy(
            pixels, logits, *logits.new_tensor([radii, original_radii])
        )
        for index, label in enumerate(proven.label.tolist()):
            radius, original_radius = radii[index], original_radii[index]
            names = None if listed is None else likeliest_first(listed[index], logits[index], self.classes)
            yield Answer(
                name=self.classes[label] if radius else None,
                label=label if radius else None,
                radius=radius,
                original_radius=original_radius,
                certified=counted_radius(radius, original_radius, self.original_pixels) > self.eps,
                abstained=bool(abstained[index]),
                unfamiliar=bool(unfamiliar[index]),
                size=maps[index].original,
                value_range=self.model.value_range,
                candidates=names,
            )
