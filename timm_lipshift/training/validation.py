"""Figures during training, from the validation split, and early warnings that a run is going wrong."""

import math
from typing import Any

import torch

from ..audit import evaluate
from ..audit.figures import bound_text, share_text
from ..audit.metrics import predictions
from ..data import ImageSet, Splits
from ..models import CertifiedModel
from .config import TrainConfig
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .losses import cannot_certify_logit, tempered, trades_loss

_ITERATIONS = 20

_STEPS_TO_LEARN = 100
_LEAST_VALIDATION, _TELLING_VALIDATION = 10, 100
_LEARNING_SHARE = 0.8


@torch.no_grad()
def validate(
    model: CertifiedModel, estimate: LipschitzEstimate, images: ImageSet, config: TrainConfig, prove: bool
) -> dict[str, Any]:
    """Give clean accuracy, VRA, the TRADES loss and the bound, and say whether they are proven."""
    trunk = estimate.eval().by_rows(_ITERATIONS)[0].cpu()
    estimate.train()
    head = head_matrix(model).cpu()
    head_norm = torch.linalg.matrix_norm(head, 2)
    bound = model.lipschitz_constant() if prove else float(trunk * head_norm)
    figures: dict[str, Any] = {"proven": prove, "lipschitz": bound}
    if not len(images):
        return figures
    margins = MarginRows(head, bound / head_norm if prove else trunk)
    right, certified, loss, extremes = [], [], 0.0, list[torch.Tensor]()
    for logits, labels in predictions(model, images):
        right.append(logits.argmax(1) == labels)
        certified.append(right[-1] & (logits.amax(1) > cannot_certify_logit(logits, margins, config.eps)))
        extremes += logits.aminmax(dim=0)
        logits, rates = tempered(logits, margins, trunk, config.loss.temperature)
        loss += float(trades_loss(logits, labels, rates, config.eps)) * len(labels)
    is_right, is_certified = torch.cat(right), torch.cat(certified)
    if config.data.balance:
        figures["mean_recall"] = _mean_recall(is_right, images.labels)
        figures["estimated_mean_vra"] = _mean_recall(is_certified, images.labels)
    return figures | {
        "clean": int(is_right.sum()) / len(images),
        "vra": evaluate(model, images, config.eps)["vra"] if prove else int(is_certified.sum()) / len(images),
        "trades_loss": loss / len(images),
        "ignores_images": all(torch.allclose(logits, extremes[0], atol=1e-6) for logits in extremes),
    }


def _mean_recall(counts: torch.Tensor, labels: torch.Tensor) -> float:
    return float((labels.bincount(counts.double()) / labels.bincount()).nanmean())


def describe(figures: dict[str, Any]) -> str:
    kind = "proven" if figures["proven"] else "estimated"
    line = f"epoch {figures['epoch']}  loss {figures['loss']:.3f}"
    if "vra" in figures:
        clean, vra = share_text(figures["clean"]), share_text(figures["vra"])
        recall = f"mean recall {share_text(figures['mean_recall'])}  " if "mean_recall" in figures else ""
        line += f"  | validation: {recall}clean {clean}  VRA {vra} ({kind})"
        line += f"  TRADES loss {figures['trades_loss']:.3f}"
    return f"{line}  bound {bound_text(figures['lipschitz'])} ({kind})"


def tracker_values(figures: dict[str, Any]) -> dict[str, float]:
    """Name the figures so that a dashboard never draws estimated and proven ones as one curve."""
    kind = "proven" if figures["proven"] else "estimated"
    names = {
        "loss": "train/loss",
        "clean": "validation/clean",
        "mean_recall": "validation/mean_recall",
        "trades_loss": "validation/trades_loss",
        "vra": f"validation/vra_{kind}",
        "lipschitz": f"lipschitz_{kind}",
    }
    return {name: figures[key] for key, name in names.items() if key in figures}


def training_warnings(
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
    measure, reached = "accuracy", latest["clean"]
    if "mean_recall" in latest:  # a balanced run gives up accuracy on purpose
        measure, reached = "mean recall", latest["mean_recall"]
        baseline = 1 / len(splits.validation.labels.unique())
    smaller_eps = f"a smaller radius (eps={config.eps / 4:.2g})"
    comparison = (
        f"validation {measure} is {share_text(reached)}, "
        f"and always answering {name!r} gives {share_text(baseline)}"
    )
    # A few validation images can fall short by chance, so the training images must agree.
    is_learning = loss < _LEARNING_SHARE * _cost_of_guessing(splits.train, config.data.balance)
    if reached <= baseline < 1 and not is_learning:
        found["collapsed"] = (
            f"Training may have collapsed: {comparison}. Check the labels and the balance of the classes, "
            f"then try {smaller_eps} or {lower_rates(config)}"
            if step >= _STEPS_TO_LEARN or latest.get("ignores_images")
            else f"Training has learnt little in its {step} step(s): {comparison}. Try more epochs"
        )
    elif reached <= baseline < 1 and len(splits.validation) >= _TELLING_VALIDATION:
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


def lower_rates(config: TrainConfig) -> str:
    optimizer = config.optimizer
    rates = f"optimizer.lr={optimizer.lr / 4:.2g}"
    if optimizer.name == "orthogonal":
        rates += f" optimizer.orthogonal_lr={optimizer.orthogonal_lr / 4:.2g}"
    return f"lower learning rates ({rates})"


def majority_baseline(train: ImageSet, images: ImageSet) -> tuple[str, float]:
    """Give the commonest training class, and the share of `images` that always answering it gets right."""
    label = int(train.labels.bincount().argmax())
    return train.classes[label], int((images.labels == label).sum()) / max(len(images), 1)


def _cost_of_guessing(images: ImageSet, balance: float) -> float:
    """Give the least loss that a model can reach without looking at the images."""
    draws = images.labels.unique(return_counts=True)[1] ** (1.0 - balance)
    return float(torch.special.entr(draws / draws.sum()).sum())
