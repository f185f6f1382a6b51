"""A whole run: check, load, train, export, and measure the export."""

import hashlib
import inspect
import json
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
import yaml

from .. import __version__
from ..audit import evaluate
from ..data import GeneratedSet, Splits, load_splits
from ..errors import InputError
from ..hub import export_model, load_model
from . import checkpoint, runtime
from .checkpoint import Progress
from .config import ModelConfig, TrainConfig
from .config_files import flatten
from .loop import Trainer

RESULTS_FORMAT = 1
# These leave the weights alone, or are checked through the data's digest.
_FREE_ON_RESUME = ("log_with", "prove_every", "data.source", "data.generated")


def train(config: TrainConfig, output: str | Path, resume: bool = False) -> dict[str, Any] | None:
    """Train into `output`, and give what `results.json` then holds (None on all but the main process)."""
    output = Path(output)
    trainer = prepare(config, output, resume)
    accelerator, results = trainer.accelerator, None
    accelerator.wait_for_everyone()  # until all have seen the folder unused
    if accelerator.is_main_process:
        output.mkdir(parents=True, exist_ok=True)
        settings = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
        (output / "config.yaml").write_text(settings, encoding="utf-8")
        print(_summary(trainer), file=sys.stderr)
    accelerator.init_trackers(
        "lipshift", {key: str(value) for key, value in flatten(config.model_dump()).items()}
    )
    try:
        trainer.fit()
        if accelerator.is_main_process:
            results = _export_and_measure(trainer)
            accelerator.log(
                {f"test/{key}": results[key] for key in ("clean", "vra")}, step=trainer.total_steps
            )
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
    accelerator.end_training()
    return results


def prepare(config: TrainConfig, output: Path, resume: bool = False) -> Trainer:
    """Refuse whatever can be refused before any work, then build the trainer. Nothing is written."""
    _check_model(config.model)
    runtime.check_trackers(config)
    _check_output(output, resume)
    earlier = (
        checkpoint.read_progress(output) if resume and checkpoint.checkpoint_path(output).exists() else None
    )
    if earlier:
        _check_same_settings(config, earlier)

    data = config.data
    size = (data.img_size[0], data.img_size[1]) if data.img_size else None
    # The split ignores the run's seed, so that runs are compared on the same images.
    splits = load_splits(data.source, validation_fraction=data.validation_fraction, img_size=size)
    generated = None
    if data.generated:
        generated = GeneratedSet(
            data.generated, like=splits.train, count=data.generated_count, seed=config.seed
        )
    digest = _digest(splits, generated)
    if earlier and earlier.data_digest != digest:
        raise InputError(f"Cannot resume: these are not the images that the run in {output} was started on")

    torch.manual_seed(config.seed)
    channels, *sides = splits.train.images.shape[1:]
    model = _create(config.model, in_chans=channels, img_size=sides, num_classes=len(splits.train.classes))
    images_to_see = config.epochs * len(splits.train) * (1 + data.generated_ratio if generated else 1)
    images_to_see = min(images_to_see, config.batch_size * (config.max_steps or sys.maxsize))
    choices = runtime.choose(config, model, int(images_to_see))
    if earlier:
        earlier.choices["device"] = choices["device"]
    return Trainer(
        config, model, splits, generated, earlier or Progress(config.model_dump(), choices, digest), output
    )


def _create(config: ModelConfig, **arguments: Any) -> Any:
    return timm.create_model(config.name, **config.arguments(), **arguments)


def _check_model(config: ModelConfig) -> None:
    names = timm.list_models("lipshift*")
    if config.name not in names:
        nearest = get_close_matches(config.name, names, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(names)}"
        raise InputError(f"{config.name!r} is not a model that can be trained here. {hint}")
    family = type(timm.create_model(config.name, device="meta"))
    for key in config.arguments().keys() - inspect.signature(family).parameters.keys():
        raise InputError(f"model.{key} does not apply to {config.name}; set model.{key}=null")
    _create(config, device="meta")


def _check_output(output: Path, resume: bool) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"The output, {output}, is a file and not a folder")
    if resume:
        if not (output / "config.yaml").exists() and not checkpoint.checkpoint_path(output).exists():
            raise InputError(f"There is nothing to resume: {output} holds no run")
    elif any((output / name).exists() for name in ("config.yaml", "checkpoint", "model", "results.json")):
        raise InputError(
            f"{output} already holds a run. Continue it with --resume, or choose another --output"
        )


def _check_same_settings(config: TrainConfig, earlier: Progress) -> None:
    now, before = (
        flatten(config.model_dump()),
        flatten(TrainConfig.model_validate(earlier.config).model_dump()),
    )
    changed = [key for key in now if now[key] != before[key] and key not in _FREE_ON_RESUME]
    if changed:
        differences = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise InputError(f"Cannot resume with other settings: {differences}")


def _digest(splits: Splits, generated: GeneratedSet | None) -> str:
    digest = hashlib.sha256(json.dumps([splits.train.classes, len(generated or ())]).encode())
    sample = generated.take(range(0, len(generated), len(generated) // 64 + 1)) if generated else ()
    for tensor in (splits.train.images, splits.train.labels, *sample):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def _summary(trainer: Trainer) -> str:
    choices, splits = trainer.progress.choices, trainer.splits
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    return (
        f"Training {trainer.config.model.name} ({parameters:,} parameters) on {len(splits.train):,} images "
        f"in {len(splits.train.classes)} classes, for {trainer.total_steps:,} steps, into {trainer.output}\n"
        f"{trainer.accelerator.num_processes} x {choices['device']}, {choices['threads']} thread(s), "
        f"{choices['precision']}, {'compiled' if choices['compile'] else 'eager'}"
    )


def _export_and_measure(trainer: Trainer) -> dict[str, Any]:
    """The final figures are of the files that users will load, not of the model in memory."""
    config, splits, folder = trainer.config, trainer.splits, trainer.output / "model"
    export_model(trainer.model, folder, splits.train.classes)
    results = {
        "format_version": RESULTS_FORMAT,
        **evaluate(load_model(folder).to(trainer.accelerator.device), splits.test, config.eps),
        "split": splits.test_name,
        "model": config.model.name,
        "data": config.data.source,
        "training_seconds": trainer.progress.seconds,
        "runtime": trainer.progress.choices,
        "versions": {"timm_lipshift": __version__, "timm": timm.__version__, "torch": str(torch.__version__)},
        "history": trainer.progress.history,
    }
    (trainer.output / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results
