"""The images of a run, and how a resumed run knows them again."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from ..data import GeneratedSet, ImageSet, Splits, load_splits
from ..data.readers import list_source
from ..data.splits import DEFAULT_SEED, plan_splits
from .config import DataConfig, TrainConfig
from .config_files import with_values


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
        value_range=data.value_range,
    )


def with_inherited_range(config: TrainConfig, inherited: Sequence[float] | None) -> TrainConfig:
    """A range is stated once: a run that gives none takes its starting model's, or its checkpoint's."""
    if config.data.value_range or not inherited:
        return config
    return with_values(config, {"data.value_range": list(inherited)})


def count_training_images(data: DataConfig) -> int:
    """Count them before any are cut for validation, and without decoding them."""
    found = list_source(data.source, allow_missing=data.skip_corrupt, labels=data.labels)
    return len(plan_splits(found, data.source, 0.0, DEFAULT_SEED).selections[0].rows)


def digest(splits: Splits, generated: GeneratedSet | None) -> str:
    total = hashlib.sha256(json.dumps([splits.train.classes, len(generated or ())]).encode())
    sample = generated.take(range(0, len(generated), len(generated) // 64 + 1)) if generated else ()
    for tensor in (splits.train.images, splits.train.labels, *sample):
        total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


def outline(train: ImageSet, generated: GeneratedSet | None) -> dict[str, Any]:
    """A digest tells only that images differ. This can tell how."""
    counts = train.labels.bincount(minlength=len(train.classes)).tolist()
    return {
        "the image shape": "x".join(map(str, train.images.shape[1:])),
        "the number of generated images": len(generated or ()),
        "the number of training images": len(train),
        **{f"the size of class {name!r}": count for name, count in zip(train.classes, counts, strict=True)},
    }


def majority_baseline(train: ImageSet, images: ImageSet) -> tuple[str, float]:
    """Give the commonest training class, and the share of `images` that always answering it gets right."""
    label = int(train.labels.bincount().argmax())
    return train.classes[label], int((images.labels == label).sum()) / max(len(images), 1)
