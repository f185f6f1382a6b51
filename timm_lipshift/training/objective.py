"""From images to the loss, in one forward pass, so that gradients through the estimate are reduced too."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..models import CertifiedModel
from .config import LossConfig, TrainConfig
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .losses import emma_loss, margin_loss, trades_loss
from .optimizer import orthogonal_weights


class Objective(nn.Module):
    def __init__(self, model: CertifiedModel, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.estimate = LipschitzEstimate(
            model, config.estimate.vectors, orthogonal_weights(model, config.optimizer)
        )
        self.features: Callable[..., Tensor] = model.forward_features
        self.loss: Callable[..., Tensor] = self._loss

    def forward(self, images: Tensor, labels: Tensor, eps: Tensor | float) -> Tensor:
        features = self.features(images)
        # Margins are small differences of logits, which half precision would blur.
        with torch.autocast(images.device.type, enabled=False):
            return self.loss(features, labels, self.estimate.trunk(self.config.estimate.iterations), eps)

    def _loss(self, features: Tensor, labels: Tensor, trunk: Tensor, eps: Tensor | float) -> Tensor:
        logits, loss = self.model.forward_head(features.float()), self.config.loss
        logits, margins = tempered(logits, MarginRows(head_matrix(self.model), trunk), trunk, loss)
        if loss.name == "trades":
            return trades_loss(logits, labels, margins, eps, loss.trades_weight)
        return (emma_loss if loss.name == "emma" else margin_loss)(logits, labels, margins, eps, loss.focus)


def tempered(
    logits: Tensor, margins: MarginRows, trunk: Tensor | float, loss: LossConfig
) -> tuple[Tensor, MarginRows]:
    """A temperature is in units of the features' constant, so that scaling the network cannot undo it."""
    if loss.temperature is None:
        return logits, margins
    unit = loss.temperature * trunk
    return logits / unit, MarginRows(margins.head, margins.scale / unit)
