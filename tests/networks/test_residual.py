"""SLL and CPL blocks prove near 1, and what only looks like one never proves too little."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import dense, require_sound, steepest
from random_networks import ACTIVATIONS, Call, ConvBlock
from torch import nn

from timm_lipshift import certifiable

SIZE = (4, 5, 5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten())


def dense_block(x, linear):
    rates = 2 / (linear.weight @ linear.weight.T).abs().sum(1)
    return x - F.linear(rates * linear(x).relu(), linear.weight.T)


def convex_potential(x, conv):
    """CPL's one step size, here from the exact norm."""
    norm = torch.linalg.matrix_norm(
        F.conv2d(torch.eye(100).view(-1, *SIZE), conv.weight, padding=1).flatten(1), 2
    )
    return x - 2 / norm**2 * F.conv_transpose2d(conv(x).relu_(), conv.weight, padding=1)


def circular(x, block):
    mirrored = block.conv.weight.transpose(0, 1).flip(2, 3)
    hidden = F.pad(block.rates() * block.conv(x).relu(), (1, 1, 1, 1), "circular")
    return torch.add(x, F.conv2d(hidden, mirrored), alpha=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Call(dense_block, nn.Linear(5, 7)),  # on each row of the map
        lambda: ConvBlock(4),
        lambda: ConvBlock(4, activation=nn.Tanh, stride=2),
        lambda: ConvBlock(4, groups=2, padding=0),
        lambda: ConvBlock(4, padding=0, padding_mode="circular"),
        lambda: ConvBlock(4, dilation=2, padding=2),
        lambda: Call(convex_potential, nn.Conv2d(4, 6, 3, padding=1)),
        lambda: Call(circular, ConvBlock(4, padding_mode="circular")),
    ],
)
def test_blocks_prove_near_one(make):
    assert 1 <= require_sound(flat(make(), make()), SIZE) < 1.01


def test_a_deep_network_keeps_its_radii():
    """Rounding errors too must pass each block with a gain of 1, and not of 3."""
    net = flat(*(ConvBlock(4) for _ in range(40)))
    model, x = certifiable(net, SIZE), torch.rand(4, *SIZE)
    top = net(x).detach().topk(2).values
    ideal = (top[:, 0] - top[:, 1]) / math.sqrt(2)
    assert (model.certify(x, exact=True).radius > 0.999 * ideal).all()
    assert (model.certify(x).radius > ideal - 0.01).all()


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_holds_for_every_pattern_of_slopes(seed):
    """With steps of any size and sign, any skip, and a G that is only near -W'D."""
    torch.manual_seed(seed)
    leak, skip = (0.0, -0.6, 0.4)[seed % 3], (1.0, -1.0, 0.5, 2.0)[seed % 4]
    w, rates = torch.randn(5, 4).double(), torch.rand(5).double() * (0.3, 1.5)[seed % 2]
    rates[0] *= -0.01 if seed > 7 else 1
    g = -skip * w.T * rates + torch.randn(4, 5) * (seed // 4 % 2) * 1e-3

    def block(x):
        x = x.flatten(1)
        return torch.add(F.leaky_relu(x @ w.T, leak) @ g.T, x, alpha=skip)

    net = Call(block)
    net.register_buffer("like", w)
    (bound,) = certifiable(net, (1, 2, 2)).layer_bounds()
    patterns = torch.tensor([*itertools.product((leak, 1.0), repeat=5)]).double()
    worst = torch.linalg.matrix_norm(skip * torch.eye(4) + g * patterns[:, None] @ w, 2).max()
    assert bound.method == "symmetric block" and worst <= bound.lipschitz <= 1.35 * worst


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_any_activation_counts_by_its_slopes(activation):
    net = flat(ConvBlock(2, 12.0, activation, inner=3)).double()
    assert steepest(net, (2, 3, 3)) <= certifiable(net, (2, 3, 3)).lipschitz_constant() * (1 + 1e-9)


def look_alike(change):
    """A block at its largest safe step, with one thing changed."""

    def block(x, conv):
        w, parts = (
            conv.weight,
            {"inner": lambda x: conv(x), "middle": lambda h: h.relu(), "skip": lambda x: x},
        )
        parts |= {"outer": lambda h: F.conv_transpose2d(h, w, padding=1), "end": lambda y: y} | change(w)
        step = (
            2
            / float(
                torch.linalg.matrix_norm(
                    F.conv2d(torch.eye(100).double().view(-1, *SIZE), w.detach(), padding=1).flatten(1), 2
                )
            )
            ** 2
        )
        return parts["skip"](x) - parts["end"](step * parts["outer"](parts["middle"](parts["inner"](x))))

    conv = nn.Conv2d(4, 4, 3, padding=1)
    conv.weight.data += 0.1  # so that the edges matter
    return flat(Call(block, conv)).double()


RAMP = torch.linspace(-1, 3, 25).double().view(5, 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {"end": lambda y: y * -1},
        lambda w: {"end": torch.neg},
        lambda w: {"end": lambda y: y.abs() * 2},
        lambda w: {"end": lambda y: y * RAMP},
        lambda w: {"end": lambda y: y * RAMP[0, 1:, None, None]},
        lambda w: {"end": lambda y: y.flip(3)},
        lambda w: {"end": lambda y: y.mean(1, keepdim=True) * -3},
        lambda w: {"middle": lambda h: h.relu() * RAMP},
        lambda w: {"middle": lambda h: h.relu() * (0.25 - RAMP[0, 1:, None, None]) * -9},
        lambda w: {"middle": lambda h: (-h).relu()},
        lambda w: {"middle": lambda h: (h * -1).relu()},
        lambda w: {"middle": lambda h: h.relu().flip(1)},
        lambda w: {"middle": lambda h: h.sort(1)[0]},
        lambda w: {"middle": lambda h: (h.relu().view(-1, 25, 4) * RAMP[0, 1:]).view(h.shape)},
        lambda w: {"middle": lambda h: (h[:, 0].neg_(), h.relu())[1]},
        lambda w: {"outer": lambda h: F.conv_transpose2d(h, w.flip(2).neg(), padding=1)},
        lambda w: {"outer": lambda h: F.conv2d(h, w.transpose(0, 1), padding=1)},
        lambda w: {"outer": lambda h: F.conv_transpose2d(h, w, padding=2, dilation=2)},
        lambda w: {"outer": lambda h: F.conv_transpose2d(h, w)[..., :5, :5]},
        lambda w: {"outer": lambda h: F.conv2d(F.pad(h, (1,) * 4, "circular"), w.transpose(0, 1).flip(2, 3))},
        lambda w: {"inner": lambda x: F.conv2d(F.pad(x, (1,) * 4, "circular"), w)},
        lambda w: {"inner": lambda x: F.conv2d(F.pad(x, (1,) * 4, "reflect"), w)},
        lambda w: {"inner": lambda x: F.conv2d(x.mT, w, padding=1)},
        lambda w: {"skip": lambda x: x.flip(1).neg()},
        lambda w: {"skip": lambda x: x.mul_(-1), "inner": lambda x: F.conv2d(x * -1, w, padding=1)},
    ],
)
def test_a_look_alike_is_bounded_truly(change):
    net = look_alike(change)
    bound = certifiable(net, SIZE).lipschitz_constant()
    jacobians = [dense(lambda x: net(x.clone()), sign * torch.rand(SIZE).double()) for sign in (1, -1)]
    found = max(steepest(net, SIZE, 6), *(torch.linalg.matrix_norm(matrix, 2) for matrix in jacobians))
    assert 1.001 < found <= bound


def test_a_branch_that_cancels_leaves_its_rounding_in_the_allowance():
    """A huge bias before the activation, taken off again after it."""
    w = torch.eye(2)
    net = Call(lambda x: x.flatten(1) - (((x.flatten(1) @ w + 2.0**23).relu() - 2.0**23) * 0.5) @ w)
    model, x = certifiable(net, (1, 1, 2)), torch.tensor([0.9, 0.6]).view(1, 1, 1, 2)
    assert model.lipschitz_constant() < 1.001
    assert model.certify(x).radius == 0 and model.certify(x, exact=True).radius > 0.1
