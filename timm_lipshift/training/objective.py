"""From images to the loss, in one forward pass, so that gradients through the estimate are reduced too."""

import logging
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from ..models import CertifiedModel
from .certified_loss import CertifiedLoss
from .config import TrainConfig
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .optimizer import orthogonal_weights


class Objective(nn.Module):
    def __init__(self, model: CertifiedModel, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.config, loss = model, config, config.loss
        if loss.name == "trades" and loss.focus:
            logging.getLogger(__name__).warning("loss.focus has no effect with loss.name=trades")
        criterion = CertifiedLoss(
            model,
            config.eps,
            name=loss.name,
            temperature=loss.temperature,
            eps_multiple=loss.eps_multiple,
            **({"trades_weight": loss.trades_weight} if loss.name == "trades" else {"focus": loss.focus}),
            vectors=config.estimate.vectors,
            iterations=config.estimate.iterations,
            orthogonal=orthogonal_weights(model, config.optimizer),
        )
        # Checkpoints hold the estimate under this name. It runs apart from the rest, which can be compiled.
        self.estimate = cast(LipschitzEstimate, criterion.estimate)
        self._criterion = criterion.from_estimate
        self.features: Callable[..., Tensor] = model.forward_features
        self.loss: Callable[..., Tensor] = self._loss

    def forward(self, images: Tensor, labels: Tensor, eps: Tensor | float) -> Tensor:
        features = self.features(images)
        # Margins are small differences of logits, which half precision would blur.
        with torch.autocast(images.device.type, enabled=False):
            return self.loss(features, labels, self.estimate.trunk(self.config.estimate.iterations), eps)

    def _loss(self, features: Tensor, labels: Tensor, trunk: Tensor, eps: Tensor | float) -> Tensor:
        logits = self.model.forward_head(features.float())
        return self._criterion(logits, labels, trunk, MarginRows(head_matrix(self.model), trunk), eps)
