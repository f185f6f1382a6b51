"""Check that a resumed run, and each process of a run, has the same settings and images."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..data import GeneratedSet, ImageSet, Splits
from ..errors import InputError
from ..utils.distributed import World
from .checkpoint import Progress
from .config import TrainConfig, flatten

# These leave the weights alone, or are checked through the data's digest.
_FREE_TO_CHANGE = (
    "log_with",
    "validate_every",
    "prove_every",
    "runtime.graph",
    "checkpoint_seconds",
    "data.source",
    "data.labels",
    "data.groups",
    "data.generated",
    "data.skip_corrupt",
)
_MOST_CHANGES_SHOWN = 4


def check_same_settings(config: TrainConfig, earlier: TrainConfig) -> None:
    if changes := _changes(fixed_settings(earlier), fixed_settings(config)):
        raise InputError(f"Cannot resume with other settings: {'; '.join(changes)}")


def data_digest(splits: Splits, generated: GeneratedSet | None) -> str:
    total = hashlib.sha256(json.dumps([splits.train.classes, len(generated or ())]).encode())
    sample = generated.take(range(0, len(generated), len(generated) // 64 + 1)) if generated else ()
    for tensor in (splits.train.images, splits.train.labels, *sample):
        total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


def data_outline(train: ImageSet, generated: GeneratedSet | None) -> dict[str, Any]:
    """A digest tells only that images differ. This can tell how."""
    counts = train.labels.bincount(minlength=len(train.classes)).tolist()
    return {
        "the image shape": "x".join(map(str, train.images.shape[1:])),
        "the number of generated images": len(generated or ()),
        "the number of training images": len(train),
        **{f"the size of class {name!r}": count for name, count in zip(train.classes, counts, strict=True)},
    }


def check_same_images(
    splits: Splits, generated: GeneratedSet | None, earlier: Progress, output: Path
) -> None:
    if data_digest(splits, generated) != earlier.data_digest:
        outline, remedy = data_outline(splits.train, generated), splits.other_readings
        changes = _changes(earlier.data_outline, outline) if earlier.data_outline else []
        how = "; ".join(changes[:_MOST_CHANGES_SHOWN]) or "their pixels, labels or order differ"
        raise InputError(
            f"Cannot resume: these are not the images that the run in {output} was started on: {how}"
            + (f". {remedy}" if remedy else "")
        )


def check_processes_agree(own: dict[str, Any], world: World) -> None:
    main, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        for key in (key for key in main if main[key] != other[key]):
            raise InputError(
                f"The processes disagree: {key} is {main[key]!r} in the first and {other[key]!r} in process "
                f"{rank}. Give every node the same arguments and images and, to resume, a shared --output"
            )


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    return {key: value for key, value in flatten(config.model_dump()).items() if key not in _FREE_TO_CHANGE}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    pairs = {key: (before.get(key, 0), now.get(key, 0)) for key in before | now}
    return [f"{key} was {old!r} and is now {new!r}" for key, (old, new) in pairs.items() if old != new]
