"""Each layer again, in 60-digit arithmetic on arrays of Python objects, for one CHW image."""

import mpmath
import numpy as np
import torch

from timm_lipshift import layers
from timm_lipshift.layers.blocks import Block, PatchEmbed, PatchMerge

mp = mpmath.mp.clone()
mp.dps = 60


def exact(tensor):
    return np.vectorize(mp.mpf, otypes=[object])(tensor.detach().double().numpy())


def length(x):
    return mp.sqrt((x * x).sum())


def by_channel(tensor):
    return exact(tensor)[:, None, None]


def logits(model, x):
    for _, layer in model.trunk_steps():
        x = forward(layer, x)
    return forward(model.head, x)


def forward(layer, x):
    match layer:
        case torch.nn.Identity():
            return x
        case layers.PixelNorm():
            return (x - 0.5) / layer.std
        case layers.InputFilter():  # its rounded cosines are weights like any others
            damping, *bases = map(exact, layer.factors(*x.shape[1:], torch.empty(0, dtype=torch.float64)))
            return x - along_each(damping * along_each(x, bases), [basis.T for basis in bases])
        case layers.CenterNorm():
            centred = (x - x.sum(0) / len(x)) * len(x) / (len(x) - 1)
            return centred * by_channel(layer.weight) + by_channel(layer.bias)
        case layers.BatchCenter():
            return x + by_channel(layer.bias) - by_channel(layer.running_mean)
        case layers.Shift():  # read the permutation off numbered entries, with 0 for the fill
            numbers = torch.arange(1.0, x.size + 1).view(1, *x.shape)
            return np.append(mp.zero, x)[layer(numbers)[0].long().numpy()]
        case layers.MaxMin():
            return np.concatenate([np.maximum(*np.split(x, 2)), np.minimum(*np.split(x, 2))])
        case layers.PartialAbs():
            folded = int(len(x) * layer.fraction)
            return np.concatenate([abs(x[:folded]), x[folded:]])
        case layers.PatchConv():
            return convolve(x, layer.weight, layer.bias, layer.weight.shape[2])
        case layers.LiResConv():
            padded = np.pad(x, [(0, 0), (1, 1), (1, 1)])
            return x + by_channel(layer.scale) * convolve(padded, layer.weight, layer.bias, 1)
        case layers.AvgPool():
            return x.sum((1, 2)) / x[0].size
        case layers.MaxPool():
            return x.max((1, 2))
        case layers.NormalizedLinear():
            return np.array([(row * x).sum() / (length(row) or 1) for row in exact(layer.weight)]) + exact(
                layer.bias
            )
        case layers.NormalizedHead():
            return forward(layer.fc, forward(layer.pool, forward(layer.norm, x)))
        case PatchEmbed():
            return forward(layer.norm, forward(layer.conv, x))
        case PatchMerge():
            return forward(layer.conv, forward(layer.norm, x))
        case Block():
            x = forward(layer.shift, x)
            branch = forward(layer.act, forward(layer.conv, forward(layer.norm, x)))
            skip = x if layer.skip_gain is None else x * layer.skip_gain.item()
            return skip + by_channel(layer.scale) * branch
    raise NotImplementedError(layer)


def along_each(x, matrices):
    for matrix in matrices:
        x = np.tensordot(x, matrix, (0, 1))
    return x


def convolve(x, kernel, bias, stride):
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[2:], (1, 2))[:, ::stride, ::stride]
    return np.tensordot(exact(kernel), windows, [(1, 2, 3), (0, 3, 4)]) + (
        0 if bias is None else by_channel(bias)
    )
