"""Comparisons are accepted just where the whole is continuous, as in the Householder activation."""

import math

import pytest
import torch
from oracle import require_sound, require_tight
from random_networks import Call, Householder
from torch import nn

from timm_lipshift import CertificationError, certifiable

SIZE = (4, 3, 3)


def reflected(z, beyond=lambda side: side > 0, push=(1.2, 1.6), offset=0.0):
    x, y = z.chunk(2, 1)
    side = 0.6 * x - 0.8 * y + offset
    return torch.cat([x - push[0] * side * beyond(side), y + push[1] * side * beyond(side)], 1)


def with_relu(z):
    x, y = z[:, ::2], z[:, 1::2]
    beyond = (0.6 * x - 0.8 * y).relu()
    return torch.stack([x - 1.2 * beyond, y + 1.6 * beyond], 2)


def sorted_by_where(z):
    x, y = z.chunk(2, 1)
    return torch.cat([torch.where(x > y, x, y), torch.where(y < x, y, x)], 1)


def rotated(z):
    x, y = z.chunk(2, 1)
    return torch.cat([x + y, x - y], 1)


def zeroed(x):
    x = x.clone()
    x[x < -0.4] = -0.4
    return x


def by_float_mask(x):
    mask = (x >= 0).float()
    return x * mask - 2 * x * (1 - mask)


@pytest.mark.parametrize(
    "layer",
    [
        *(reflected, with_relu, sorted_by_where, rotated, zeroed, by_float_mask),
        lambda z: reflected(z, lambda side: ~(side < 0), offset=0.3),
        lambda x: x.masked_fill(x <= 0, 0),
    ],
)
def test_continuous_switches_are_bounded_exactly(layer):
    torch.manual_seed(0)
    require_tight(Call(layer), SIZE)


@pytest.mark.parametrize("seed", range(4))
def test_householder_activations_of_any_angle_prove_one(seed):
    torch.manual_seed(seed)
    assert require_sound(nn.Sequential(Householder(4), Householder(4), nn.Flatten()), SIZE, mean=0.5) < 1.0001


def test_no_angle_rounds_so_badly_that_it_is_refused():
    torch.manual_seed(0)
    layer = Householder(40_000)
    near = torch.logspace(-8, 0, 1000) * torch.tensor([[1], [-1]])
    layer.angles.data[:10_000, 0, 0] = (torch.arange(5).view(5, 1, 1) * math.pi / 2 + near).flatten()
    model = certifiable(nn.Sequential(layer, nn.Flatten(), Call(lambda x: x[:, :2])), (40_000, 1, 1))
    assert model.lipschitz_constant() < 1.00001


def test_a_switch_that_stretches_is_not_taken_for_a_reflection():
    net = Call(lambda z: reflected(z, push=(-1.2, 3.0)).flatten(1))
    assert 2 < require_sound(net, SIZE, mean=0.5) < 4


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x * (x > 0.5),
        lambda x: x * (x.flip(1) > 0),
        lambda x: (x + 1e-3) * (x > 0),
        lambda x: x * (x[:, :1] > 0),
        lambda x: (x + 1) * (x > 0) + (x + 1) * (x < 0),  # a hole at zero
        lambda x: (x + 1) * (x >= 0) + (x + 1) * (x <= 0),
        lambda x: (x + 1) * (x > 0) + (x + 1) * (x * 3 <= 0),
        lambda x: (1e6 * x - 1e6 * x + x.flip(1)) * (x > 0),
        lambda x: torch.where(x > 0, x, 0.5),
        lambda x: torch.where(x > 0, 1.0, 0.0) + x,
        lambda x: ((x + 1) * (x > 0)).tanh() - (x + 1) * (x > 0),
        lambda x: x + (x > 0),
        lambda x: x * ((x > 0) * 2.0),
        lambda x: x * ~(x > 0).long(),
        lambda x: x * (x > 0) * (x.flip(1) > 0),
        lambda x: x * (x > 0).flip(1),
        lambda x: x * ((x > 0) > 0.5),
        lambda x: (x > 0).float(),
        lambda x: x * x.bool(),
        lambda z: reflected(z, lambda side: side > 0.01),
        # Each of these jumps is small beside some large factor, and is no rounding.
        lambda x: 1e6 * x + x.flip(1) * (x > 0.5),
        lambda x: 1e9 * x.relu() + x.flip(1) * (x > 0),
        lambda x: torch.where(x > 0, 1e7 * x, x * 0) + torch.where(x > 0, x.flip(1), x * 0),
        lambda x: x * (x > 0) * torch.tensor([1e7, 1, 1]) + x.flip(1) * (x > 0) * torch.tensor([0, 1.0, 1]),
        lambda x: torch.where(x > 1e6, x + 2, 2 * x - 1e6),
    ],
)
def test_jumps_are_refused(layer):
    with pytest.raises(CertificationError, match="jump|torch.bool|bitwise_not"):
        certifiable(nn.Sequential(Call(layer), nn.Flatten()), SIZE)


@pytest.mark.parametrize("exact", [None, True, False])
def test_a_step_of_the_size_of_rounding_is_allowed_for(exact):
    """The first logit steps down by 4e-7 where y turns positive, and so loses its lead of 2e-7."""

    def stepped(z):
        x, y = z.flatten(1).chunk(2, 1)
        side = y - 0.5
        return torch.cat([x * (side <= 0) + (x * (1 - 4e-7)) * (side > 0), x * 0 + (1 - 2e-7)], 1)

    x = torch.tensor([1.0, 0.5], dtype=torch.float64).view(1, 1, 1, 2)
    assert stepped(x).argmax() != stepped(x + torch.tensor([0, 1e-12])).argmax()
    assert certifiable(Call(stepped), (1, 1, 2)).certify(x, exact=exact).radius == 0


def test_the_step_at_the_threshold_of_softplus_is_allowed_for():
    def logits(x):
        return torch.cat([nn.functional.softplus(x.flatten(1) * 40), x.flatten(1) * 0 + (20 + 1e-9)], 1)

    x = torch.full((1, 1, 1, 1), 0.5, dtype=torch.float64)
    assert logits(x).argmax() != logits(x.nextafter(x + math.inf)).argmax()
    assert certifiable(Call(logits), (1, 1, 1)).certify(x, exact=True).radius == 0
