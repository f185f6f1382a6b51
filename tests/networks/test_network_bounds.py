"""No bound on an ordinary network is below what its Jacobians, attacks and rounding errors show."""

import itertools
import math
import os
import random

import mpmath
import pytest
import torch
import torch.nn.functional as F
from oracle import dense, norm_of, require_sound
from random_networks import ACTIVATIONS, Call, batch_norm, convolution, group_sort_2, max_min, random_network
from torch import nn

from timm_lipshift import certifiable
from timm_lipshift.bounds.entrywise import CURVES, curve_roundings
from timm_lipshift.bounds.joint import Slopes

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:This network's proven")
SEEDS = range(int(os.environ.get("LIPSHIFT_TEST_GRAPHS", 50)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_hold_against_jacobians_attacks_and_their_own_rounding(seed):
    net, size = random_network(seed)
    require_sound(net, size, mean=0.4, std=torch.rand(size[0]) + 0.2)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions_of_any_geometry_are_bounded(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        size = (draw.randint(1, 4), draw.randint(1, 8), draw.randint(1, 8))
        layer = convolution(draw, size[0])
        if seed % 2:  # all taps add up, as in the worst case for padding
            layer.weight.data.abs_()
        try:
            if layer(torch.zeros(1, *size)).numel() > 1:
                break
        except RuntimeError:
            pass
    proven, true = norm_of(layer, size)
    assert true <= proven


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, 4, 2, 1),
        lambda: nn.Conv2d(4, 6, 3, 3),
        lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2, padding_mode="circular"),
        lambda: nn.Conv2d(4, 6, 4, 2, 1, padding_mode="circular"),
        lambda: nn.Sequential(batch_norm(4), nn.Conv2d(4, 6, 3, padding=1), batch_norm(6)),
        lambda: Call(max_min),
        lambda: Call(group_sort_2),
        lambda: Call(lambda x: torch.cat([x.relu(), (-x).relu()], 1)),
        lambda: Call(lambda x: torch.cat([x[:, 1::2], x[:, ::2]], 1)),
        lambda: Call(lambda x: torch.stack([x.amax(1), x.amax(1)], 1)),
        lambda: Call(lambda x: torch.stack([x[:, :1].amax(1), x[:, :1].amin(1)], 1)),
        lambda: Call(lambda x: x - x.mean((2, 3), keepdim=True)),
        lambda: Call(lambda x: torch.linalg.vector_norm(x, dim=(2, 3))),
        lambda: Call(lambda x: x.mean(1, keepdim=True).expand(-1, 5, -1, -1)),
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(7)),
        lambda: nn.LPPool2d(2, 2),
        lambda: nn.MaxPool2d(2),
        lambda: nn.ReplicationPad2d(2),
        lambda: nn.PixelUnshuffle(2),
    ],
)
def test_bounds_are_tight_where_they_can_be(make):
    torch.manual_seed(0)
    proven, true = norm_of(make(), (4, 6, 6))
    assert true <= proven * (1 + 1e-15) and proven <= 1.001 * true


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [*itertools.product((2, 3), (1, 2, 3), (1, 2))])
def test_max_pooling_counts_the_windows_that_share_a_peak(kernel, stride, dilation):
    net = nn.Sequential(nn.MaxPool2d(kernel, stride, dilation=dilation), nn.Flatten())
    worst = net(torch.eye(144).view(144, 1, 12, 12)).norm(dim=1).max()
    assert certifiable(net, (1, 12, 12)).lipschitz_constant() == pytest.approx(float(worst))


@pytest.mark.parametrize("make", ACTIVATIONS)
def test_activations_keep_to_their_slopes(make):
    layer = make().double()
    steps = certifiable(nn.Sequential(nn.Flatten(), layer), (1, 1, 2))._proof().steps
    *_, (_, (low, high), _) = steps.activations.values()
    x = torch.linspace(-25, 25, 50001, dtype=torch.float64)
    slopes = layer(x).diff() / x.diff()
    assert low - 1e-9 <= slopes.min() and slopes.max() <= high + 1e-9


@pytest.mark.parametrize(
    ("name", "formula"),
    {
        "tanh": mpmath.tanh,
        "sigmoid": mpmath.sigmoid,
        "gelu": lambda x: x * mpmath.ncdf(x),
        "silu": lambda x: x * mpmath.sigmoid(x),
        "mish": lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x))),
        "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
        "logsigmoid": lambda x: -mpmath.log1p(mpmath.exp(-x)),
        "softplus": lambda x: x if x > 20 else mpmath.log1p(mpmath.exp(x)),
        "celu": lambda x: x if x > 0 else mpmath.expm1(x),
        "hardsigmoid": lambda x: min(max(x + 3, 0), mpmath.mpf(6)) / 6,
    }.items(),
)
def test_curves_round_within_their_allowances(name, formula):
    torch.manual_seed(0)
    x = torch.randn(300) * torch.logspace(-6, 3, 300)
    for points, rounding in zip(
        (x, x.double()), curve_roundings(1, max(1, CURVES.get(name, Slopes(0, 1)).gain)), strict=True
    ):
        with mpmath.workdps(60):
            pairs = zip(points.tolist(), getattr(F, name)(points).tolist(), strict=True)
            errors = torch.tensor([float(abs(formula(mpmath.mpf(a)) - b)) for a, b in pairs])
        assert (errors <= (rounding.slope * x.abs() + rounding.floor) / 4).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_joint_bound_holds_for_every_pattern_of_slopes_and_beats_the_product(seed):
    torch.manual_seed(seed)
    leak = (0.0, -1.0, 0.3)[seed % 3]
    first, second, head = nn.Conv2d(1, 1, 3, 2, 1), nn.Linear(4, 5), nn.Linear(5, 3)
    net = nn.Sequential(first, nn.LeakyReLU(leak), nn.Flatten(), second, nn.LeakyReLU(leak), head).double()
    margins = certifiable(net, (1, 4, 4)).margin_lipschitz()
    inner, worst = dense(first, torch.zeros(1, 4, 4).double()), torch.zeros(3, 3)
    for slopes in map(torch.tensor, itertools.product((leak, 1.0), repeat=9)):
        matrix = (head.weight * slopes[4:].double()) @ (second.weight * slopes[:4].double()) @ inner
        worst = worst.maximum(torch.cdist(matrix, matrix))
    norms = torch.linalg.matrix_norm(inner, 2) * torch.linalg.matrix_norm(second.weight, 2)
    assert (worst <= margins).all() and margins.sum() < 0.97 * norms * torch.cdist(
        head.weight, head.weight
    ).sum()


@pytest.mark.parametrize("classes", [3, 50])  # few are bounded pair by pair
@pytest.mark.parametrize("leak", [0.0, -1.0, 0.3, 0.99, 1.0])
def test_the_joint_bound_holds_through_several_dense_layers(leak, classes):
    torch.manual_seed(0)
    first, second, third, head = (nn.Linear(*sides) for sides in ((4, 2), (2, 3), (3, 2), (2, classes)))
    act = nn.LeakyReLU(leak)
    net = nn.Sequential(nn.Flatten(), first, act, second, act, third, act, head).double()
    margins = certifiable(net, (1, 2, 2)).margin_lipschitz()
    for slopes in torch.tensor([*itertools.product((leak, 1.0), repeat=7)], dtype=torch.float64):
        matrix = first.weight
        for layer, part in zip((second, third, head), slopes.split([2, 3, 2]), strict=True):
            matrix = (layer.weight * part) @ matrix
        assert ((matrix[:, None] - matrix).norm(dim=2) <= margins).all()


@pytest.mark.parametrize("exact", [False, True])
def test_a_branch_that_cancels_leaves_its_rounding_in_the_allowance(exact):
    big = 2.0 ** (50 if exact else 21)
    net = Call(lambda x: (x.flatten(1) * 0.5 + big) + (x.flatten(1) * 0.5 - big))
    x = torch.tensor([0.9, 0.2]).view(1, 1, 1, 2)
    assert certifiable(Call(lambda x: x.flatten(1)), (1, 1, 2)).certify(x, exact=exact).radius > 0.49
    assert certifiable(net, (1, 1, 2)).certify(x, exact=exact).radius == 0


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, torch.linalg.vector_norm])
def test_the_exact_path_never_rounds_to_float32(reduce):
    model = certifiable(Call(lambda x: reduce(x + 1000, dim=(2, 3), dtype=torch.float32)), (2, 1, 1))
    x = 0.5 + torch.tensor([2.9e-5, 3.2e-5], dtype=torch.float64).view(2, 1, 1)
    assert model.certify(x, exact=True).radius.item() == pytest.approx(3e-6 / math.sqrt(2), rel=1e-3)


def test_radii_end_before_anything_overflows():
    net, x = Call(lambda x: (x * 1e29 * 1e29).tanh().flatten(1)), torch.tensor([0.0, 0.5]).view(1, 1, 1, 2)
    assert certifiable(net, (1, 1, 2)).certify(x).radius == 0
