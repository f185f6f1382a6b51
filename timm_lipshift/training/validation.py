"""Figures during training, from the validation split."""

from typing import Any

import torch

from ..audit import evaluate
from ..audit.figures import bound_text, share_text
from ..audit.metrics import predictions
from ..data import ImageSet
from ..models import CertifiedModel
from .certified_loss import tempered
from .config import TrainConfig
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .losses import cannot_certify_logit, trades_loss

_ITERATIONS = 20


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
    correct, certified, loss, extremes = 0, 0, 0.0, list[torch.Tensor]()
    for logits, labels in predictions(model, images):
        right = logits.argmax(1) == labels
        correct += int(right.sum())
        certified += int((right & (logits.amax(1) > cannot_certify_logit(logits, margins, config.eps))).sum())
        extremes += logits.aminmax(dim=0)
        logits, rates = tempered(logits, margins, trunk, config.loss.temperature)
        loss += float(trades_loss(logits, labels, rates, config.eps)) * len(labels)
    return figures | {
        "clean": correct / len(images),
        "vra": evaluate(model, images, config.eps)["vra"] if prove else certified / len(images),
        "trades_loss": loss / len(images),
        "ignores_images": all(torch.allclose(logits, extremes[0], atol=1e-6) for logits in extremes),
    }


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
