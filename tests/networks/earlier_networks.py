"""Networks that release 0.3 certified, in `formats/network-certificates-0.3.json`. Never change them.

Their weights are small multiples of a power of two, so every machine works out the same bits from them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from random_networks import Call
from torch import nn

from timm_lipshift import certifiable, layers


def conv():
    return nn.Conv2d(8, 8, 3, padding=1)


def mirrored(x, conv):
    hidden = conv(x).relu()
    return x - 0.125 * F.conv2d(hidden, conv.weight.transpose(0, 1).flip(2, 3), padding=1) + hidden


def series(x, conv):
    kernel, term = (conv.weight - conv.weight.transpose(0, 1).flip(2, 3)) / 16, x
    for k in range(1, 4):
        x = x + (term := F.conv2d(term, kernel, padding=1) / k)
    return x


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 2))


NETWORKS = {
    "our layers": lambda: [
        layers.PixelNorm(0.5),
        layers.LipschitzSequential(layers.PatchConv(8, 8, 1), layers.MaxMin()),
        layers.CenterNorm(8),
        layers.ChannelCenter(),
        layers.BatchCenter(8),
        layers.Shift(5, circular=True),
        dense(),
    ],
    "our head": lambda: [layers.NormalizedHead(8, 2)],
    "weights on the left": lambda: [Call(lambda x, linear: linear.weight @ x, nn.Linear(4, 4)), dense()],
    "blocks and an ensemble": lambda: [
        Call(mirrored, conv()),
        Call(series, conv()),
        Call(lambda x: torch.cat([x[:, :2].tanh(), x[:, 2:4].abs()], 1)),
        Call(lambda x: torch.cat([x.relu(), (-x).relu()], 1)),
        Call(lambda x, first, second: (first(x) + second(x.abs())) / 2, dense(), dense()),
    ],
}


def build(name):
    net = nn.Sequential(nn.Conv2d(3, 8, 1), *NETWORKS[name]()).eval()
    for index, weight in enumerate(net.parameters()):
        weight.data = ((torch.arange(weight.numel()) + index).square() % 13 % 5 - 2).view(weight.shape) / 4
    return certifiable(net, (3, 4, 4), classes=["cat", "dog"])


def write_photos(folder):
    for index, name in enumerate(("cat", "dog")):
        (folder / name).mkdir(parents=True)
        pixels = np.arange(48).reshape(4, 4, 3) * (37 + 20 * index) % 256
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / "0.png")
