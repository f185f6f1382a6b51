"""Seeded networks that draw on every operation that `certifiable` covers."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Call(nn.Module):
    """A function of the input and of the given parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def max_min(x):
    first, second = x.split(x.shape[1] // 2, 1)
    return torch.cat([torch.max(first, second), torch.min(first, second)], 1)


def group_sort_2(x):
    pairs = x.view(len(x), -1, 2, *x.shape[2:])
    return torch.cat([pairs.min(2, keepdim=True)[0], pairs.max(2, keepdim=True)[0]], 2).view(x.shape)


def add_in_place(x, branch):
    y = branch(x).clone()
    y += x
    return y.relu_()


def written_in_parts(x, branch):
    wide = x.new_zeros(len(x), 2 * x.shape[1] + 1, *x.shape[2:])
    wide[:, 1::2] = branch(x)
    wide[:, :-1:2] += x
    wide[:, -1] = 0.25
    return wide


class Householder(nn.Module):
    """Reflects each pair of channels that lies beyond a line. Its rounded sines leave a tiny step there."""

    def __init__(self, channels):
        super().__init__()
        self.angles = nn.Parameter(3 * torch.randn(channels // 2, 1, 1))

    def forward(self, z):
        (x, y), sin, cos = z.chunk(2, 1), self.angles.sin(), self.angles.cos()
        side = x * (self.angles / 2).sin() - y * (self.angles / 2).cos()
        first = x * (side <= 0) + (x * cos + y * sin) * (side > 0)
        return torch.cat([first, y * (side <= 0) + (x * sin - y * cos) * (side > 0)], 1)


class ConvBlock(nn.Module):
    """An SLL block. A `step` above 2 breaks its bound of 1."""

    def __init__(self, channels, step=2.0, activation=nn.ReLU, inner=6, taps=3, **geometry):
        super().__init__()
        self.conv = nn.Conv2d(channels, inner, taps, **({"padding": taps // 2} | geometry))
        self.q, self.activation, self.step = nn.Parameter(torch.randn(inner)), activation(), step

    def rates(self):
        w, q = self.conv.weight, self.q.exp()
        gram = F.conv2d(w, w, padding=w.shape[-1] - 1).abs().sum((2, 3))
        return (self.step * q / (gram @ q))[:, None, None]

    def forward(self, x):
        conv, hidden = self.conv, self.rates() * self.activation(self.conv(x))
        return x - F.conv_transpose2d(
            hidden, conv.weight, None, conv.stride, conv.padding, 0, conv.groups, conv.dilation
        )


ACTIVATIONS = [
    *(
        nn.ReLU,
        nn.ReLU6,
        nn.Tanh,
        nn.Sigmoid,
        nn.GELU,
        nn.SiLU,
        nn.Mish,
        nn.Hardswish,
        nn.Hardsigmoid,
        nn.SELU,
    ),
    lambda: nn.GELU("tanh"),
    lambda: nn.ELU(2.0),
    lambda: nn.LeakyReLU(-1.7),
    lambda: nn.PReLU(init=1.3),
    lambda: nn.Hardtanh(-0.3, 0.7),
    lambda: Call(torch.abs),
    lambda: nn.CELU(0.7),
    lambda: nn.Softplus(2.0, 30),
    nn.LogSigmoid,
    nn.Softshrink,
    lambda: Call(lambda x: x * x.sigmoid()),
    lambda: Call(lambda x: torch.sigmoid(-1.702 * x) * x),
    lambda: Call(lambda x: x * F.hardsigmoid(x)),
]


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.1, 2)
    return norm


def convolution(draw, channels):
    def two(*values):
        return draw.choice(values), draw.choice(values)

    groups = draw.choice([count for count in (1, 1, 2, channels) if channels % count == 0])
    stride, mode = two(1, 1, 2, 3), draw.choice(["zeros", "zeros", "circular", "reflect", "replicate"])
    padding = "same" if stride == (1, 1) and draw.random() < 0.5 else two(0, 1, 2, 3)
    outputs = groups * draw.randint(1, max(1, 4 // groups))
    return nn.Conv2d(channels, outputs, two(1, 2, 3, 4), stride, padding, two(1, 1, 2), groups, True, mode)


def part(draw, channels):
    def same():
        return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), draw.choice(ACTIVATIONS)())

    kernel, stride, ceil = draw.randint(2, 3), draw.randint(1, 3), draw.random() < 0.5
    sides, scale = (draw.randint(1, 7), draw.randint(1, 7)), torch.randn(channels, 1, 1)
    order = torch.randint(channels, (channels,))
    return draw.choice(
        [
            lambda: convolution(draw, channels),
            lambda: nn.Sequential(conv := convolution(draw, channels), batch_norm(conv.out_channels)),
            lambda: nn.Sequential(batch_norm(channels), convolution(draw, channels)),
            lambda: nn.utils.parametrizations.weight_norm(convolution(draw, channels)),
            lambda: draw.choice(ACTIVATIONS)(),
            lambda: Call(draw.choice([max_min, group_sort_2, lambda x: x.sort(1)[0]])),
            lambda: nn.MaxPool2d(kernel, stride, 1, ceil_mode=ceil),
            lambda: nn.MaxPool2d(kernel, stride, dilation=2),
            lambda: nn.AvgPool2d(kernel, stride, 1, ceil, count_include_pad=kernel == 2),
            lambda: draw.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(sides),
            lambda: nn.LPPool2d(2, kernel, stride, ceil),
            lambda: draw.choice([nn.PixelShuffle, nn.PixelUnshuffle])(2),
            lambda: Call(lambda x: x.permute(0, 1, 3, 2).flip(2).roll(1, 3)[:, order]),
            lambda: Call(lambda x: (1 - x * scale) / 0.7),
            lambda: Call(lambda x: x - x.mean(1, keepdim=True)),
            lambda: Call(lambda x: x + x.mean((2, 3), keepdim=True)),
            lambda: Call(lambda x: torch.cat([x.relu(), (-x).relu()], 1)),
            lambda: Call(lambda x, f: torch.sub(x, f(x), alpha=-1.5), same()),
            lambda: Call(lambda x, f: torch.cat([x, f(x), x[:, :1]], 1), same()),
            lambda: Call(lambda x, f: torch.maximum(x, f(x)), same()),
            lambda: Call(lambda x, f: f(x.movedim(1, 3)).movedim(3, 1), nn.Linear(channels, 2)),
            lambda: Call(add_in_place, same()),
            lambda: Call(written_in_parts, same()),
            lambda: Call(lambda x, f: torch.stack([x, f(x), -x]).mean(0), same()),
            lambda: Call(lambda x, f: (x**2 + 0.5 * f(x) ** 2 + 1e-3).sqrt(), same()),
            lambda: Call(lambda x, f: torch.cat([x[:, :, :1], f(x[:, :, 1:])], 2), same()),
            lambda: Call(lambda x: torch.where(x > 0.1, x, 0.3 * x + 0.07)),
            lambda: nn.Sequential(nn.Conv2d(channels, 4, 1), Householder(4)),
            lambda: ConvBlock(channels, draw.choice([2, 9]), draw.choice(ACTIVATIONS)),
            lambda: nn.Sequential(nn.ConvTranspose2d(channels, 2, kernel, stride, 1), batch_norm(2)),
            lambda: nn.Upsample(sides, mode=draw.choice(["nearest", "bilinear", "bicubic"])),
            lambda: draw.choice([nn.Softmax, nn.LogSoftmax])(draw.randint(1, 3)),
        ]
    )()


def random_network(seed):
    """Give a network in eval mode, and its input size."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    size = (draw.choice([1, 2, 4]), draw.randint(3, 6), draw.randint(3, 6))
    x, parts, count = torch.rand(2, *size), [], draw.randint(1, 4)
    while len(parts) < count:
        candidate = part(draw, x.shape[1]).eval()
        try:
            y = candidate(x).contiguous()
        except (RuntimeError, ValueError):  # it does not fit this size
            continue
        if 2 <= y[0].numel() <= 400 and y.isfinite().all():
            x, parts = y, [*parts, nn.Sequential(candidate, Call(torch.Tensor.contiguous))]
    features = x[0].numel()
    heads = [
        [],
        [nn.Linear(features, 3)],
        [nn.Linear(features, 5), batch_norm(5, nn.BatchNorm1d), draw.choice(ACTIVATIONS)(), nn.Linear(5, 3)],
    ]
    return nn.Sequential(*parts, nn.Flatten(), *draw.choice(heads)).eval(), size
