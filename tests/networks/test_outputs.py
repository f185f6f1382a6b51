"""Bounds on a network's single outputs, against its dense Jacobian."""

import runpy
from pathlib import Path

import pytest
import torch
from random_networks import Call, random_network
from reference import attacked, in_float64, jacobian
from torch import nn

from timm_lipshift import certifiable
from timm_lipshift.networks import outputs

SIZE, EPS = (2, 6, 6), 0.25


def conv(inputs=2, outputs=3, **options):
    return nn.Conv2d(inputs, outputs, 3, **{"padding": 1, **options})


LINEAR = {
    "the image": lambda: [Call(lambda x: x.flip(2))],
    "matrix": lambda: [nn.Flatten(), nn.Linear(72, 3)],
    "one number": lambda: [nn.Flatten(), nn.Linear(72, 1), nn.Flatten(0)],
    "matrices": lambda: [nn.Flatten(), nn.Linear(72, 20), nn.Linear(20, 9), nn.Linear(9, 3, bias=False)],
    "on each row": lambda: [nn.Linear(6, 4)],
    "convolution": lambda: [conv(stride=2)],
    "reflected edges": lambda: [conv(padding_mode="reflect")],
    "convolutions": lambda: [conv(), perturbed_norm(3), conv(3, 6, groups=3, dilation=2)],
    "pooled": lambda: [conv(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(27, 2)],
    "mean": lambda: [Call(lambda x: x.mean((2, 3)))],
    "residual": lambda: [Call(lambda x, f: torch.cat([x - 2 * f(x), x], 1), conv(2, 2))],
}
OTHERS = {
    "hidden layers": lambda: [
        nn.Flatten(),
        nn.Linear(72, 9),
        nn.ReLU(),
        nn.Linear(9, 9),
        nn.Tanh(),
        nn.Linear(9, 2),
    ],
    "several labels": lambda: [conv(), nn.GELU(), nn.Flatten(), nn.Linear(108, 4), nn.Sigmoid()],
    "softmax": lambda: [nn.Flatten(), nn.Linear(72, 2), nn.Softmax(1)],
    "map of log-softmax": lambda: [conv(), nn.LogSoftmax(1)],
    "skip around": lambda: [Call(lambda x, f, g: x + g(f(x).abs()), conv(), conv(3, 2))],
    "max pooled": lambda: [conv(), nn.MaxPool2d(2), Call(lambda x: -3 * x.transpose(1, 2))],
    "average of squashed": lambda: [conv(), nn.Tanh(), nn.AvgPool2d(2)],
}


def perturbed_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.weight.data.normal_(), norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


def wrapped(layers):
    return certifiable(nn.Sequential(*layers), SIZE, mean=0.5, std=(0.5, 1.5)).eval()


def true_and_proven_widths(model, x, exact=None):
    (low, high), centre = model.output_bounds(x, EPS, exact), in_float64(model)(x.double()).detach()
    assert low.shape == centre.shape
    true = torch.stack([EPS * jacobian(model, image).norm(dim=1) for image in x])
    return true, torch.minimum(high - centre, centre - low).reshape(true.shape)


@pytest.mark.parametrize("kind", LINEAR)
def test_a_linear_map_is_bounded_exactly(kind):
    model, x = wrapped(LINEAR[kind]()), torch.rand(2, *SIZE)
    for exact, slack in ((None, 1.01), (True, 1 + 1e-8)):
        true, proven = true_and_proven_widths(model, x, exact)
        assert (true <= proven).all() and (proven <= slack * true).all()
    low, high = model.output_bounds(x, 0)
    true = in_float64(model)(x.double())
    assert ((model(x) - true).abs() <= (high - low) / 4).all()


@pytest.mark.parametrize("kind", [*LINEAR, *OTHERS])
@pytest.mark.parametrize("rows_are_affordable", [True, False])
def test_every_rule_covers_the_jacobian_and_survives_an_attack(kind, rows_are_affordable, monkeypatch):
    if not rows_are_affordable:
        monkeypatch.setattr(outputs, "_MOST_NUMBERS", 0)
    model, x = wrapped((LINEAR | OTHERS)[kind]()), torch.rand(3, *SIZE)
    true, proven = true_and_proven_widths(model, x)
    assert (true <= proven).all()
    if kind in ("matrix", "convolution"):  # only the unequal `std` is left to the bound before the last layer
        assert (proven <= 3 * true).all()
    (low, high), entry = model.output_bounds(x, EPS), torch.randint(true.shape[1], (3, 1))
    found = model(attacked(lambda x: model(x).reshape(3, -1).gather(1, entry), x, EPS, steps=4))
    assert (low <= found).all() and (found <= high).all()


@pytest.mark.parametrize("seed", range(20))
def test_the_outputs_of_random_networks_cover_their_jacobians(seed, monkeypatch):
    net, size = random_network(seed)
    if seed % 2:  # the map before the head
        net = net[: [type(part) for part in net].index(nn.Flatten)]
    if seed % 4 > 1:
        monkeypatch.setattr(outputs, "_MOST_NUMBERS", 0)
    true, proven = true_and_proven_widths(certifiable(net, size).eval(), torch.rand(2, *size))
    assert (true <= proven).all()


def test_a_map_too_large_for_its_rows_is_still_exact_after_one_convolution():
    layer, x = conv(3, 8), torch.rand(1, 3, 96, 96)
    low, high = certifiable(layer, x.shape[1:]).output_bounds(x, EPS, exact=True)
    for (row, column), taps in (((9, 9), layer.weight), ((0, 0), layer.weight[:, :, 1:, 1:])):
        true = 2 * EPS * taps.detach().double().flatten(1).norm(dim=1)
        torch.testing.assert_close((high - low)[0, :, row, column], true, rtol=1e-6, atol=0)


def test_rows_that_cancel_keep_the_error_of_their_backward_pass():
    """The true slope is 1, and float64 finds 0."""
    first, second = nn.Linear(1, 3, bias=False), nn.Linear(3, 1, bias=False)
    first.weight.data, second.weight.data = torch.tensor([[1.0], [2.0**60], [-(2.0**60)]]), torch.ones(1, 3)
    assert certifiable(nn.Sequential(nn.Flatten(), first, second), (1, 1, 1)).margin_lipschitz()[0, 1] >= 1


def test_hidden_layers_get_the_joint_bound():
    model, x = wrapped(OTHERS["hidden layers"]()), torch.rand(1, *SIZE)
    low, high = model.output_bounds(x, 1.0)
    product = (
        model.lipschitz_constant() / model.layer_bounds()[-1].lipschitz * model.net[-1].weight.norm(dim=1)
    )
    assert ((high - low) / 2 < 0.8 * product).all()


def test_the_regression_example_states_a_true_and_useful_error():
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "regression.py"))
    model, x, angles, worst = (found[name] for name in ("model", "x", "angles", "worst"))
    moved = attacked(lambda x: (model(x) - angles).abs(), x, found["EPS"])
    assert ((model(moved) - angles).abs() <= worst).all() and worst.mean() < angles.abs().mean() / 3
