"""The end of a run: its export, and the figures of that export on images that it has not seen."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from .. import __version__
from ..audit import measure
from ..audit.results import place_of, read_run
from ..audit.seen import SEEN_FILE, Seen, left_out_text, parted_text, seen_by, unchecked_text
from ..data import EARLIER_CUT, HELD_OUT, Splits, anchored
from ..data.fingerprints import NO_FINGERPRINTS, fingerprints
from ..errors import InputError
from ..hub import export_model, load_model
from ..models import CertifiedModel, open_model, weights_digest
from ..models.value_range import as_value_range
from . import checkpoint, folder, starting
from .checkpoint import Progress
from .loop import Trainer
from .plan import Plan
from .validation import majority_baseline

RESULTS_FORMAT = 1


def export_and_measure(trainer: Trainer) -> dict[str, Any]:
    """The final figures are of the files that users will load, not of the model in memory."""
    plan, config, progress = trainer.plan, trainer.config, trainer.progress
    seen = _saved_seen(plan.output, progress).adding(plan.splits.seen)
    exported = _finished_export(trainer) or _export(trainer, seen)
    splits, overlap = _unseen(plan.splits, seen)
    if config.data.groups == EARLIER_CUT and splits.test_name == HELD_OUT:
        overlap = ". ".join(filter(None, (overlap, parted_text(config.data.source, config.data.labels))))
    sizes = splits.test_originals["size"].tolist()
    majority_class, baseline = majority_baseline(splits.train, splits.test)
    results = {
        "format_version": RESULTS_FORMAT,
        **measure(exported.to(plan.world.device), splits.test, config.eps, sizes),
        "majority_baseline": baseline,
        "majority_class": majority_class,
        "split": splits.test_name,
        "overlap": overlap,
        "model": config.model.name,
        "weights_sha256": weights_digest(exported),
        "fine_tuned_from": progress.origin,
        "teacher": progress.teacher,
        "data": config.data.source,
        "labels": anchored(config.data.labels, config.data.source),
        "groups": config.data.groups,
        "data_path": place_of(config.data.source),
        "training_seconds": progress.seconds,
        "runtime": progress.choices,
        "versions": {"timm_lipshift": __version__, "timm": timm.__version__, "torch": str(torch.__version__)},
        "warnings": [*splits.warnings, *progress.warnings.values()],
        "history": progress.history,
    }
    folder.write_text(plan.output, folder.RESULTS, json.dumps(results, indent=2) + "\n")
    return results


def _finished_export(trainer: Trainer) -> CertifiedModel | None:
    """Give the export of a run that was resumed after its end.

    Certificates and rules name its hash, and another release may store the same network in other tensors.
    """
    plan, run = trainer.plan, read_run(trainer.plan.output)
    if not (run and plan.earlier and plan.earlier.step == trainer.total_steps):
        return None
    try:
        exported = open_model(plan.output / folder.EXPORT)
    except InputError:
        return None
    return exported if run.weights_sha256 in (None, weights_digest(exported)) else None


def _export(trainer: Trainer, seen: Seen) -> CertifiedModel:
    plan, place = trainer.plan, trainer.plan.output / folder.EXPORT
    model = starting.exportable(trainer.model, plan.config.model, plan.splits.train, plan.origin)
    with folder.writing(place):
        export_model(model, place, plan.splits.train.classes, seen=seen)
    del model  # a placed model is large
    return load_model(place)


def save_seen(plan: Plan) -> None:
    """Record what the model sees beside the run's splits: its starting model's images, and a teacher's."""
    pretrained, taught = plan.pretrained, plan.pseudo_labels.images if plan.pseudo_labels else None
    seen = Seen(NO_FINGERPRINTS, whole=pretrained is None)
    if pretrained and (inherited := seen_by(pretrained.model)):
        # Under another range the same files give other pixels.
        is_comparable = as_value_range(pretrained.model.value_range) == as_value_range(
            plan.config.data.value_range
        )
        seen = Seen(inherited.fingerprints, inherited.whole and is_comparable)
    if taught:
        # These are known only as resized, so a file of another size goes unnoticed.
        seen = replace(seen.adding(fingerprints(taught.images.numpy())), whole=False)
    if len(seen.fingerprints):
        with folder.replacing(plan.output, _seen_path(plan.output)) as draft:
            seen.write(draft)
    else:
        _seen_path(plan.output).unlink(missing_ok=True)


def _saved_seen(output: Path, progress: Progress) -> Seen:
    if _seen_path(output).is_file():
        return Seen.read(_seen_path(output))
    return Seen(NO_FINGERPRINTS, whole=not (progress.origin or (progress.teacher or {}).get("kept")))


def _seen_path(output: Path) -> Path:
    return checkpoint.checkpoint_path(output).with_name(SEEN_FILE)


def _unseen(splits: Splits, seen: Seen) -> tuple[Splits, str]:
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
