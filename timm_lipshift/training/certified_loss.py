"""The loss that any loop can train a certified model with."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.base import DEFAULT_EPS
from ..networks import CertifiableNetwork
from .config import TrainConfig
from .config_files import flatten, with_values
from .estimate import LipschitzEstimate, MarginRows
from .losses import Radius, emma_loss, margin_loss, trades_loss
from .network_estimate import NetworkEstimate
from .trainable import unwrapped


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
        focus: For "emma" and "margin": the power of the focal weight.
        trades_weight: For "trades": the weight of its divergence.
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
        focus: float = 0.0,
        trades_weight: float = 1.0,
        vectors: int = 4,
        iterations: int = 1,
        orthogonal: Iterable[Tensor] = (),
    ) -> None:
        super().__init__()
        loss = {"temperature": temperature, "eps_multiple": eps_multiple, "trades_weight": trades_weight}
        values = {
            "eps": eps,
            "loss": loss | {"name": name, "focus": focus},
            "estimate": {"vectors": vectors, "iterations": iterations},
        }
        config = with_values(TrainConfig(), flatten(values))
        if focus if name == "trades" else trades_weight != 1:
            raise InputError(f"The {name} loss has no {'focus' if name == 'trades' else 'trades_weight'}")
        losses: dict[str, Callable[..., Tensor]] = {
            "emma": partial(emma_loss, focus=config.loss.focus),
            "margin": partial(margin_loss, focus=config.loss.focus),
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
        logits, margins = tempered(logits, margins, trunk, self.temperature)
        return self._loss(logits, labels, margins, radius)


def tempered(
    logits: Tensor, margins: MarginRows, trunk: Tensor | float, temperature: float | None
) -> tuple[Tensor, MarginRows]:
    """A temperature is in units of the features' constant, so that scaling the network cannot undo it."""
    if temperature is None:
        return logits, margins
    unit = temperature * trunk
    return logits / unit, MarginRows(margins.head, margins.scale / unit)
