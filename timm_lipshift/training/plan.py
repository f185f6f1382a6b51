"""A run with every setting resolved, and the images and weights that those name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data import GeneratedSet, Splits, load_splits
from ..models import CertifiedModel
from ..teaching.labelling import PseudoLabels
from ..utils.distributed import World
from . import runtime, starting
from .checkpoint import Progress
from .config import DataConfig, TrainConfig
from .request import Request
from .starting import Origin, Pretrained


@dataclass(frozen=True, eq=False)
class Plan:
    request: Request
    world: World
    splits: Splits
    pretrained: Pretrained | None = None
    """The trained model that a new run starts from."""
    earlier: Progress | None = None
    """How far a resumed run had come. It needs neither its starting model nor its teacher."""
    generated: GeneratedSet | None = None
    """All the images that are mixed into the real ones."""
    pseudo_labels: PseudoLabels | None = None
    notes: tuple[str, ...] = ()
    """Sentences for the user."""

    @property
    def config(self) -> TrainConfig:
        return self.request.config

    @property
    def output(self) -> Path:
        return self.request.output

    @cached_property
    def origin(self) -> Origin | None:
        if self.pretrained:
            return starting.origin_of(self.pretrained, self.splits.train, self.config.model)
        return self.earlier.origin if self.earlier else None

    @cached_property
    def empty_model(self) -> CertifiedModel:
        """The model's shape, without weights."""
        return starting.create(self.config.model, self.splits.train, self.origin, "meta")

    @cached_property
    def forward_flops(self) -> int:
        return runtime.forward_flops(self.empty_model)

    @property
    def images_to_see(self) -> int:
        """Roughly: batches are not rounded."""
        config, each = self.config, 1 + self.config.data.generated_ratio * bool(self.generated)
        images = int(config.epochs * len(self.splits.train) * each)
        return min(images, config.batch_size * config.max_steps) if config.max_steps else images

    def choosing(self, values: Mapping[str, Any], *notes: str) -> "Plan":
        """Set those of these keys that the user left open."""
        return replace(self, request=self.request.choosing(values), notes=(*self.notes, *notes))


def read_splits(
    data: DataConfig, trained_size: Sequence[int] | None = None, max_side: int | None = None
) -> Splits:
    """`trained_size` is a starting model's (channels, height, width); `data.img_size` overrides its sides."""
    sides = data.img_size or (trained_size[1:] if trained_size else None)
    # The split ignores the run's seed, so that runs are compared on the same images.
    return load_splits(
        data.source,
        validation_fraction=data.validation_fraction,
        img_size=(sides[0], sides[1]) if sides else None,
        channels=trained_size[0] if trained_size else None,
        skip_corrupt=data.skip_corrupt,
        max_side=max_side,
        labels=data.labels,
        groups=data.groups,
        value_range=data.value_range,
    )
