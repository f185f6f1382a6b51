"""A whole run: check, load, train, export, and measure the export."""

import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import yaml

from ..data import GeneratedSet
from ..models.value_range import as_value_range, unit_text
from ..terminal import printable_lines
from . import checkpoint, folder, images, lesson_recipe, limits, recipe, runtime, start
from .checkpoint import Progress
from .config import TrainConfig
from .config_files import flatten
from .lesson import Lesson, recall, relabels
from .loop import Trainer
from .results import export_and_measure
from .resume import check_processes_agree, check_same_images, check_same_settings
from .stopping import stopping_at_once
from .teaching import teach
from .team import Team


def train(
    config: TrainConfig, output: str | Path, resume: bool = False, *, keep: Collection[str] | None = None
) -> dict[str, Any] | None:
    """Train into `output`, and give what `results.json` then holds (None on all but the main process).

    With `keep`, a collection of keys such as `epochs`, all other settings may be chosen to suit the data.
    Ctrl-C and SIGTERM save a checkpoint, then raise a `KeyboardInterrupt`.
    """
    output, team, results = Path(output), Team(), None
    with stopping_at_once(), runtime.deterministic(config.runtime.deterministic), ExitStack() as held:
        # Bad input must leave no folder behind, so a new one is locked only after the checks.
        was_used = folder.holds_run(output)
        with team.together():
            if team.is_main and was_used:
                held.enter_context(folder.locked(output))
        trainer, lesson = _prepare(config, output, resume, keep)
        with team.together():
            if team.is_main and not was_used:
                held.enter_context(folder.locked(output))
                folder.check_usable(output, resume=False)  # another run may have come and gone since
            if team.is_main:
                _begin(trainer, lesson)
        accelerator = trainer.accelerator
        held.callback(lambda: [tracker.finish() for tracker in accelerator.trackers])
        trainer.fit()
        if team.is_main:
            results = export_and_measure(trainer)
            accelerator.log(
                {f"test/{key}": results[key] for key in ("clean", "vra")}, step=trainer.total_steps
            )
    accelerator.end_training()
    return results


def prepare(
    config: TrainConfig, output: Path, resume: bool = False, keep: Collection[str] | None = None
) -> Trainer:
    """Refuse whatever can be refused before any work, then build the trainer. Only caches are written."""
    return _prepare(config, output, resume, keep)[0]


def _prepare(
    config: TrainConfig, output: Path, resume: bool, keep: Collection[str] | None
) -> tuple[Trainer, Lesson | None]:
    """The lesson is given if it is new, and so has still to be saved."""
    team, notes = Team(), []
    with team.together():
        runtime.check_trackers(config)
        folder.check_usable(output, resume)
        earlier = source = origin = None
        if resume and checkpoint.checkpoint_path(output).exists():
            earlier = checkpoint.read_progress(output)
            config = config if keep is None else recipe.as_before(config, keep, earlier.config)
            config = images.with_inherited_range(config, earlier.config["data"].get("value_range"))
            check_same_settings(config, earlier)
            origin = earlier.origin
            notes.append(f"Resuming from step {earlier.step:,}.")
        else:
            source = start.open_source(config.model)
            config = images.with_inherited_range(config, source.model.value_range if source else None)
            notes += [f"{output} holds no checkpoint, so the run starts from the beginning."] * resume

        if keep is None or earlier:
            trained_size = origin["input_size"] if origin else source.input_size if source else None
            if config.data.img_size and config.model.form == "dense" and not (source or origin):
                limits.check_before_reading(config, team.size)
            splits = images.read_splits(config.data, trained_size)
        else:
            config, splits, remarks = recipe.choose(config, keep, source, team.size)
            source = source or start.open_source(config.model)  # it may now name the backbone
            notes += remarks
        data, generated = config.data, None
        if data.generated and not (earlier and relabels(data)):
            generated = GeneratedSet(
                data.generated, like=splits.train, count=data.generated_count, seed=config.seed
            )
        lesson = recall(output, earlier.teacher, splits.train) if earlier else None

    # Teaching makes collective calls, so all must take the same branch. Those that differ are refused below.
    if all(team.gather(not earlier and bool(data.teacher or data.unlabelled))):
        lesson = teach(data, splits, generated, team)
    with team.together():
        generated = lesson.joined(generated, splits.train, data) if lesson else generated
        digest, outline = images.digest(splits, generated), images.outline(splits.train, generated)
        if earlier:
            check_same_images(digest, outline, earlier, output, splits.other_readings)

        torch.manual_seed(config.seed)
        origin = start.origin_of(source, splits.train, config.model) if source else origin
        sketch = start.create(config.model, splits.train, origin, "meta")
        limits.check(config, sketch, team.size)
        model = start.create(config.model, splits.train, origin)
        model.value_range = as_value_range(config.data.value_range)
        start.check_exportable(model, config.model, origin)
        if source and origin:
            start.take_weights(model, source, origin, splits.train, config)
        if lesson and generated and keep is not None and not earlier:
            sizes = len(splits.train), len(generated), runtime.forward_flops(sketch)
            config, remarks = lesson_recipe.refit(config, keep, *sizes, team.size)
            data, notes = config.data, [*notes, *remarks]
            limits.check(config, sketch, team.size)
        images_to_see = config.epochs * len(splits.train) * (1 + data.generated_ratio if generated else 1)
        images_to_see = min(images_to_see, config.batch_size * (config.max_steps or sys.maxsize))
        choices = runtime.choose(config, model, int(images_to_see))

    progress = earlier or Progress(config.model_dump(), choices, digest, data_outline=outline, origin=origin)
    progress.teacher = lesson.record if lesson else None
    check_processes_agree(progress, team)
    # Nodes may differ in their cores, but must compute alike.
    threads = progress.choices["threads"]
    progress.choices = team.gather(progress.choices)[0]
    progress.choices.update({"device": choices["device"], "threads": threads})
    trainer = Trainer(config, model, splits, generated, progress, output, restore=earlier is not None)
    trainer.notes = notes
    return trainer, None if earlier else lesson


def _begin(trainer: Trainer, lesson: Lesson | None) -> None:
    config = trainer.config
    if lesson:
        lesson.save(trainer.output)
    settings = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
    folder.write_text(trainer.output, "config.yaml", settings)
    if not trainer.progress.step:  # from here on a resumed run needs neither the starting model nor `auto`
        trainer.save()
    warnings = [f"Warning: {warning}" for warning in trainer.splits.warnings]
    print(printable_lines("\n".join([*warnings, *trainer.notes, *_summary(trainer)])), file=sys.stderr)
    trainer.accelerator.init_trackers(
        "lipshift", {key: str(value) for key, value in flatten(config.model_dump()).items()}
    )


def _summary(trainer: Trainer) -> list[str]:
    config, progress, train = trainer.config, trainer.progress, trainer.splits.train
    choices, origin, data = progress.choices, progress.origin, config.data
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    head = {"kept": ", its own head", "new": ", a new head"}[origin["head"]] if origin else ""
    manner = "compiled" if choices["compile"] else "C kernel" if choices.get("kernel") else "eager"
    manner += ", CUDA graph" * choices.get("graph", False)
    form = " in its compact form" * (config.model.form == "compact")
    return [
        f"{'Fine-tuning' if origin else 'Training'} {config.model.name}{form} "
        f"({parameters:,} parameters{head}) on {len(train):,} images "
        f"of {'x'.join(map(str, train.images.shape[1:]))} "
        f"in {len(train.classes)} classes, for {trainer.total_steps:,} steps, into {trainer.output}",
        trainer.splits.labels_from,
        *([unit_text(trainer.model.value_range)] if trainer.model.value_range else []),
        "Flips are on: set data.flip=false if a mirror image can have another class."
        if data.flip
        else "Flips are off: set data.flip=true if a mirror image always has the same class.",
        *[f"Crops move images by up to {data.crop_padding} pixel(s): data.crop_padding=0 turns them off."]
        * bool(data.crop_padding),
        f"{trainer.accelerator.num_processes} x {runtime.device_name(trainer.accelerator.device)}, "
        f"{choices['threads']} thread(s), {choices['precision']}, {manner}",
    ]
