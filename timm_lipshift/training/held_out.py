"""What a run's model has seen, and so which of its images may be called held out."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..audit.seen import SEEN_FILE, Seen, left_out_text, seen_by, unchecked_text
from ..data import Splits
from ..data.fingerprints import NO_FINGERPRINTS, fingerprints
from ..data.splits import HELD_OUT
from ..models.value_range import as_value_range
from . import checkpoint
from .config import DataConfig
from .finetune import Source
from .teaching import PseudoLabels


def at_start(source: Source | None, data: DataConfig, pseudo_labels: PseudoLabels | None) -> Seen:
    """Give all but the run's own splits: the starting model's images, and those that a teacher labelled."""
    seen = Seen(NO_FINGERPRINTS, whole=source is None)
    if source and (inherited := seen_by(source.model)):
        # Under another range the same files give other pixels.
        is_comparable = as_value_range(source.model.value_range) == as_value_range(data.value_range)
        seen = Seen(inherited.fingerprints, inherited.whole and is_comparable)
    if pseudo_labels and pseudo_labels.images:
        # These are known only as resized, so a file of another size goes unnoticed.
        seen = replace(seen.adding(fingerprints(pseudo_labels.images.images.numpy())), whole=False)
    return seen


def save(output: Path, seen: Seen) -> None:
    """A resumed run no longer has its starting model."""
    if len(seen.fingerprints):
        with checkpoint.replacing(output, _path(output)) as draft:
            seen.write(draft)
    else:
        _path(output).unlink(missing_ok=True)


def saved(output: Path, progress: checkpoint.Progress) -> Seen:
    if _path(output).is_file():
        return Seen.read(_path(output))
    return Seen(NO_FINGERPRINTS, whole=not (progress.origin or (progress.teacher or {}).get("kept")))


def _path(output: Path) -> Path:
    return checkpoint.checkpoint_path(output).with_name(SEEN_FILE)


def unseen(splits: Splits, seen: Seen) -> tuple[Splits, str]:
    """Take the images that were seen out of a held-out split, and say so. A source's own test split stays."""
    if splits.test_name != HELD_OUT:
        return splits, ""
    is_new = ~np.isin(splits.test_originals["fingerprint"], seen.fingerprints)
    if not is_new.any():
        why = "No image could be held out: the model saw each in training, or a copy of it"
        return replace(splits, test_name="train"), why
    if count := int((~is_new).sum()):
        splits = replace(
            splits, test=splits.test.subset(is_new), test_originals=splits.test_originals[is_new]
        )
    return splits, ". ".join(filter(None, (left_out_text(count), unchecked_text(seen))))
