"""Find, by trial runs, whether flips or crops change the class of a user's images."""

import torch
from torch import Tensor

from ..audit.figures import share_text
from ..data.batches import crop_and_flip
from .config import flatten
from .limits import check_limits
from .plan import Plan
from .trial import Trial

OFF = {"data.flip": False, "data.crop_padding": 0}


def without_harmful(plan: Plan) -> Plan:
    """Turn off the flips and crops that the user left open and that change the class, and say why."""
    values = flatten(plan.config.model_dump())
    if not (keys := [key for key in OFF if plan.request.is_open(key) and values[key]]):
        return plan
    check_limits(plan.config, plan.empty_model, plan.world.size)
    found = plan.world.decided(lambda: _harmful(plan, keys))
    return plan.choosing({key: OFF[key] for key in found}, *found.values())


def _harmful(plan: Plan, keys: list[str]) -> dict[str, str]:
    """Give those of `keys` that must be `OFF`, each with its reason.

    One model, trained without either, answers for each image both as it is and changed. Where the change
    means nothing it does as well on both, however little it has learnt.
    """
    trial, plain, padding = Trial.within(plan.splits), plan.choosing(OFF), plan.config.data.crop_padding
    if not len(trial.judged):
        return {}
    model, found = trial.run(plain), {}
    images, right = trial.judged.images, trial.right(model)
    if "data.flip" in keys and trial.is_clearly_worse(mirrored := trial.right(model, images.flip(3)), right):
        found["data.flip"] = (
            f"Flips may change the class: a trial run without them got {_share(right)} of {len(right):,} "
            f"images right, and {_share(mirrored)} of their mirror images."
        )
    if "data.crop_padding" in keys and trial.is_clearly_worse(
        trial.right(model, _moved(images, padding)), right
    ):
        # Any model of centred objects does worse on moved ones, though crops may help it. So try them.
        cropped = trial.right(trial.run(plain.choosing({"data.crop_padding": padding})))
        if trial.is_clearly_worse(cropped, right):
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
