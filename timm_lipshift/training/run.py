"""A whole run: plan it, start or resume it, train, export, and measure the export."""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from ..models.value_range import unit_text
from ..utils.distributed import World
from ..utils.terminal import printable_lines
from . import folder, results, runtime, state
from .config import TrainConfig, flatten
from .loop import Trainer
from .planning import plan_for
from .request import Request
from .sameness import check_processes_agree
from .signals import stopping_at_once
from .validation import majority_baseline


def train(
    config: TrainConfig, output: str | Path, resume: bool = False, *, keep: Collection[str] | None = None
) -> dict[str, Any] | None:
    """Train into `output`, and give what `results.json` then holds (None on all but the main process).

    With `keep`, a collection of keys such as `epochs`, all other settings may be chosen to suit the data.
    Ctrl-C and SIGTERM save a checkpoint, then raise a `KeyboardInterrupt`.
    The process's thread count, random state, warning filters and environment are left as they were.
    """
    output, figures = Path(output), None
    with (
        runtime.process_restored(),
        stopping_at_once(),
        runtime.deterministic(config.runtime.deterministic),
        ExitStack() as held,
    ):
        # Bad input must leave no folder behind, so a new one is locked only after the checks.
        world, was_used = World(), folder.holds_run(output)
        with world.together():
            if world.is_main and was_used:
                held.enter_context(folder.locked(output))
        trainer = prepare(config, output, resume, keep)
        with world.together():
            if world.is_main and not was_used:
                held.enter_context(folder.locked(output))
                folder.check_usable(output, resume=False)  # another run may have come and gone since
            if world.is_main:
                _begin(trainer)
        accelerator = trainer.accelerator
        held.callback(lambda: [tracker.finish() for tracker in accelerator.trackers])
        trainer.fit()
        if world.is_main:
            figures = results.export_and_measure(trainer)
            accelerator.log(
                {f"test/{key}": figures[key] for key in ("clean", "vra")}, step=trainer.total_steps
            )
        accelerator.state.destroy_process_group()  # `end_training` would finish the trackers again
    return figures


def prepare(
    config: TrainConfig, output: Path, resume: bool = False, keep: Collection[str] | None = None
) -> Trainer:
    """Do all that comes before the first step. Only caches are written.

    Unlike `train`, this leaves the process set up for the trainer's steps: seeded, and with its threads.
    """
    world = World()
    plan = plan_for(Request(config, output, resume, None if keep is None else frozenset(keep)), world)
    with world.together():
        begun = state.resume(plan, plan.earlier) if plan.earlier else state.start(plan)
        check_processes_agree({"the data's hash": begun.progress.data_digest}, world)
    return Trainer(plan, begun)


def _begin(trainer: Trainer) -> None:
    plan, settings = trainer.plan, trainer.config.model_dump()
    if not plan.earlier:  # from here on the run needs neither its starting model nor its teacher
        results.save_seen(plan)
        if plan.pseudo_labels and plan.pseudo_labels.images:
            with folder.replacing(plan.output, plan.output / folder.PSEUDO_LABELS) as draft:
                plan.pseudo_labels.write(draft)
    folder.write_text(
        plan.output, folder.CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    )
    if not plan.earlier:
        trainer.save()
    print(printable_lines("\n".join(filter(None, _opening_lines(trainer)))), file=sys.stderr)
    trainer.accelerator.init_trackers(
        "lipshift", {key: str(value) for key, value in flatten(settings).items()}
    )


def _opening_lines(trainer: Trainer) -> Iterator[str]:
    plan, config, choices = trainer.plan, trainer.config, trainer.progress.choices
    splits, origin, data = plan.splits, plan.origin, config.data
    yield from (f"Warning: {warning}" for warning in splits.warnings)
    yield from plan.notes
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    head = {"kept": ", its own head", "new": ", a new head"}[origin["head"]] if origin else ""
    form = " in its compact form" * (config.model.form == "compact")
    yield (
        f"{'Fine-tuning' if origin else 'Training'} {config.model.name}{form} "
        f"({parameters:,} parameters{head}) on {len(splits.train):,} images "
        f"of {'x'.join(map(str, splits.train.images.shape[1:]))} "
        f"in {len(splits.train.classes)} classes, for {trainer.total_steps:,} steps, into {plan.output}"
    )
    yield splits.labels_from
    yield splits.groups_from
    if trainer.model.value_range:
        yield unit_text(trainer.model.value_range)
    if data.balance:
        yield "Rare classes are drawn more often: data.balance=0 draws each as often as it has images."
    if data.false_alarms is not None:
        commonest = majority_baseline(splits.train, splits.train)[0]
        yield (
            f"About {100 * data.false_alarms:g}% of {commonest!r} may be given another class. "
            "A higher data.false_alarms finds more of the others."
        )
    if data.flip:
        yield "Flips are on: set data.flip=false if a mirror image can have another class."
    else:
        yield "Flips are off: set data.flip=true if a mirror image always has the same class."
    if data.vertical_flip:
        yield "Images are also turned upside down: set data.vertical_flip=false if that can change the class."
    if data.crop_padding:
        yield f"Crops move images by up to {data.crop_padding} pixel(s): data.crop_padding=0 turns them off."
    manner = "compiled" if choices["compile"] else "C kernel" if choices.get("kernel") else "eager"
    manner += " with int16 products" * choices.get("fixed_point", False)
    manner += ", CUDA graph" * choices.get("graph", False)
    yield (
        f"{plan.world.size} x {runtime.device_name(plan.world.device)}, "
        f"{choices['threads']} thread(s), {choices['precision']}, {manner}"
    )
    yield from runtime.launcher_notes(choices)
