"""Choose the settings that the user left open, from the images, the starting weights and the hardware."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..data import NAMES, Splits, is_lopsided, preview_training
from ..data.readers.download import ARCHIVES
from ..models import LipShiFT, LipShiFTv2
from ..models.shipped import BACKBONE
from ..utils.distributed import World
from . import backbone, starting
from .config import TrainConfig, flatten
from .optimizer import fine_tuning_rates
from .plan import Plan, read_splits
from .request import DEFAULT_RECIPE, Request, asks_for_dense
from .runtime import budget_kind
from .selection import BACKBONE_START, DETAILS, SCRATCH, best_of
from .starting import Pretrained

_LONGEST_SIDE = {"cpu": 64, "cuda": 128}
_IMAGES_TO_SEE = {"cpu": 500_000, "cuda": 5_000_000}
_FORWARD_FLOPS = {"cpu": 3e13, "cuda": 1e16}
_LARGEST_BATCH = {"cpu": 256, "cuda": 512}
_EPOCHS = (10, 60)
_STEPS_AN_EPOCH = 10
_FEW_IMAGES, _MANY_IMAGES = 2_000, 20_000
_VALIDATION_IMAGES = 500
_FINE_TUNING_SHARE = 0.5

_BALANCE, _FALSE_ALARMS = 0.75, 0.04

# Smaller images leave the backbone, and a maximum over positions, too small a map.
_LEAST_SIDE = 40
# A mark of a few pixels shows only in a large image, to a network that sees little around each position and
# then takes the maximum. A deeper one learns each training part by its background.
_DETAILS = {
    "model.name": DEFAULT_RECIPE,
    "model.widths": [16, 48, 96],
    "model.depths": [0, 1, 1],
    "model.patch_size": 4,
    "model.shift_divisions": 8,
    "model.global_pool": "max",
    "model.filter_limit": 0.3,
    "loss.temperature": 0.015,
    "loss.eps_multiple": 1,
    "data.jitter": 0.3,
    "data.flip": True,
    "data.vertical_flip": True,
}
_DETAILS_SIDE = {"cpu": 256, "cuda": 512}
_DETAILS_PIXELS = {"cpu": 4e9, "cuda": 4e10}
_DETAILS_STEPS_AN_EPOCH, _DETAILS_CROP = 30, 8

# Real labels are the surer ones, so they keep an eighth of each batch.
_TAUGHT_MOST_RATIO = 7
_TAUGHT_PASSES = {"cpu": 24, "cuda": 60}
_TAUGHT_IMAGES_TO_SEE = {"cpu": 200_000, "cuda": 10_000_000}
_TAUGHT_FORWARD_FLOPS = {"cpu": 6e13, "cuda": 2e16}
_TAUGHT_STEPS_A_PASS = 64


def fit_to_data(request: Request, pretrained: Pretrained | None, world: World) -> Plan:
    data = request.config.data
    if not pretrained and data.source in NAMES:  # the recipes were tuned for these
        plan = Plan(request, world, read_splits(data))
        return plan if data.source in ARCHIVES else best_of({SCRATCH: plan})  # photos keep their class
    labels, file_size = preview_training(
        data.source, labels=data.labels, groups=data.groups, skip_corrupt=data.skip_corrupt
    )
    share = round(_VALIDATION_IMAGES / len(labels), 2)
    request = request.choosing({"data.validation_fraction": min(max(share, 0.02), 0.1)})
    trained_size = pretrained.required_size if pretrained else None
    splits = read_splits(request.config.data, trained_size, _LONGEST_SIDE[budget_kind()])
    plan = _balanced(_reading(Plan(request, world, splits, pretrained), splits))
    if pretrained:
        return best_of({pretrained.name: _with_schedule(_fine_tuning(plan, pretrained))})
    shape = splits.train.images.shape
    if shape[1:] == (3, 32, 32) and shape[0] >= 2 * _MANY_IMAGES:  # like CIFAR
        return best_of({SCRATCH: plan})

    starts, given = {}, _given(request)
    named = {key: value for key, value in given.items() if key.startswith("model.")}
    is_open = min(shape[2:]) >= _LEAST_SIDE and given.get("optimizer.name") != "adamw"
    if is_open and not named:
        starts[BACKBONE_START] = _with_schedule(_from_backbone(plan))
    starts[SCRATCH] = _with_schedule(_from_scratch(plan))
    # Generated images have one size, and the default model by name only rules out the backbone.
    if is_open and named in ({}, {"model.name": DEFAULT_RECIPE}) and not data.generated:
        starts[DETAILS] = _for_details(plan, file_size or shape[2:])
    return best_of(starts)


def _reading(plan: Plan, splits: Splits) -> Plan:
    return replace(plan, splits=splits).choosing({"data.img_size": list(splits.train.images.shape[2:])})


def _balanced(plan: Plan) -> Plan:
    labels = plan.splits.train.labels
    if not is_lopsided(labels):
        return plan
    has_majority = 2 * labels.bincount().max() > len(labels)
    return plan.choosing(
        {"data.balance": _BALANCE, "data.false_alarms": _FALSE_ALARMS if has_majority else None}
    )


def _from_backbone(plan: Plan) -> Plan:
    note = (
        f"Starting from {BACKBONE}. It saw ImageNet photos, and its card gives their terms. "
        f"--model {DEFAULT_RECIPE} starts from scratch."
    )
    plan = plan.choosing({"model.name": BACKBONE}, note)
    pretrained = starting.open_pretrained(plan.config.model)
    assert pretrained
    return _fine_tuning(replace(plan, pretrained=pretrained), pretrained)


def _for_details(plan: Plan, file_size: Sequence[int]) -> Plan:
    """Take as many pixels as leave time for the fewest epochs."""
    kind, count = budget_kind(), len(plan.splits.train)
    affordable = math.sqrt(_DETAILS_PIXELS[kind] / _EPOCHS[0] / count * max(file_size) / min(file_size))
    side = min(int(affordable), _DETAILS_SIDE[kind], max(file_size))
    if plan.request.is_open("data.img_size") and side > max(plan.splits.train.images.shape[2:]):
        data = plan.config.data.model_copy(update={"img_size": None})
        plan = _reading(plan, read_splits(data, max_side=side))
    sides = plan.splits.train.images.shape[2:]
    epochs = min(max(round(_DETAILS_PIXELS[kind] / count / math.prod(sides)), 1), _EPOCHS[1])
    batch_size = _batch_size(plan, count / _DETAILS_STEPS_AN_EPOCH, 16, _LARGEST_BATCH["cpu"] // 2)
    plan = plan.choosing(_DETAILS | {"epochs": epochs, "batch_size": batch_size})
    every = math.ceil(plan.config.epochs / 10)
    crop = min(_DETAILS_CROP, min(sides) // 16)
    return plan.choosing({"validate_every": every, "prove_every": every, "data.crop_padding": crop})


def _given(request: Request) -> dict[str, Any]:
    return {
        key: value for key, value in flatten(request.config.model_dump()).items() if not request.is_open(key)
    }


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
    if plan.config.model.global_pool == "max":  # which needs a map to choose from
        return plan
    # A mean over a map throws signal away, so leave one of 1x1.
    merges = len(plan.empty_model.stages) - 1
    return plan.choosing({"model.patch_size": math.ceil(max(train.images.shape[2:]) / 2**merges)})


def _fine_tuning(plan: Plan, pretrained: Pretrained) -> Plan:
    """Take smaller steps, of a kind that these weights can take."""
    if pretrained.compact and not asks_for_dense(_given(plan.request)):
        plan = plan.choosing({"model.form": "compact"})
    config, values = plan.config, dict[str, Any]()
    if config.optimizer.name == "adamw" or not pretrained.is_orthogonal(config.model):
        values |= {"optimizer.name": "adamw", "estimate.vectors": 4}
    if isinstance(trained := pretrained.in_form(config.model), LipShiFT):
        values |= {"model.drop_rate": 0, "model.drop_path_rate": 0, "estimate.vectors": 4}
    rates = fine_tuning_rates(values.get("optimizer.name", "orthogonal"), trained)
    return plan.choosing(values | flatten(rates, "optimizer."))


def _with_schedule(plan: Plan) -> Plan:
    train, pretrained, kind = plan.splits.train, plan.pretrained, budget_kind()
    # The backbone's wide matrices make a step cost the same for any small batch.
    steps = _STEPS_AN_EPOCH / (2 if pretrained and backbone.is_backbone(pretrained.model) else 1)
    largest = _LARGEST_BATCH[kind if len(train) >= _MANY_IMAGES else "cpu"]
    wanted = min(max(_IMAGES_TO_SEE[kind] / len(train), _EPOCHS[0]), _EPOCHS[1])
    affordable = _FORWARD_FLOPS[kind] / (plan.forward_flops * len(train))
    epochs = max(round(min(wanted, affordable) * (_FINE_TUNING_SHARE if pretrained else 1)), 1)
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
