"""Say early that a run is going wrong, and what is likely to help."""

import math
from typing import Any

import torch

from ..audit.figures import share_text
from ..data import ImageSet, Splits
from .config import TrainConfig
from .images import majority_baseline

_STEPS_TO_LEARN = 100
_LEAST_VALIDATION, _TELLING_VALIDATION = 10, 100
_LEARNING_SHARE = 0.8


def lower_rates(config: TrainConfig) -> str:
    optimizer = config.optimizer
    rates = f"optimizer.lr={optimizer.lr / 4:.2g}"
    if optimizer.name == "orthogonal":
        rates += f" optimizer.orthogonal_lr={optimizer.orthogonal_lr / 4:.2g}"
    return f"lower learning rates ({rates})"


def symptoms(
    history: list[dict[str, Any]], step: int, total_steps: int, splits: Splits, config: TrainConfig
) -> dict[str, str]:
    """Give a warning for each kind of trouble that the latest epoch shows."""
    latest, found = history[-1], {}
    loss, guessing = latest["loss"], math.log(len(splits.train.classes))
    # The loss also rises as eps ramps up, but not to a multiple of what guessing costs.
    if loss > 20 * guessing or loss > 2 * max(guessing, min(figures["loss"] for figures in history)):
        found["diverging"] = (
            f"Training may be diverging: the loss is {loss:.3g}, and guessing gives {guessing:.3g}. "
            f"Try {lower_rates(config)}"
        )
    # On a small set an epoch is a step or two: too few to learn in, or for running means to catch up.
    has_had_time = step >= min(_STEPS_TO_LEARN, total_steps) or latest.get("ignores_images")
    if len(splits.validation) < _LEAST_VALIDATION or not has_had_time:
        return found
    name, baseline = majority_baseline(splits.train, splits.validation)
    smaller_eps = f"a smaller radius (eps={config.eps / 4:.2g})"
    comparison = (
        f"validation accuracy is {share_text(latest['clean'])}, "
        f"and always answering {name!r} gives {share_text(baseline)}"
    )
    # A few validation images can fall short by chance, so the training images must agree.
    is_learning = loss < _LEARNING_SHARE * _cost_of_guessing(splits.train)
    if latest["clean"] <= baseline < 1 and not is_learning:
        found["collapsed"] = (
            f"Training may have collapsed: {comparison}. Check the labels and the balance of the classes, "
            f"then try {smaller_eps} or {lower_rates(config)}"
            if step >= _STEPS_TO_LEARN or latest.get("ignores_images")
            else f"Training has learnt little in its {step} step(s): {comparison}. Try more epochs"
        )
    elif latest["clean"] <= baseline < 1 and len(splits.validation) >= _TELLING_VALIDATION:
        found["memorising"] = (
            f"The model fits its training images only: {comparison}. Check the labels, or add images"
        )
    elif latest["vra"] < latest["clean"] / 10 and step >= total_steps / 3:
        found["uncertified"] = (
            f"Almost nothing is certified: validation accuracy is {share_text(latest['clean'])}, and VRA "
            f"{share_text(latest['vra'])}. The classes may lie closer together than the radius allows. "
            f"Try {smaller_eps} or a larger data.img_size"
        )
    return found


def _cost_of_guessing(images: ImageSet) -> float:
    """Give the least loss that a model can reach without looking at the images."""
    return float(torch.special.entr(images.labels.bincount() / len(images)).sum())
