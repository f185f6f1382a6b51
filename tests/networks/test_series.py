"""The exponential series of a skew-symmetric convolution proves near 1, and no other series does."""

import pytest
import torch
import torch.nn.functional as F
from oracle import norm_of, require_sound
from random_networks import Call
from torch import nn

SIZE = (3, 3, 4)


def series(
    terms=10, scale=0.15, sign=-1, divisor=float, padding=(1, 1, 1, 1), mode=None, between=lambda x: x
):
    def layer(x, conv):
        kernel = scale * (conv.weight + sign * conv.weight.transpose(0, 1).flip(2, 3))
        term = total = x
        for k in range(1, terms + 1):
            term = (
                F.conv2d(F.pad(term, padding, mode), kernel)
                if mode
                else F.conv2d(term, kernel, conv.bias, padding=1)
            )
            total = total + (term := between(term) / divisor(k))
        return total

    torch.manual_seed(0)
    conv = nn.Conv2d(3, 3, 3)
    nn.init.normal_(conv.weight)
    return Call(layer, conv)


@pytest.mark.parametrize("mode", [None, "circular"])
def test_the_series_proves_one(mode):
    assert (
        1
        <= require_sound(
            nn.Sequential(series(scale=0.1, mode=mode), series(scale=0.07, mode=mode), nn.Flatten()), SIZE
        )
        < 1.01
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"terms": 2},
        {"terms": 5, "scale": 0.4},
        {"sign": 1},
        {"sign": -0.9},
        {"divisor": lambda k: 1.0},
        {"divisor": lambda k: -k if k == 3 else k},
        {"mode": "replicate"},
        {"mode": "circular", "padding": (2, 0, 1, 1)},
        {"between": lambda x: x.flip(1)},
        {"between": lambda x: x * torch.tensor([1.0, -1, 1]).view(3, 1, 1)},
    ],
)
def test_any_other_series_is_bounded_truly(settings):
    proven, true = norm_of(series(**settings), SIZE)
    assert 1.01 < true <= proven
