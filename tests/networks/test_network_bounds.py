"""No bound on an ordinary network is below what its Jacobians, attacks and rounding errors show."""

import itertools
import math
import os
import random
from copy import deepcopy

import mpmath
import pytest
import torch
import torch.nn.functional as F
from random_networks import ACTIVATIONS, Call, batch_norm, convolution, group_sort_2, max_min, random_network
from torch import nn
from torch.autograd.functional import jacobian

from timm_lipshift import certifiable
from timm_lipshift.bounds.entrywise import CURVES, curve_roundings
from timm_lipshift.bounds.flow import rounding_errors

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:This network's proven")
SEEDS = range(int(os.environ.get("LIPSHIFT_TEST_GRAPHS", 50)))


def dense(function, x):
    return jacobian(lambda x: function(x[None]).flatten(), x, vectorize=True).flatten(1)


def norm_of(layer, size):
    """Give the proven bound of a layer alone, and the norm of its Jacobian."""
    net = nn.Sequential(layer, nn.Flatten()).double().eval()
    true = torch.linalg.matrix_norm(dense(net, torch.rand(size, dtype=torch.float64)), 2)
    return certifiable(net, size).lipschitz_constant(), float(true)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_hold_against_jacobians_attacks_and_their_own_rounding(seed):
    net, size = random_network(seed)
    model = certifiable(net, size, mean=0.4, std=torch.rand(size[0]) + 0.2).requires_grad_(False)
    wide, x = deepcopy(model).double(), torch.rand(4, *size)
    wide.net = net.double()  # closures are not copied
    margins, constant = wide.margin_lipschitz(), wide.lipschitz_constant()
    for point in x.double():
        matrix = dense(wide, point)
        assert torch.linalg.matrix_norm(matrix, 2) <= constant
        assert (torch.cdist(matrix, matrix, compute_mode="donot_use_mm_for_euclid_dist") <= margins).all()

    label, radius, _ = wide.certify(x.double(), exact=True)
    assert label.equal(wide(x.double()).argmax(1))
    change, length = torch.zeros_like(x.double()), radius.clamp_max(1e3).view(-1, 1, 1, 1)
    for _ in range(5):
        logits = wide(x + change.requires_grad_())
        assert (logits.argmax(1) == label)[radius > 0].all()
        rival = logits.scatter(1, label[:, None], -math.inf).amax(1) - logits.gather(1, label[:, None])[:, 0]
        step = F.normalize(torch.autograd.grad(rival.sum(), change)[0], dim=(1, 2, 3))
        change = F.normalize(change.detach() + length * step, dim=(1, 2, 3)) * length * (1 - 1e-12)

    net.float()
    assert all((model.certify(x, exact=exact).radius <= radius).all() for exact in (None, False))
    proof, results, truths = model._proof(), {}, {}
    proof.graph.run(x, visit=results.__setitem__)
    proof.graph.run(x.double(), proof._wide_constants(x.device), truths.__setitem__)
    steps = proof.steps
    norms = {step: results[node].reshape(4, -1).double().norm(dim=1) for node, step in steps.step_of.items()}
    errors = rounding_errors(steps.steps, steps.bounds, norms, torch.zeros(4).double(), False).total
    for node, step in steps.step_of.items():
        assert ((results[node] - truths[node]).reshape(4, -1).norm(dim=1) <= errors[step].base).all()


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
    ((low, high),), x = steps.slopes.values(), torch.linspace(-25, 25, 50001, dtype=torch.float64)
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
        "hardsigmoid": lambda x: min(max(x + 3, 0), mpmath.mpf(6)) / 6,
    }.items(),
)
def test_curves_round_within_their_allowances(name, formula):
    torch.manual_seed(0)
    x = torch.randn(300) * torch.logspace(-6, 3, 300)
    for points, rounding in zip((x, x.double()), curve_roundings(1, max(1, CURVES[name].gain)), strict=True):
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
