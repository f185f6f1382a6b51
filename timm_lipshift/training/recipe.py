"""Choose the settings that the user left open, from the images, the starting weights and the hardware."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..data import ImageSet, Splits, load_splits
from ..data.readers import NAMES, list_source
from ..data.readers.download import ARCHIVES
from ..data.splits import DEFAULT_SEED, plan_splits
from ..models import LipShiFT, LipShiFTv2
from ..models.shipped import BACKBONE
from . import augmentation, backbone, finetune, runtime
from .config import DataConfig, ModelConfig, TrainConfig, flatten, with_values
from .distributed import World
from .finetune import Source

_LONGEST_SIDE = {"cpu": 64, "cuda": 128}
_IMAGES_TO_SEE = {"cpu": 500_000, "cuda": 5_000_000}
_FORWARD_FLOPS = {"cpu": 3e13, "cuda": 1e16}
_EPOCHS = (10, 60)
_STEPS_AN_EPOCH = 10
_FEW_IMAGES, _MANY_IMAGES = 2_000, 20_000
_VALIDATION_IMAGES = 500
_FINE_TUNING_SHARE = 0.5
_OF_EITHER_FORM = {"model.name", "model.input_filter", "model.filter_limit"}


class Recipe(NamedTuple):
    config: TrainConfig
    splits: Splits
    notes: tuple[str, ...] = ()


def choose(config: TrainConfig, keep: Collection[str], source: Source | None, processes: int) -> Recipe:
    """Fit `config` to its data, leaving the keys in `keep` alone."""
    if not source and config.data.source in ARCHIVES:  # photos, whose mirror images keep their class
        return Recipe(config, read_splits(config.data))
    if not source and config.data.source in NAMES:
        return _tried(config, keep, read_splits(config.data), source, processes)
    real_device = runtime.device_type()
    device = "cuda" if real_device == "cuda" else "cpu"  # MPS gets a CPU's budgets
    chosen: dict[str, Any] = {}

    def settle(values: dict[str, Any]) -> TrainConfig:
        chosen.update({key: value for key, value in values.items() if key not in keep})
        return with_values(config, chosen)

    share = round(_VALIDATION_IMAGES / count_training_images(config.data), 2)
    fitted = settle({"data.validation_fraction": min(max(share, 0.02), 0.1)})
    trained_size = source.required_size if source else None
    splits = read_splits(fitted.data, trained_size, _LONGEST_SIDE[device])
    train = splits.train
    if not source and train.images.shape[1:] == (3, 32, 32) and len(train) >= 2 * _MANY_IMAGES:
        # The shipped recipes were tuned for just this. The size is recorded in case the files had several.
        return _tried(settle({"data.img_size": [32, 32]}), keep, splits, source, processes)

    given = {key: value for key, value in flatten(config.model_dump()).items() if key in keep}
    wants_a_model = any(key.startswith("model.") for key in given) or given.get("optimizer.name") == "adamw"
    contest = None if source or wants_a_model else backbone.contest(train)
    if contest and contest.backbone_wins:
        fitted = settle({"model.name": BACKBONE})
        source = finetune.open_source(fitted.model)
    if source and source.compact and not asks_for_dense(given):
        fitted = settle({"model.form": "compact"})
    settle(_fine_tuning(fitted, source) if source else _model(config, train, keep, device))
    # The backbone's wide matrices make a step cost the same for any small batch.
    steps = _STEPS_AN_EPOCH / (2 if source and backbone.is_backbone(source.model) else 1)
    batch_size = _batch_size(len(train), steps, device, processes * config.accumulation)
    fitted = settle({"data.img_size": list(train.images.shape[2:]), "batch_size": batch_size})
    epochs = config.epochs if "epochs" in keep else _epochs(fitted, train, source, device)
    fitted = settle(
        {
            "epochs": epochs,
            "prove_every": math.ceil(epochs / 10) if fitted.optimizer.name == "orthogonal" else 0,
            # Crops slow the fit, so only a long run gains from them.
            "data.crop_padding": min(train.images.shape[2:]) // 16 if epochs > 20 else 0,
            "data.flip": True,
        }
    )
    fitted, _, remarks = _tried(fitted, keep, splits, source, processes)
    settle({key: flatten(fitted.model_dump())[key] for key in augmentation.OFF})
    settings = " ".join(f"{key}={_as_override(value)}" for key, value in chosen.items())
    notes = [
        f"Chosen for these images on this {real_device}; give any as key=value to change it:\n  {settings}"
    ]
    notes += [*remarks, *([contest.note()] if contest else [])]
    return Recipe(fitted, splits, tuple(notes))


def _tried(
    config: TrainConfig, keep: Collection[str], splits: Splits, source: Source | None, processes: int
) -> Recipe:
    """Turn off the flips and crops that the user left open and that change the class. Say why."""
    from .run import check_limits  # `run` imports this module

    values = flatten(config.model_dump())
    if not (keys := [key for key in augmentation.OFF if key not in keep and values[key]]):
        return Recipe(config, splits)
    check_limits(config, _sketch(config, splits.train, source), processes)
    found = World().decided(lambda: augmentation.harmful(config, keys, splits, source))
    turned_off = with_values(config, {key: augmentation.OFF[key] for key in found})
    return Recipe(turned_off, splits, tuple(found.values()))


def asks_for_dense(given: Mapping[str, Any]) -> bool:
    """Say whether the settings that the user gave belong to the dense form of the paper's family."""
    if "model.form" in given:
        return given["model.form"] == "dense"
    keys = {key for key in given if key.startswith("model.")} - _OF_EITHER_FORM
    if any(key.startswith("model.compact_") for key in keys):
        return False
    return bool(keys) or given.get("optimizer.name") == "adamw"


def _model(config: TrainConfig, train: ImageSet, keep: Collection[str], device: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if "model.name" not in keep:
        roomy = device == "cuda" and len(train) >= _MANY_IMAGES
        values["model.name"] = "lipshiftv2_nano" if roomy else ModelConfig().name
        if len(train) < _FEW_IMAGES and not {"model.widths", "model.depths"} & set(keep):
            values["model.widths"] = [32, 64, 128, 128]
    sketch = _sketch(config, train, None)
    if isinstance(sketch, LipShiFTv2) and config.model.name != backbone.ARCHITECTURE:
        # Pooling a map throws signal away, so leave one of 1x1. The backbone's stem is too narrow for that.
        values["model.patch_size"] = math.ceil(max(train.images.shape[2:]) / 2 ** (len(sketch.stages) - 1))
    return values


def _fine_tuning(config: TrainConfig, source: Source) -> dict[str, Any]:
    """Departures from the default recipe: smaller steps, of a kind that these weights can take."""
    values: dict[str, Any] = {"optimizer.orthogonal_lr": 0.005, "optimizer.lr": 1e-3}
    if config.optimizer.name == "adamw" or not source.is_orthogonal(config.model):
        values = {"optimizer.name": "adamw", "optimizer.lr": 3e-5, "estimate.vectors": 4}
    values["optimizer.head_lr"] = 1e-3
    if isinstance(source.in_form(config.model), LipShiFT):
        values |= {"model.drop_rate": 0, "model.drop_path_rate": 0, "estimate.vectors": 4}
        # Every step that a resting block's scale takes, either way, raises the bound.
        values["optimizer.gain_lr"] = 3e-5
    return values


def _batch_size(images: int, steps: float, device: str, parts: int) -> int:
    """About so many steps an epoch, until larger batches stop being faster."""
    largest = 512 if device == "cuda" and images >= _MANY_IMAGES else 256
    size = min(max(2 ** round(math.log2(images / steps)), 16), largest)
    return math.ceil(size / parts) * parts


def _epochs(config: TrainConfig, train: ImageSet, source: Source | None, device: str) -> int:
    wanted = min(max(_IMAGES_TO_SEE[device] / len(train), _EPOCHS[0]), _EPOCHS[1])
    affordable = _FORWARD_FLOPS[device] / (runtime.forward_flops(_sketch(config, train, source)) * len(train))
    return max(round(min(wanted, affordable) * (_FINE_TUNING_SHARE if source else 1)), 1)


def _sketch(config: TrainConfig, train: ImageSet, source: Source | None) -> Any:
    """The model's shape, without weights."""
    origin = finetune.origin_of(source, train, config.model) if source else None
    return finetune.create(config.model, train, origin, "meta")


def _as_override(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).replace(" ", "")


def as_before(config: TrainConfig, keep: Collection[str] | None, earlier: dict[str, Any]) -> TrainConfig:
    """A resumed run takes the choices that it was started with, and no key that its release lacked."""
    own, keep = flatten(config.model_dump()), flatten(earlier) if keep is None else keep
    return with_values(TrainConfig.model_validate(earlier), {key: own[key] for key in keep if key in own})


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


# Real labels are the surer ones, so they keep an eighth of each batch.
_TAUGHT_MOST_RATIO = 7
_TAUGHT_PASSES = {"cpu": 24, "cuda": 60}
_TAUGHT_IMAGES_TO_SEE = {"cpu": 200_000, "cuda": 10_000_000}
_TAUGHT_FORWARD_FLOPS = {"cpu": 6e13, "cuda": 2e16}
_TAUGHT_LARGEST_BATCH = {"cpu": 256, "cuda": 512}
_TAUGHT_STEPS_A_PASS = 64


def refit_for_teacher(
    config: TrainConfig, keep: Collection[str], real: int, extra: int, flops: int, processes: int
) -> tuple[TrainConfig, tuple[str, ...]]:
    """Refit the open settings once a teacher has added images. Give the config, and notes for the user.

    An epoch is a pass over the real images, so a few hundred of those would leave most extra ones unseen.
    `flops` is the model's forward pass for one image.
    """
    device = "cuda" if runtime.device_type() == "cuda" else "cpu"
    chosen: dict[str, Any] = {}

    def settle(key: str, value: float, given: float) -> Any:
        return given if key in keep else chosen.setdefault(key, value)

    parts = processes * config.accumulation
    wanted = min(
        2 ** max(round(math.log2((real + extra) / _TAUGHT_STEPS_A_PASS)), 0), _TAUGHT_LARGEST_BATCH[device]
    )
    batch = settle("batch_size", max(math.ceil(wanted / parts) * parts, config.batch_size), config.batch_size)
    others = max(batch - 1, 1)  # a batch must hold an image of each kind
    ratio = math.ceil(100 * min(max(extra / real, 1 / others), _TAUGHT_MOST_RATIO, others)) / 100
    ratio = settle("data.generated_ratio", ratio, config.data.generated_ratio)
    images = min(
        _TAUGHT_PASSES[device] * (real + extra),
        _TAUGHT_IMAGES_TO_SEE[device],
        _TAUGHT_FORWARD_FLOPS[device] / flops,
    )
    images = max(images, config.epochs * real)  # never less training than without them
    an_epoch = batch * math.ceil(real / max(round(batch / (1 + ratio)), 1))
    epochs = settle("epochs", max(round(images / an_epoch), 1), config.epochs)
    if config.prove_every:
        settle("prove_every", math.ceil(epochs / 10), config.prove_every)
    settings = " ".join(f"{key}={value}" for key, value in chosen.items())
    note = f"With the extra images, these apply instead:\n  {settings}"
    return with_values(config, chosen), (note,) if chosen else ()
