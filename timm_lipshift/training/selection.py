"""Decide by trial runs which start suits a user's images, and whether flips or crops change their class."""

import sys
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from ..audit.figures import share_text
from ..data.batches import crop_and_flip
from ..errors import InputError
from .config import flatten
from .limits import check_limits
from .plan import Plan
from .trial import LARGEST_BATCH, Trial, divided, is_clearly_worse

SCRATCH, BACKBONE_START, DETAILS = "from scratch", "the backbone", "small details"

_OFF = {"data.flip": False, "data.vertical_flip": False, "data.crop_padding": 0}
_FLIPS = {"data.flip": ("Flips", 3), "data.vertical_flip": ("Vertical flips", 2)}
# Each start gets this share of its own run. Much less would favour trained weights, which begin ahead.
_START_SHARE, _START_IMAGES = 0.25, 10_000
# Small marks have small radii, so a model of them must tell the classes apart better by this much AUC.
_DETAILS_LEAD = 0.03
# Rare images that no small input tells from the usual ones are likely to differ in small marks. A short trial
# on a few of them understates that start, which learns slowest, so there it need only keep up.
_POOR_AUC, _DETAILS_LAG = 0.8, 0.05
# Flips and crops need less: this share of the run, within these numbers of steps.
_SHARE, _MOST_STEPS = 0.05, 150
_LEAST_STEPS, _LEAST_FINE_TUNING_STEPS, _LEAST_MAXIMUM_STEPS = 30, 10, 120


def best_of(starts: Mapping[str, Plan]) -> Plan:
    """Give the best of these plans, without the flips and crops that do harm. The first wins a tie."""
    first = next(iter(starts.values()))
    if len(starts) == 1 and not _open_augmentations(first):
        return first
    check_limits(first.config, first.empty_model, first.world.size)
    name, harmful, notes = first.world.decided(lambda: _try(starts))
    return _without(starts[name], harmful).choosing({}, *notes)


def _try(starts: Mapping[str, Plan]) -> tuple[str, dict[str, str], list[str]]:
    """Give the best start's name, its harmful keys, and what to tell the user."""
    name, first = next(iter(starts.items()))
    if not len(divided(first.splits)[1]):
        return name, {}, []
    if len(starts) == 1:
        return name, _harmful(first), []
    harmful, scores, aucs = {}, {}, {}
    for name, plan in starts.items():
        if _fits(plan):
            print(f"Trial run: {name}, at {_sides(plan)}", file=sys.stderr)
            # Without flips and crops a model soon knows a small set by heart, so starts are tried with them.
            harmful[name] = _harmful(plan)
            trial = Trial(
                _without(plan, harmful[name]), max(_START_SHARE * plan.images_to_see, _START_IMAGES)
            )
            scores[name], aucs[name] = trial.score(), trial.auc()
    best = winner(scores, aucs, first.config.data.false_alarms is not None)
    notes = [f"Trial runs, judged on {len(trial.judged):,} images that they did not train on:"]
    notes += [
        f"  {name}, at {_sides(starts[name])}: score {share_text(scores[name])}, AUC {aucs[name]:.2f}"
        + " (chosen)" * (name == best)
        for name in scores
    ]
    return best, harmful[best], notes


def winner(scores: Mapping[str, float], aucs: Mapping[str, float], has_usual_class: bool) -> str:
    others = [name for name in scores if name != DETAILS]
    to_beat = max(aucs[name] for name in others)
    to_beat += -_DETAILS_LAG if has_usual_class and to_beat < _POOR_AUC else _DETAILS_LEAD
    return DETAILS if aucs.get(DETAILS, -1) > to_beat else max(others, key=scores.__getitem__)


def _without(plan: Plan, harmful: Mapping[str, str]) -> Plan:
    return plan.choosing({key: _OFF[key] for key in harmful}, *harmful.values())


def _images_to_judge_flips(plan: Plan) -> float:
    least = _LEAST_FINE_TUNING_STEPS if plan.pretrained else _LEAST_STEPS
    if plan.config.model.global_pool == "max":  # only one position of each channel learns in a step
        least = _LEAST_MAXIMUM_STEPS
    steps = min(max(_SHARE * plan.images_to_see / plan.config.batch_size, least), _MOST_STEPS)
    return steps * min(plan.config.batch_size, LARGEST_BATCH)


def _fits(plan: Plan) -> bool:
    with suppress(InputError):
        check_limits(plan.config, plan.empty_model, plan.world.size)
        return True
    return False


def _sides(plan: Plan) -> str:
    return "x".join(map(str, plan.splits.train.images.shape[2:]))


def _open_augmentations(plan: Plan) -> list[str]:
    values = flatten(plan.config.model_dump())
    return [key for key in _OFF if plan.request.is_open(key) and values[key]]


def _harmful(plan: Plan) -> dict[str, str]:
    """Give the keys that must be off, each with its reason.

    One model, trained without either, answers for each image both as it is and changed. Where the change
    means nothing it does as well on both, however little it has learnt.
    """
    keys, padding, found = _open_augmentations(plan), plan.config.data.crop_padding, dict[str, str]()
    if not keys:
        return {}
    trial = Trial(plan.choosing(_OFF), _images_to_judge_flips(plan))
    judged, right = trial.judged, trial.right()
    for key, (name, axis) in _FLIPS.items():
        if key in keys and is_clearly_worse(mirrored := trial.right(judged.images.flip(axis)), right, judged):
            found[key] = (
                f"{name} may change the class: a trial run without them got {_share(right)} of "
                f"{len(right):,} images right, and {_share(mirrored)} of their mirror images."
            )
    if "data.crop_padding" in keys and is_clearly_worse(
        trial.right(_moved(judged.images, padding)), right, judged
    ):
        # Any model of centred objects does worse on moved ones, though crops may help it. So try them.
        cropped = Trial(trial.plan.choosing({"data.crop_padding": padding}), trial.images).right()
        if is_clearly_worse(cropped, right, judged):
            found["data.crop_padding"] = (
                f"Crops may change the class, and are off: a trial run without them got {_share(right)} of "
                f"{len(right):,} images right, and one with them {_share(cropped)}."
            )
    return found


def _moved(images: Tensor, padding: int) -> Tensor:
    stream = torch.Generator().manual_seed(0)
    shifts = torch.randint(-padding, padding + 1, (len(images), 2), generator=stream)
    return crop_and_flip(images, shifts, torch.zeros(len(images), dtype=torch.bool))


def _share(right: Tensor) -> str:
    return share_text(int(right.sum()) / len(right))
