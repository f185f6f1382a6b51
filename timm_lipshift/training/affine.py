"""Tell an affine layer by trying it, so that power iteration can estimate a layer that it does not know."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..models.inference import strict_arithmetic

_INPUT_SCALES, _TOLERANCE = (1.0, 100.0), 1e-3


def linear_part(layer: nn.Module, x: Tensor) -> Tensor:
    with in_eval_mode(layer):
        y = layer(torch.cat([x, torch.zeros_like(x[:1])]))
    return y[:-1] - y[-1:]


def is_affine(layer: nn.Module, zeros: Tensor) -> bool:
    """Say whether the layer is affine in eval mode, with gradients for its weights. `zeros` is one input."""
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    with in_eval_mode(layer), strict_arithmetic(zeros.device):
        # A branch that starts at scale zero would hide its activation.
        moved = {name: weight + 0.1 * noise(weight) for name, weight in layer.named_parameters()}
        for scale in _INPUT_SCALES:
            first, second = scale * noise(zeros), scale * noise(zeros)
            y = functional_call(layer, moved, torch.cat([first, second, first + second, zeros]))
            if not (y[0] + y[1] - y[2] - y[3]).norm() <= _TOLERANCE * y.norm():
                return False
        with torch.enable_grad():
            return layer(zeros).requires_grad or not any(
                weight.requires_grad for weight in layer.parameters()
            )


@contextmanager
def in_eval_mode(layer: nn.Module) -> Iterator[None]:
    """Through `train`, in which a layer may work out the weights of eval mode."""
    modes = [(part, part.training) for part in layer.modules()]
    layer.eval()
    try:
        yield
    finally:
        layer.train(modes[0][1])
        for part, mode in modes:
            part.training = mode
