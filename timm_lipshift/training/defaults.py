"""Choose the settings that the user left open, from the images, the starting weights and the hardware."""

import math
from dataclasses import replace
from typing import Any

from ..data import NAMES, preview_training
from ..data.readers.download import ARCHIVES
from ..models import LipShiFT, LipShiFTv2
from ..models.shipped import BACKBONE
from ..utils.distributed import World
from . import backbone, finetune
from .augmentation import without_harmful
from .config import TrainConfig, flatten
from .finetune import Source
from .optimizer import fine_tuning_rates
from .plan import Plan, read_splits
from .request import DEFAULT_RECIPE, Request, asks_for_dense
from .runtime import budget_kind

_LONGEST_SIDE = {"cpu": 64, "cuda": 128}
_IMAGES_TO_SEE = {"cpu": 500_000, "cuda": 5_000_000}
_FORWARD_FLOPS = {"cpu": 3e13, "cuda": 1e16}
_LARGEST_BATCH = {"cpu": 256, "cuda": 512}
_EPOCHS = (10, 60)
_STEPS_AN_EPOCH = 10
_FEW_IMAGES, _MANY_IMAGES = 2_000, 20_000
_VALIDATION_IMAGES = 500
_FINE_TUNING_SHARE = 0.5

# Real labels are the surer ones, so they keep an eighth of each batch.
_TAUGHT_MOST_RATIO = 7
_TAUGHT_PASSES = {"cpu": 24, "cuda": 60}
_TAUGHT_IMAGES_TO_SEE = {"cpu": 200_000, "cuda": 10_000_000}
_TAUGHT_FORWARD_FLOPS = {"cpu": 6e13, "cuda": 2e16}
_TAUGHT_STEPS_A_PASS = 64


def fit_to_data(request: Request, source: Source | None, world: World) -> Plan:
    data = request.config.data
    if not source and data.source in NAMES:  # the recipes were tuned for these
        plan = Plan(request, world, read_splits(data))
        return plan if data.source in ARCHIVES else without_harmful(plan)  # photos keep their class
    labels, _ = preview_training(data.source, labels=data.labels, skip_corrupt=data.skip_corrupt)
    share = round(_VALIDATION_IMAGES / len(labels), 2)
    request = request.choosing({"data.validation_fraction": min(max(share, 0.02), 0.1)})
    trained_size = source.required_size if source else None
    splits = read_splits(request.config.data, trained_size, _LONGEST_SIDE[budget_kind()])
    shape = splits.train.images.shape
    plan = Plan(request, world, splits, source).choosing({"data.img_size": list(shape[2:])})
    if not source and shape[1:] == (3, 32, 32) and len(splits.train) >= 2 * _MANY_IMAGES:  # like CIFAR
        return without_harmful(plan)
    probes = None if source or _names_a_model(request) else backbone.probe(splits.train)
    if probes and probes.backbone_wins:
        plan = plan.choosing({"model.name": BACKBONE})
        plan = replace(plan, source=finetune.open_source(plan.config.model))
    plan = _fine_tuning(plan, plan.source) if plan.source else _from_scratch(plan)
    return without_harmful(_with_schedule(plan.choosing({}, *([probes.note()] if probes else []))))


def _given(request: Request) -> dict[str, Any]:
    return {
        key: value for key, value in flatten(request.config.model_dump()).items() if not request.is_open(key)
    }


def _names_a_model(request: Request) -> bool:
    given = _given(request)
    return any(key.startswith("model.") for key in given) or given.get("optimizer.name") == "adamw"


def _from_scratch(plan: Plan) -> Plan:
    request, train = plan.request, plan.splits.train
    if request.is_open("model.name"):
        is_roomy = budget_kind() == "cuda" and len(train) >= _MANY_IMAGES
        plan = plan.choosing({"model.name": "lipshiftv2_nano" if is_roomy else DEFAULT_RECIPE})
        if len(train) < _FEW_IMAGES and request.is_open("model.depths"):
            plan = plan.choosing({"model.widths": [32, 64, 128, 128]})
    # The backbone's stem is too narrow for larger patches.
    if not isinstance(plan.empty_model, LipShiFTv2) or plan.config.model.name == backbone.ARCHITECTURE:
        return plan
    # A mean over a map throws signal away, so leave one of 1x1.
    merges = len(plan.empty_model.stages) - 1
    return plan.choosing({"model.patch_size": math.ceil(max(train.images.shape[2:]) / 2**merges)})


def _fine_tuning(plan: Plan, source: Source) -> Plan:
    """Take smaller steps, of a kind that these weights can take."""
    if source.compact and not asks_for_dense(_given(plan.request)):
        plan = plan.choosing({"model.form": "compact"})
    config, values = plan.config, dict[str, Any]()
    if config.optimizer.name == "adamw" or not source.is_orthogonal(config.model):
        values |= {"optimizer.name": "adamw", "estimate.vectors": 4}
    if isinstance(trained := source.in_form(config.model), LipShiFT):
        values |= {"model.drop_rate": 0, "model.drop_path_rate": 0, "estimate.vectors": 4}
    rates = fine_tuning_rates(values.get("optimizer.name", "orthogonal"), trained)
    return plan.choosing(values | flatten(rates, "optimizer."))


def _with_schedule(plan: Plan) -> Plan:
    train, source, kind = plan.splits.train, plan.source, budget_kind()
    # The backbone's wide matrices make a step cost the same for any small batch.
    steps = _STEPS_AN_EPOCH / (2 if source and backbone.is_backbone(source.model) else 1)
    largest = _LARGEST_BATCH[kind if len(train) >= _MANY_IMAGES else "cpu"]
    wanted = min(max(_IMAGES_TO_SEE[kind] / len(train), _EPOCHS[0]), _EPOCHS[1])
    affordable = _FORWARD_FLOPS[kind] / (plan.forward_flops * len(train))
    epochs = max(round(min(wanted, affordable) * (_FINE_TUNING_SHARE if source else 1)), 1)
    plan = plan.choosing({"batch_size": _batch_size(plan, len(train) / steps, 16, largest), "epochs": epochs})
    config = plan.config
    return plan.choosing(
        {
            "prove_every": math.ceil(config.epochs / 10) if config.optimizer.name == "orthogonal" else 0,
            # Crops slow the fit, so only a long run gains from them.
            "data.crop_padding": min(train.images.shape[2:]) // 16 if config.epochs > 20 else 0,
            "data.flip": True,
        }
    )


def _batch_size(plan: Plan, wanted: float, least: int, most: int) -> int:
    """Give a power of two near `wanted`, or the next size that the processes and parts can share."""
    size, parts = (
        min(max(2 ** round(math.log2(wanted)), least), most),
        plan.world.size * plan.config.accumulation,
    )
    return math.ceil(size / parts) * parts


def fit_to_extra_images(plan: Plan) -> Plan:
    """An epoch is a pass over the real images, so a few hundred would leave most of a teacher's unseen."""
    if not plan.generated:
        return plan
    before, kind, real, extra = plan.config, budget_kind(), len(plan.splits.train), len(plan.generated)
    wanted = _batch_size(plan, (real + extra) / _TAUGHT_STEPS_A_PASS, 1, _LARGEST_BATCH[kind])
    plan = plan.choosing({"batch_size": max(wanted, before.batch_size)})
    batch = plan.config.batch_size
    others = max(batch - 1, 1)  # a batch must hold an image of each kind
    ratio = math.ceil(100 * min(max(extra / real, 1 / others), _TAUGHT_MOST_RATIO, others)) / 100
    plan = plan.choosing({"data.generated_ratio": ratio})
    images = min(
        _TAUGHT_PASSES[kind] * (real + extra),
        _TAUGHT_IMAGES_TO_SEE[kind],
        _TAUGHT_FORWARD_FLOPS[kind] / plan.forward_flops,
    )
    images = max(images, before.epochs * real)  # never less training than without them
    an_epoch = batch * math.ceil(real / max(round(batch / (1 + plan.config.data.generated_ratio)), 1))
    plan = plan.choosing({"epochs": max(round(images / an_epoch), 1)})
    return plan.choosing({"prove_every": math.ceil(plan.config.epochs / 10) if before.prove_every else 0})


def describe_choices(asked: TrainConfig, chosen: TrainConfig) -> list[str]:
    before = flatten(asked.model_dump())
    changes = [
        f"{key}={str(value).lower() if isinstance(value, bool) else str(value).replace(' ', '')}"
        for key, value in flatten(chosen.model_dump()).items()
        if value != before[key]
    ]
    heading = "Chosen for these images and this machine; give any as key=value to change it:"
    return [heading, f"  {' '.join(changes)}"] if changes else []
