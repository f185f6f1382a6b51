"""Losses for certified accuracy: the formulas, the module that any loop can call, and a run's objective.

Each formula takes [K, K] Lipschitz estimates of the logits' differences.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..models import CertifiedModel
from ..models.base import DEFAULT_EPS
from ..networks import CertifiableNetwork
from .config import LossConfig, TrainConfig, flatten, with_values
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .network_estimate import NetworkEstimate
from .optimizer import orthogonal_weights, unwrapped

Margins = Tensor | MarginRows
Radius = Tensor | float


def emma_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, saturation: float = 0.0
) -> Tensor:
    """Raise each rival logit by the image's present radius against it, up to eps (Hu et al. 2023)."""
    rates = _rival_rates(margin_lipschitz, labels)
    with torch.no_grad():
        margins = logits.gather(1, labels[:, None]) - logits
        radii = margins / rates.clamp_min(torch.finfo(rates.dtype).tiny)
        # Apart, since no overload of `clamp` takes two ends that may each be a tensor or a number.
        radii = radii.clamp_min(0.01 * eps).clamp_max(eps)
    return _cross_entropy(logits + radii * rates, labels, saturation)


def margin_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, saturation: float = 0.0
) -> Tensor:
    """Raise each rival logit by all that a change of eps could gain it (Tsuzuku et al. 2018)."""
    return _cross_entropy(logits + eps * _rival_rates(margin_lipschitz, labels), labels, saturation)


def trades_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, weight: float = 1.0
) -> Tensor:
    """Cross-entropy plus the divergence that GloRo's "cannot certify" logit causes (Leino et al. 2021)."""
    # One more logit scales all other probabilities alike, so the divergence is the log of that factor.
    divergence = F.softplus(cannot_certify_logit(logits, margin_lipschitz, eps) - logits.logsumexp(1))
    return F.cross_entropy(logits, labels) + weight * divergence.mean()


def cannot_certify_logit(logits: Tensor, margin_lipschitz: Margins, eps: Radius) -> Tensor:
    """Give the highest that a rival of the predicted class could rise to within eps."""
    predicted = logits.argmax(1)
    raised = logits + eps * margin_lipschitz[predicted]
    return raised.scatter(1, predicted[:, None], -math.inf).amax(1)


def _cross_entropy(logits: Tensor, labels: Tensor, saturation: float) -> Tensor:
    """Give (1 - p^q) / q for the label's probability p (Zhang and Sabuncu 2018), which at q = 0 is -log p."""
    if not saturation:
        return F.cross_entropy(logits, labels)
    return -torch.expm1(-saturation * F.cross_entropy(logits, labels, reduction="none")).mean() / saturation


def _rival_rates(margin_lipschitz: Margins, labels: Tensor) -> Tensor:
    return margin_lipschitz[labels].scatter(1, labels[:, None], 0.0)


class CertifiedLoss(nn.Module):
    """`loss(model(x), labels)`: push each image's certified radius past `eps`.

    It reads the model's weights at each call and follows them to their device, but holds none of them. Its
    `state_dict` is the estimate's vectors, which move on at each call in training mode.

    Args:
        model: Any certified model or `certifiable` network. It may be compiled, or wrapped for DDP.
        eps: The radius to certify. A call may pass another, as a number or a 0-d tensor, to ramp it up.
        name: "emma", "margin" or "trades".
        temperature: Divides the logits, in units of the features' Lipschitz estimate, unless it is None.
        eps_multiple: Train for this multiple of `eps`.
        trades_weight: For "trades": the weight of its divergence.
        saturation: For the others: from 0 to 1, how far to give up on images that are far from certified.
        vectors: Singular vectors to track in each layer.
        iterations: Power iterations in each call.
        orthogonal: Weights that the optimiser keeps orthogonal. Naming them only saves time.
    """

    def __init__(
        self,
        model: nn.Module,
        eps: float = DEFAULT_EPS,
        *,
        name: str = "emma",
        temperature: float | None = 0.2,
        eps_multiple: float = 3.0,
        trades_weight: float = 1.0,
        saturation: float = 0.0,
        vectors: int = 4,
        iterations: int = 1,
        orthogonal: Iterable[Tensor] = (),
    ) -> None:
        super().__init__()
        loss = {"temperature": temperature, "eps_multiple": eps_multiple, "trades_weight": trades_weight}
        values = {
            "eps": eps,
            "loss": loss | {"name": name, "saturation": saturation},
            "estimate": {"vectors": vectors, "iterations": iterations},
        }
        config = with_values(TrainConfig(), flatten(values))
        if name != "trades" and trades_weight != 1:
            raise InputError(f"The {name} loss has no trades_weight")
        losses: dict[str, Callable[..., Tensor]] = {
            "emma": partial(emma_loss, saturation=config.loss.saturation),
            "margin": partial(margin_loss, saturation=config.loss.saturation),
            "trades": partial(trades_loss, weight=config.loss.trades_weight),
        }
        self._loss, self.iterations = losses[name], iterations
        self.eps, self.eps_multiple = config.eps, config.loss.eps_multiple
        self.temperature = config.loss.temperature
        model = unwrapped(model)
        self.estimate: LipschitzEstimate | NetworkEstimate = (
            NetworkEstimate(model, vectors)
            if isinstance(model, CertifiableNetwork)
            else LipschitzEstimate(model, vectors, orthogonal)
        )

    def forward(self, logits: Tensor, labels: Tensor, eps: Radius | None = None) -> Tensor:
        if logits.ndim != 2 or labels.shape != logits.shape[:1] or labels.is_floating_point():
            raise InputError(
                "CertifiedLoss takes [N, K] logits and N class numbers, not mixed or smoothed labels; got "
                f"logits of shape {tuple(logits.shape)}, and {labels.dtype} labels of {tuple(labels.shape)}"
            )
        radius, learns = (self.eps if eps is None else eps) * self.eps_multiple, torch.is_grad_enabled()
        # Margins are small differences of logits, which half precision would blur.
        with torch.autocast(logits.device.type, enabled=False):
            # Power iteration needs autograd, also where a framework validates in inference mode.
            with torch.inference_mode(False), torch.set_grad_enabled(learns):
                self.estimate.follow_weights()
                trunk, margins = self.estimate.by_rows(self.iterations)
            return self.from_estimate(logits.to(trunk.dtype), labels.long(), trunk, margins, radius)

    def from_estimate(
        self, logits: Tensor, labels: Tensor, trunk: Tensor, margins: MarginRows, radius: Radius
    ) -> Tensor:
        """Give the loss at just this radius, from `estimate.by_rows()`. This part compiles as one graph."""
        logits, margins = _tempered(logits, margins, trunk, self.temperature)
        return self._loss(logits, labels, margins, radius)


def tempered(
    logits: Tensor, margins: MarginRows, trunk: Tensor | float, loss: LossConfig
) -> tuple[Tensor, MarginRows]:
    """Give the logits and their rates as a run's loss sees them."""
    return _tempered(logits, margins, trunk, loss.temperature)


def _tempered(
    logits: Tensor, margins: MarginRows, trunk: Tensor | float, temperature: float | None
) -> tuple[Tensor, MarginRows]:
    """A temperature is in units of the features' constant, so that scaling the network cannot undo it."""
    if temperature is None:
        return logits, margins
    unit = temperature * trunk
    return logits / unit, MarginRows(margins.head, margins.scale / unit)


class Objective(nn.Module):
    """From images to the loss in one forward pass, so that DDP reduces the estimate's gradients too."""

    def __init__(self, model: CertifiedModel, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.config, loss = model, config, config.loss
        criterion = CertifiedLoss(
            model,
            config.eps,
            name=loss.name,
            temperature=loss.temperature,
            eps_multiple=loss.eps_multiple,
            trades_weight=loss.trades_weight if loss.name == "trades" else 1.0,
            saturation=loss.saturation,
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
