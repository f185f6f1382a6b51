"""A whole run: check, load, train, export, and measure the export."""

import json
import math
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import timm
import torch
import yaml

from .. import __version__
from ..audit import evaluate
from ..audit.results import place_of
from ..audit.seen import Seen
from ..bounds.convolution import frequency_flops
from ..data import GeneratedSet
from ..data.memory import host_memory
from ..data.readers.listing import anchored
from ..errors import CertificationError, InputError
from ..hub import export_model, load_model
from ..models import CertifiedModel, weights_digest
from ..models.compact import CompactLipShiFT
from ..models.lipshift import Block
from ..models.registry import is_ours, sketch_of
from ..models.value_range import as_value_range, unit_text
from ..proof.limits import (
    MOST_CONVOLVED_PIXELS,
    require_affordable_size,
    require_affordable_work,
    require_within,
)
from ..terminal import printable_lines
from . import checkpoint, finetune, held_out, recipe, runtime
from .checkpoint import (
    Progress,
    check_processes_agree,
    check_same_images,
    check_same_settings,
    stopping_at_once,
)
from .config import TrainConfig, flatten
from .distributed import World
from .loop import Trainer
from .teaching import PseudoLabels, load_pseudo_labels, relabels, teach
from .validation import majority_baseline

# The least that a step takes: a weight, its gradient and one moment in float32; a block's input and its
# activation's in half precision; and float32 pixels and logits.
_BYTES_PER_WEIGHT, _BYTES_PER_VALUE = 12, 4

RESULTS_FORMAT = 1


def train(
    config: TrainConfig, output: str | Path, resume: bool = False, *, keep: Collection[str] | None = None
) -> dict[str, Any] | None:
    """Train into `output`, and give what `results.json` then holds (None on all but the main process).

    With `keep`, a collection of keys such as `epochs`, all other settings may be chosen to suit the data.
    Ctrl-C and SIGTERM save a checkpoint, then raise a `KeyboardInterrupt`.
    The process's thread count, random state, warning filters and environment are left as they were.
    """
    with runtime.process_restored():
        return _train(config, Path(output), resume, keep)


def _train(
    config: TrainConfig, output: Path, resume: bool, keep: Collection[str] | None
) -> dict[str, Any] | None:
    world, results = World(), None
    with stopping_at_once(), runtime.deterministic(config.runtime.deterministic), ExitStack() as held:
        # Bad input must leave no folder behind, so a new one is locked only after the checks.
        was_used = checkpoint.holds_run(output)
        with world.together():
            if world.is_main and was_used:
                held.enter_context(checkpoint.locked(output))
        trainer, pseudo_labels, seen = _prepare(config, output, resume, keep)
        with world.together():
            if world.is_main and not was_used:
                held.enter_context(checkpoint.locked(output))
                checkpoint.check_usable(output, resume=False)  # another run may have come and gone since
            if world.is_main:
                _begin(trainer, pseudo_labels, seen)
        accelerator = trainer.accelerator
        held.callback(lambda: [tracker.finish() for tracker in accelerator.trackers])
        trainer.fit()
        if world.is_main:
            results = export_and_measure(trainer)
            accelerator.log(
                {f"test/{key}": results[key] for key in ("clean", "vra")}, step=trainer.total_steps
            )
    accelerator.state.destroy_process_group()  # `end_training` would finish the trackers again
    return results


def prepare(
    config: TrainConfig, output: Path, resume: bool = False, keep: Collection[str] | None = None
) -> Trainer:
    """Refuse whatever can be refused before any work, then build the trainer. Only caches are written.

    Unlike `train`, this leaves the process set up for the trainer's steps: seeded, and with its threads.
    """
    return _prepare(config, output, resume, keep)[0]


def _prepare(
    config: TrainConfig, output: Path, resume: bool, keep: Collection[str] | None
) -> tuple[Trainer, PseudoLabels | None, Seen | None]:
    """Pseudo-labels and fingerprints are given if they are new, and so have still to be saved."""
    world, notes = World(), []
    with world.together():
        runtime.check_trackers(config)
        checkpoint.check_usable(output, resume)
        earlier = source = origin = None
        if resume and checkpoint.checkpoint_path(output).exists():
            earlier = checkpoint.read_progress(output)
            config = recipe.as_before(config, keep, earlier.config)
            config = recipe.with_inherited_range(config, earlier.config["data"].get("value_range"))
            check_same_settings(config, earlier)
            origin = earlier.origin
            notes.append(f"Resuming from step {earlier.step:,}.")
        else:
            source = finetune.open_source(config.model)
            config = recipe.with_inherited_range(config, source.model.value_range if source else None)
            notes += [f"{output} holds no checkpoint, so the run starts from the beginning."] * resume

        if keep is None or earlier:
            trained_size = origin["input_size"] if origin else source.required_size if source else None
            if config.data.img_size and config.model.form == "dense" and not (source or origin):
                check_before_reading(config, world.size)
            splits = recipe.read_splits(config.data, trained_size)
        else:
            config, splits, remarks = recipe.choose(config, keep, source, world.size)
            source = source or finetune.open_source(config.model)  # it may now name the backbone
            notes += remarks
        data, generated = config.data, None
        if data.generated and not (earlier and relabels(data)):
            generated = GeneratedSet(
                data.generated, like=splits.train, count=data.generated_count, seed=config.seed
            )
        pseudo_labels = load_pseudo_labels(output, earlier.teacher, splits.train) if earlier else None

    # Teaching makes collective calls, so all must take the same branch. Those that differ are refused below.
    if all(world.gather(not earlier and bool(data.teacher or data.unlabelled))):
        pseudo_labels = teach(data, splits, generated, world)
    with world.together():
        generated = pseudo_labels.joined(generated, splits.train, data) if pseudo_labels else generated
        digest = checkpoint.data_digest(splits, generated)
        outline = checkpoint.data_outline(splits.train, generated)
        if earlier:
            check_same_images(digest, outline, earlier, output, splits.other_readings)

        torch.manual_seed(config.seed)
        origin = finetune.origin_of(source, splits.train, config.model) if source else origin
        sketch = finetune.create(config.model, splits.train, origin, "meta")
        check_limits(config, sketch, world.size)
        model = finetune.create(config.model, splits.train, origin)
        model.value_range = as_value_range(config.data.value_range)
        finetune.check_exportable(model, config.model, origin)
        if not earlier:
            finetune.initialize(model, source, origin, splits.train, config)
        if pseudo_labels and generated and keep is not None and not earlier:
            sizes = len(splits.train), len(generated), runtime.forward_flops(sketch)
            config, remarks = recipe.refit_for_teacher(config, keep, *sizes, world.size)
            data, notes = config.data, [*notes, *remarks]
            check_limits(config, sketch, world.size)
        images_to_see = config.epochs * len(splits.train) * (1 + data.generated_ratio if generated else 1)
        images_to_see = min(images_to_see, config.batch_size * (config.max_steps or sys.maxsize))
        seen = None if earlier else held_out.at_start(source, data, pseudo_labels)
        choices = runtime.choose(config, model, int(images_to_see))

    progress = earlier or Progress(config.model_dump(), choices, digest, data_outline=outline, origin=origin)
    progress.teacher = pseudo_labels.record if pseudo_labels else None
    check_processes_agree(progress, world)
    # Nodes may differ in their cores, but must compute alike.
    threads = progress.choices["threads"]
    progress.choices = world.gather(progress.choices)[0]
    progress.choices.update({"device": choices["device"], "threads": threads})
    trainer = Trainer(config, model, splits, generated, progress, output, restore=earlier is not None)
    trainer.notes = notes
    return trainer, None if earlier else pseudo_labels, seen


def check_before_reading(config: TrainConfig, processes: int) -> None:
    """Large images take long to read, so first try the least that they can be: grey, and of two classes."""
    arguments = config.model.arguments()
    arguments.update(in_chans=1, num_classes=2, img_size=config.data.img_size)
    if is_ours(config.model.name):  # another need not take such images
        check_limits(config, sketch_of(config.model.name, **arguments), processes)


def check_limits(config: TrainConfig, sketch: CertifiedModel, processes: int) -> None:
    """Refuse a run that cannot fit in memory, or be proven at its end. `sketch` may be on the meta device."""
    _check_memory(config, sketch, processes)
    try:
        _check_provable(sketch)
    except CertificationError as error:
        raise InputError(f"The trained model could not be proven at this data.img_size. {error}") from None


def _check_provable(model: CertifiedModel) -> None:
    """Apply the proof's limits to the model as training will leave it, with every block at work."""
    flops, levels = 0.0, cast(list[dict[str, int]], model.feature_info)
    for index, level in enumerate(levels):
        channels, (height, width) = (
            level["num_chs"],
            (-(-side // level["reduction"]) for side in model.img_size),
        )
        require_affordable_size((channels, height, width), "A map")
        if blocks := _convolutions(model, index):
            require_within(height * width, MOST_CONVOLVED_PIXELS, "Too many pixels for a 3x3 convolution")
            flops += blocks * frequency_flops(channels, height, width)
    require_affordable_work(flops, (model.in_chans, *model.img_size))


def _convolutions(model: CertifiedModel, stage: int) -> int:
    if isinstance(model, CompactLipShiFT):
        return model.depths[stage]
    return sum(isinstance(layer, Block) for layer in model.stages[stage].children())


def _check_memory(config: TrainConfig, sketch: CertifiedModel, processes: int) -> None:
    """The count errs low, so that no run that fits is refused."""
    on_cpu = runtime.device_type() != "cuda"  # MPS shares the host's memory
    memory = host_memory() if on_cpu else torch.cuda.get_device_properties().total_memory
    has = f"and this {'machine' if on_cpu else 'GPU'} has {memory / 1e9:,.1f} GB for each process"
    weights = sum(weight.numel() for weight in sketch.parameters())
    for_weights = _BYTES_PER_WEIGHT * weights
    if for_weights > memory:
        raise InputError(
            f"Training {weights:,} parameters takes at least {for_weights / 1e9:,.1f} GB, {has}. "
            "Choose a narrower or shallower model"
        )
    images, pixels = config.batch_size / processes, sketch.in_chans * math.prod(sketch.img_size)
    values = images * (pixels + _kept_values(sketch) / config.accumulation)
    if (needed := for_weights + _BYTES_PER_VALUE * values) > memory:
        raise InputError(
            f"A batch of {config.batch_size:,} images of {'x'.join(map(str, sketch.img_size))} "
            f"takes at least {needed / 1e9:,.1f} GB, {has}. "
            "Lower batch_size or data.img_size, or raise accumulation"
        )


def _kept_values(model: CertifiedModel) -> float:
    """Count the outputs of the blocks for one image, which wait for the backward pass."""
    area, levels = math.prod(model.img_size), cast(list[dict[str, int]], model.feature_info)
    return model.num_classes + sum(
        len(list(stage.children())) * level["num_chs"] * area / level["reduction"] ** 2
        for stage, level in zip(model.stages, levels, strict=True)
    )


def _begin(trainer: Trainer, pseudo_labels: PseudoLabels | None, seen: Seen | None) -> None:
    config = trainer.config
    if seen:
        held_out.save(trainer.output, seen)
    if pseudo_labels:
        pseudo_labels.save(trainer.output)
    settings = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
    checkpoint.write_text(trainer.output, "config.yaml", settings)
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
    manner += " with int16 products" * choices.get("fixed_point", False)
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


def export_and_measure(trainer: Trainer) -> dict[str, Any]:
    """The final figures are of the files that users will load, not of the model in memory."""
    config, splits, progress, output = trainer.config, trainer.splits, trainer.progress, trainer.output
    seen = held_out.saved(output, progress).adding(splits.seen)
    model = finetune.exportable(trainer.model, config.model, splits.train, progress.origin)
    with checkpoint.writing(output / "model"):
        export_model(model, output / "model", splits.train.classes, seen=seen)
    del model  # a placed model is large
    splits, overlap = held_out.unseen(splits, seen)
    sizes = splits.test_originals["size"].tolist()
    majority_class, baseline = majority_baseline(splits.train, splits.test)
    exported = load_model(output / "model")
    results = {
        "format_version": RESULTS_FORMAT,
        **evaluate(exported.to(trainer.accelerator.device), splits.test, config.eps, sizes),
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
        "data_path": place_of(config.data.source),
        "training_seconds": progress.seconds,
        "runtime": progress.choices,
        "versions": {"timm_lipshift": __version__, "timm": timm.__version__, "torch": str(torch.__version__)},
        "warnings": [*splits.warnings, *progress.warnings.values()],
        "history": progress.history,
    }
    checkpoint.write_text(output, "results.json", json.dumps(results, indent=2) + "\n")
    return results
