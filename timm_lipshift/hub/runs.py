"""Take what a card may state from the folder of the run that trained a model."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict

from ..errors import InputError
from ..models.registry import is_architecture
from ..models.shipped import SHIPPED
from .datasets import DATASETS
from .record import HIDDEN_PATH, Accuracy, CardRecord, Certified, Count, Name, NonNegative, Part, Share, Stage

_log = logging.getLogger(__name__)

# `photos` can be a path too, so text is hidden unless its key is known to hold a choice.
_CHOICES = (
    "model.activation",
    "model.form",
    "loss.name",
    "optimizer.name",
    "optimizer.schedule",
    "runtime.precision",
    "runtime.compile",
)


class Teaching(Part):
    model_config = ConfigDict(extra="ignore")

    name: str
    is_local: bool = True
    kept: int


class RunResults(Part):
    """A run's `results.json`."""

    model_config = ConfigDict(extra="ignore")

    images: Count
    eps: NonNegative
    clean: Share
    vra: Share
    split: Name
    model: str
    data: str
    training_seconds: NonNegative
    runtime: dict[str, Any] = {}
    weights_sha256: str | None = None
    fine_tuned_from: dict[str, Any] | None = None
    teacher: Teaching | None = None


def with_run(record: CardRecord, export: Path) -> CardRecord:
    """Add the figures and settings of the run around an exported folder, if it ended with these weights."""
    folder = export.parent
    path = folder / "results.json"
    if not path.is_file():
        return record
    try:
        results = RunResults.read(path)
        if not results.weights_sha256:
            raise InputError(f"{path} holds no hash of its weights")
        if results.weights_sha256 != record.weights_sha256:
            raise InputError(f"{path} is about other weights")
    except InputError as error:
        _log.warning("%s, so the card gives no accuracy", error)
        return record
    certified = (Certified(eps=results.eps, vra=results.vra),)
    return record.replace(
        dataset=results.data if results.data in DATASETS else None,
        accuracy=Accuracy(
            split=results.split, images=results.images, clean=results.clean, certified=certified
        ),
        stages=(_stage(folder / "config.yaml", results),),
        hardware=_hardware(results.runtime),
        note=" ".join(_notes(results)),
    )


def public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give a config under dotted keys, with `HIDDEN_PATH` for whatever could be a local path."""
    return {key: _public(key, value) for key, value in _flat(config) if key != "log_with"}


def _notes(results: RunResults) -> Iterator[str]:
    if results.fine_tuned_from:
        yield _origin(results.fine_tuned_from)
    if (teacher := results.teacher) and teacher.kept:
        name = "a local teacher model" if teacher.is_local else f"the teacher {teacher.name}"
        yield (
            f"Training also used {teacher.kept:,} extra images, model-labelled by {name}. The teacher was "
            "fitted to training labels alone, and has no part in the certificate."
        )


def _origin(origin: Mapping[str, Any]) -> str:
    source = _public("model.name", origin.get("source"))
    start = "local weights" if source == HIDDEN_PATH else source
    return f"Fine-tuned from {start}. The time and settings below are those of the fine-tuning alone."


def _stage(path: Path, results: RunResults) -> Stage:
    try:
        config = yaml.safe_load(path.read_bytes())
        started = config["model"]["name"], config["data"]["source"], config["eps"]
        if started == (results.model, results.data, results.eps):
            settings = public_settings(config)
            if results.teacher and not results.teacher.is_local:
                settings["data.teacher"] = results.teacher.name
            return Stage(seconds=results.training_seconds, settings=settings)
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        pass
    _log.warning("%s is missing or is not this run's config, so the card gives no settings", path)
    return Stage(seconds=results.training_seconds)


def _hardware(runtime: Mapping[str, Any]) -> str:
    device = str(runtime.get("device", "")).upper()
    return f"CPU, {runtime['threads']} thread(s)" if device == "CPU" and "threads" in runtime else device


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _public(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if key == "model.name":
        is_known = str(value) in SHIPPED or is_architecture(str(value)) or str(value).startswith("hf-hub:")
    else:
        is_known = key in _CHOICES or (key == "data.source" and str(value) in DATASETS)
    return value if is_known else HIDDEN_PATH
