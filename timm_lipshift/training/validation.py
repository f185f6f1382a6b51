"""Figures during training, from the validation split."""

from typing import Any

import torch

from ..audit import evaluate
from ..audit.evaluation import predict
from ..audit.figures import bound_text, share_text
from ..data import ImageSet
from ..models import CertifiedModel
from .config import TrainConfig
from .estimate import LipschitzEstimate
from .losses import cannot_certify_logit, trades_loss
from .objective import tempered

_ITERATIONS = 20


@torch.no_grad()
def validate(
    model: CertifiedModel, estimate: LipschitzEstimate, images: ImageSet, config: TrainConfig, prove: bool
) -> dict[str, Any]:
    """Give clean accuracy, VRA, the TRADES loss and the bound, and say whether they are proven."""
    trunk, margins = (value.cpu() for value in estimate.eval()(_ITERATIONS))
    estimate.train()
    figures: dict[str, Any] = {"proven": prove, "lipschitz": float(trunk * estimate.head_norm().cpu())}
    if prove:
        figures["lipschitz"], margins = model.lipschitz_constant(), model.margin_lipschitz().float()
    if len(images):
        logits = predict(model, images)
        correct = logits.argmax(1) == images.labels
        robust = logits.amax(1) > cannot_certify_logit(logits, margins, config.eps)
        logits, margins = tempered(logits, margins, trunk, config.loss)
        figures |= {
            "clean": int(correct.sum()) / len(images),
            "vra": evaluate(model, images, config.eps)["vra"]
            if prove
            else int((correct & robust).sum()) / len(images),
            "trades_loss": float(trades_loss(logits, images.labels, margins, config.eps)),
        }
    return figures


def describe(figures: dict[str, Any]) -> str:
    kind = "proven" if figures["proven"] else "estimated"
    line = f"epoch {figures['epoch']}  loss {figures['loss']:.3f}"
    if "vra" in figures:
        clean, vra = share_text(figures["clean"]), share_text(figures["vra"])
        line += f"  | validation: clean {clean}  VRA {vra} ({kind})"
        line += f"  TRADES loss {figures['trades_loss']:.3f}"
    return f"{line}  bound {bound_text(figures['lipschitz'])} ({kind})"


def tracker_values(figures: dict[str, Any]) -> dict[str, float]:
    """Name the figures so that a dashboard never draws estimated and proven ones as one curve."""
    kind = "proven" if figures["proven"] else "estimated"
    names = {
        "loss": "train/loss",
        "clean": "validation/clean",
        "trades_loss": "validation/trades_loss",
        "vra": f"validation/vra_{kind}",
        "lipschitz": f"lipschitz_{kind}",
    }
    return {name: figures[key] for key, name in names.items() if key in figures}
