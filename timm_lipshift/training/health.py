"""Say early that a run is going wrong, and what is likely to help."""

import math
from typing import Any

from ..data import Splits
from .config import TrainConfig
from .images import majority_baseline

_STEPS_TO_LEARN = 100
_LEAST_VALIDATION = 10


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
    if len(splits.validation) < _LEAST_VALIDATION or step < min(_STEPS_TO_LEARN, total_steps / 3):
        return found
    name, baseline = majority_baseline(splits.train, splits.validation)
    smaller_eps = f"a smaller radius (eps={config.eps / 4:.2g})"
    if latest["clean"] <= baseline < 1:
        found["collapsed"] = (
            f"Training may have collapsed: validation accuracy is {latest['clean']:.1%}, and always "
            f"answering {name!r} gives {baseline:.1%}. Check the labels and the balance of the classes, "
            f"then try {smaller_eps} or {lower_rates(config)}"
        )
    elif latest["vra"] < latest["clean"] / 10 and step >= total_steps / 3:
        found["uncertified"] = (
            f"Almost nothing is certified: validation accuracy is {latest['clean']:.1%}, and VRA "
            f"{latest['vra']:.1%}. The classes may lie closer together than the radius allows. "
            f"Try {smaller_eps} or a larger data.img_size"
        )
    return found
