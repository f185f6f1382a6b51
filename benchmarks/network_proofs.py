"""Time `certifiable` on networks of a few million parameters, and print each as JSON.

For our own models inside a module, it also gives the certified radii as a share of those worked out by hand
from `margin_lipschitz`, summed over CIFAR-10's first test images.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_lipshift import certifiable
from timm_lipshift.data import load_splits


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def sll_dense(x: Tensor, linear: nn.Linear) -> Tensor:
    w = linear.weight
    return x - F.linear(2 / (w @ w.T).abs().sum(1) * linear(x).relu(), w.T)


def sll_conv(x: Tensor, conv: nn.Conv2d) -> Tensor:
    w = conv.weight
    rates = 2 / F.conv2d(w, w, padding=2).abs().sum((1, 2, 3))
    return x - F.conv_transpose2d(rates[:, None, None] * conv(x).relu(), w, padding=1)


def householder(z: Tensor) -> Tensor:
    x, y = z.chunk(2, 1)
    side = 0.6 * x - 0.8 * y
    return torch.cat([x - 1.2 * side * (side > 0), y + 1.6 * side * (side > 0)], 1)


def sll() -> nn.Module:
    """Twelve convolutional blocks at 32 px, and four dense ones."""
    return nn.Sequential(
        Function(lambda x: F.pad(x, (0, 0, 0, 0, 0, 29))),
        *(Function(sll_conv, nn.Conv2d(32, 64, 3, padding=1)) for _ in range(12)),
        nn.AvgPool2d(4, divisor_override=4),
        nn.Flatten(),
        *(Function(sll_dense, nn.Linear(2048, 384)) for _ in range(4)),
        nn.Linear(2048, 10),
    )


def plain() -> nn.Module:
    """Down to 4 px and up again, with Householder activations."""
    layers = [
        *(nn.Conv2d(inputs, outputs, 4, 2, 1) for inputs, outputs in ((3, 32), (32, 64), (64, 128))),
        nn.ConvTranspose2d(128, 64, 4, 2, 1),
        nn.Upsample(scale_factor=0.75, mode="bilinear"),
        nn.Sequential(nn.Flatten(), nn.Linear(2304, 1024)),
        nn.Linear(1024, 256),
    ]
    return nn.Sequential(
        *(part for layer in layers for part in (layer, Function(householder))), nn.Linear(256, 10)
    )


def compositions() -> dict[str, tuple[nn.Module, Tensor]]:
    """Give each network, and the bounds on its margins by hand."""
    names = ("lipshiftv2_nano.cifar10", "lipshift_t_light.cifar10")
    models: list[Any] = [timm.create_model(name, pretrained=True).requires_grad_(False) for name in names]
    nano, light = models
    head = nn.Linear(nano.num_features, 10, bias=False)
    head.weight.data = nano.head.fc.unit_rows().flip(0)
    rates = nano.margin_lipschitz()
    return {
        "ensemble": (
            Function(lambda x, a, b: (a(x) + b(x)) / 2, nano, light),
            (rates + light.margin_lipschitz()) / 2,
        ),
        "flipped copy": (Function(lambda x, a: torch.stack([a(x), a(x.flip(3))]).mean(0), nano), rates),
        "new head": (
            Function(lambda x, a, b: b(a.forward_features(x).mean((2, 3))), nano, head),
            rates.flip(0, 1),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--images", type=int, default=32)
    args = parser.parse_args()
    torch.manual_seed(0)
    x = load_splits(args.data).test.images[: args.images] / 255
    for name, (net, rates) in ({"SLL": (sll(), None), "plain": (plain(), None)} | compositions()).items():
        started = time.process_time()
        model = certifiable(net.eval())
        figures = {
            "network": name,
            "parameters": sum(weight.numel() for weight in net.parameters()),
            "cpu_seconds": round(time.process_time() - started, 1),
        }
        if rates is not None:
            with torch.no_grad():
                top, label = (logits := net(x).double()).max(1)
            by_hand = ((top[:, None] - logits) / rates[label]).scatter(1, label[:, None], torch.inf).amin(1)
            for path, exact in (("default", None), ("exact", True)):
                figures[f"share_{path}"] = float(model.certify(x, exact=exact).radius.sum() / by_hand.sum())
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
