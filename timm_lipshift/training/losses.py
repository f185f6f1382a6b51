"""Losses for certified accuracy: the formulas, the module that any loop can call, and a run's objective.

Each formula takes [K, K] Lipschitz estimates of the logits' differences.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..models import CertifiedModel
from ..networks import CertifiableNetwork
from ..proof import DEFAULT_EPS
from .config import TrainConfig, flatten, with_values
from .estimate import LipschitzEstimate, MarginRows, head_matrix
from .network_estimate import NetworkEstimate
from .optimizer import orthogonal_weights, unwrapped

Margins = Tensor | MarginRows
Radius = Tensor | float
Reduction = Literal["mean", "sum", "none"]

# Mixup and CutMix give an image two labels.
_CERTIFIED_LABELS = 2


def emma_loss(
    logits: Tensor,
    labels: Tensor,
    margin_lipschitz: Margins,
    eps: Radius,
    saturation: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """Raise each rival logit by the image's present radius against it, up to eps (Hu et al. 2023)."""
    rates = _rival_rates(margin_lipschitz, labels)
    with torch.no_grad():
        margins = logits.gather(1, labels[:, None]) - logits
        radii = margins / rates.clamp_min(torch.finfo(rates.dtype).tiny)
        # Apart, since no overload of `clamp` takes two ends that may each be a tensor or a number.
        radii = radii.clamp_min(0.01 * eps).clamp_max(eps)
    return _cross_entropy(logits + radii * rates, labels, saturation, reduction)


def margin_loss(
    logits: Tensor,
    labels: Tensor,
    margin_lipschitz: Margins,
    eps: Radius,
    saturation: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """Raise each rival logit by all that a change of eps could gain it (Tsuzuku et al. 2018)."""
    return _cross_entropy(
        logits + eps * _rival_rates(margin_lipschitz, labels), labels, saturation, reduction
    )


def trades_loss(
    logits: Tensor,
    labels: Tensor,
    margin_lipschitz: Margins,
    eps: Radius,
    weight: float = 1.0,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross-entropy plus the divergence that GloRo's "cannot certify" logit causes (Leino et al. 2021)."""
    # One more logit scales all other probabilities alike, so the divergence is the log of that factor.
    divergence = F.softplus(cannot_certify_logit(logits, margin_lipschitz, eps) - logits.logsumexp(1))
    return F.cross_entropy(logits, labels, reduction=reduction) + weight * _reduced(divergence, reduction)


def cannot_certify_logit(logits: Tensor, margin_lipschitz: Margins, eps: Radius) -> Tensor:
    """Give the highest that a rival of the predicted class could rise to within eps."""
    predicted = logits.argmax(1)
    raised = logits + eps * margin_lipschitz[predicted]
    return raised.scatter(1, predicted[:, None], -math.inf).amax(1)


def _cross_entropy(logits: Tensor, labels: Tensor, saturation: float, reduction: Reduction) -> Tensor:
    """Give (1 - p^q) / q for the label's probability p (Zhang and Sabuncu 2018), which at q = 0 is -log p."""
    if not saturation:
        return F.cross_entropy(logits, labels, reduction=reduction)
    each = torch.expm1(-saturation * F.cross_entropy(logits, labels, reduction="none"))
    return -_reduced(each, reduction) / saturation


def _reduced(each: Tensor, reduction: Reduction) -> Tensor:
    return each if reduction == "none" else each.sum() if reduction == "sum" else each.mean()


def _rival_rates(margin_lipschitz: Margins, labels: Tensor) -> Tensor:
    return margin_lipschitz[labels].scatter(1, labels[:, None], 0.0)


class CertifiedLoss(nn.Module):
    """`loss(model(x), labels)`: push each image's certified radius past `eps`.

    It reads the model's weights at each call and follows them to their device, but holds none of them. Its
    `state_dict` is the estimate's vectors, which move on at each call in training mode.

    Labels are class numbers, or [N, K] probabilities as timm's `Mixup` gives them. An image is trained to be
    certified for its two likeliest labels, each in its share above the third. What remains, such as
    smoothing, counts as plain cross-entropy: nobody wants a wrong class certified.

    Args:
        model: Any certified model or `certifiable` network. It may be compiled, or wrapped for DDP.
        eps: The radius to certify. A call may pass another, as a number or a 0-d tensor, to ramp it up.
        name: "emma", "margin" or "trades".
        temperature: Divides the logits, in units of the features' Lipschitz estimate, unless it is None.
        eps_multiple: Train for this multiple of `eps`.
        trades_weight: For "trades": the weight of its divergence.
        saturation: For the others: from 0 to 1, how far to give up on images that are far from certified.
        weight: One for each class, as in `torch.nn.CrossEntropyLoss`.
        label_smoothing: As there.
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
        weight: Tensor | Sequence[float] | None = None,
        label_smoothing: float = 0.0,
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
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing must lie between 0 and 1; got {label_smoothing!r}")
        self.label_smoothing, self._class_logits = label_smoothing, model.class_logits
        self.weight = None if weight is None else _class_weights(weight, max(model.num_classes, 2))
        self.estimate: LipschitzEstimate | NetworkEstimate = (
            NetworkEstimate(model, vectors)
            if isinstance(model, CertifiableNetwork)
            else LipschitzEstimate(model, vectors, orthogonal)
        )

    def forward(self, logits: Tensor, labels: Tensor, eps: Radius | None = None) -> Tensor:
        if logits.ndim == 0 or logits.shape[1:].numel() != max(logits.shape[1:], default=1):
            raise InputError(f"CertifiedLoss takes [N, K] logits; got the shape {tuple(logits.shape)}")
        logits = self._class_logits(logits)
        if labels.shape != (logits.shape if labels.is_floating_point() else logits.shape[:1]):
            raise InputError(
                "CertifiedLoss takes N class numbers, or [N, K] probabilities; got logits of shape "
                f"{tuple(logits.shape)}, and {labels.dtype} labels of {tuple(labels.shape)}"
            )
        radius, learns = (self.eps if eps is None else eps) * self.eps_multiple, torch.is_grad_enabled()
        # Margins are small differences of logits, which half precision would blur.
        with torch.autocast(logits.device.type, enabled=False):
            # Power iteration needs autograd, also where a framework validates in inference mode.
            with torch.inference_mode(False), torch.set_grad_enabled(learns):
                self.estimate.follow_weights()
                trunk, margins = self.estimate.by_rows(self.iterations)
            labels = labels.to(trunk.dtype) if labels.is_floating_point() else labels.long()
            return self.from_estimate(logits.to(trunk.dtype), labels, trunk, margins, radius)

    def from_estimate(
        self, logits: Tensor, labels: Tensor, trunk: Tensor, margins: MarginRows, radius: Radius
    ) -> Tensor:
        """Give the loss at just this radius, from `estimate.by_rows()`. This part compiles as one graph."""
        logits, margins = tempered(logits, margins, trunk, self.temperature)
        is_soft = labels.is_floating_point()
        if not is_soft and self.weight is None and not self.label_smoothing:
            return self._loss(logits, labels, margins, radius)
        count = logits.shape[1]
        weight = logits.new_ones(count) if self.weight is None else self.weight.to(logits)
        shares = labels if is_soft else F.one_hot(labels, count).to(logits.dtype)
        shares = shares * (1 - self.label_smoothing) + self.label_smoothing / count
        top, classes = shares.topk(min(_CERTIFIED_LABELS + 1, count))
        total = F.cross_entropy(logits, shares.minimum(top[:, -1:]), weight, reduction="sum")
        for share, label in zip((top - top[:, -1:]).T[:-1], classes.T[:-1], strict=True):
            each = self._loss(logits, label, margins, radius, reduction="none")
            total = total + (share * weight[label] * each).sum()
        return total / (
            len(labels) if is_soft else weight[labels].sum().clamp_min(torch.finfo(total.dtype).tiny)
        )


def _class_weights(given: Tensor | Sequence[float], classes: int) -> Tensor:
    weight = torch.as_tensor(given).detach().float()
    if weight.shape != (classes,) or not (weight.isfinite() & (weight >= 0)).all():
        raise InputError(f"weight must give each of the {classes} classes a finite number, 0 or more")
    return weight


def tempered(
    logits: Tensor, margins: MarginRows, trunk: Tensor | float, temperature: float | None
) -> tuple[Tensor, MarginRows]:
    """A temperature is in units of the features' constant, so that scaling the network cannot undo it."""
    if temperature is None:
        return logits, margins
    unit = temperature * trunk
    return logits / unit, MarginRows(margins.head, margins.scale / unit)  # torch.compile cannot trace its `/`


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
