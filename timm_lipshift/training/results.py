"""The end of a run: export the model, and measure the export."""

import json
from contextlib import suppress
from typing import Any

import timm
import torch

from .. import __version__
from ..audit import evaluate
from ..audit.abstention import stored_abstention
from ..audit.results import place_of
from ..data.label_choice import anchored
from ..hub import export_model, load_model, store_abstention
from ..models import weights_digest
from . import folder, start
from .images import majority_baseline
from .loop import Trainer

RESULTS_FORMAT = 1


def export_and_measure(trainer: Trainer) -> dict[str, Any]:
    """The final figures are of the files that users will load, not of the model in memory."""
    config, splits, progress, output = trainer.config, trainer.splits, trainer.progress, trainer.output
    with folder.replacing(output, output / "model") as draft:
        model = start.exportable(trainer.model, config.model, splits.train, progress.origin)
        export_model(model, draft, splits.train.classes)
        del model  # a placed model is large
        if (output / "model").exists():  # resuming a finished run exports the same weights again
            with suppress(OSError, ValueError):
                if rule := stored_abstention(f"local-dir:{output / 'model'}", load_model(draft)):
                    store_abstention(draft, rule)
    majority_class, baseline = majority_baseline(splits.train, splits.test)
    exported = load_model(output / "model")
    results = {
        "format_version": RESULTS_FORMAT,
        **evaluate(exported.to(trainer.accelerator.device), splits.test, config.eps),
        "majority_baseline": baseline,
        "majority_class": majority_class,
        "split": splits.test_name,
        "model": config.model.name,
        "weights_sha256": weights_digest(exported),
        "fine_tuned_from": progress.origin,
        "teacher": progress.teacher,
        "data": config.data.source,
        "labels": anchored(config.data.labels, config.data.source),
        "data_path": place_of(config.data.source),
        "training_seconds": progress.seconds,
        "runtime": progress.choices,
        "versions": {"timm_lipshift": __version__, "timm": timm.__version__, "torch": str(torch.__version__)},
        "warnings": [*splits.warnings, *progress.warnings.values()],
        "history": progress.history,
    }
    folder.write_text(output, "results.json", json.dumps(results, indent=2) + "\n")
    return results
