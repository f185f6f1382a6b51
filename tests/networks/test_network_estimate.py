"""A `certifiable` network trains on an estimate that follows its proof."""

import math
from copy import deepcopy

import pytest
import torch
from random_networks import Call, ConvBlock, Householder, written_in_parts
from reference import small_model
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from timm_lipshift import InputError, certifiable
from timm_lipshift.networks import register_rule
from timm_lipshift.training import CertifiedLoss, create_optimizer

X, Y = torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 4


def fit(model, loss, optimizer, steps):
    values = []
    for _ in range(steps):
        value = loss(model(X), Y)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        values.append(value.item())
    return values


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 2, 2), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(weight_norm(nn.Conv2d(6, 6, 1)), nn.PReLU(init=-1.5), nn.BatchNorm2d(6))
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(48, 4))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x + self.branch(x), x], 1))


def headless():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize("build", [Branching, headless])
def test_a_certifiable_network_is_estimated_as_it_is_proven_and_trains(build, monkeypatch):
    # The joint bound only tightens the proof.
    monkeypatch.setattr("timm_lipshift.networks.margins._joint_margins", lambda steps, index: None)
    model = certifiable(build(), (3, 8, 8), mean=0.5, std=(0.2, 0.3, 0.4))
    model, loss = deepcopy((model, CertifiedLoss(model)))
    values = fit(model, loss, create_optimizer(model, lr=0.01), 8)
    assert values[-1] < values[0] and all(part.training for part in model.modules())

    before, rivals = deepcopy(model.state_dict()), ~torch.eye(4, dtype=torch.bool)
    margins = loss.estimate.by_rows(50)[1][torch.arange(4)][rivals]
    torch.testing.assert_close(margins.double(), model.margin_lipschitz()[rivals], rtol=0.02, atol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    margins.sum().backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "bias" not in name)
    expected = loss.eval()(model.eval()(X), Y).detach()
    with torch.inference_mode():
        torch.testing.assert_close(loss(model(X), Y), expected)


@pytest.mark.parametrize("end", [[nn.Linear(192, 1), nn.Sigmoid()], [nn.Linear(192, 2), nn.LogSoftmax(1)]])
def test_the_estimate_is_of_the_logits_before_an_ordinary_end(end):
    model = certifiable(nn.Sequential(nn.Flatten(), *end), (3, 8, 8))
    loss = CertifiedLoss(model)
    assert loss(model(X), Y % 2).isfinite()
    found = loss.estimate.by_rows()[1][torch.tensor([0])][0, 1]
    assert found.item() == pytest.approx(model.margin_lipschitz()[0, 1].item(), rel=1e-4)


def test_a_network_that_cannot_train_is_refused():
    model = certifiable(headless(), (3, 8, 8))
    loss = CertifiedLoss(model)
    with pytest.raises(InputError, match="no weights to train"):
        create_optimizer(model.frozen())
    model.net[1] = nn.ReLU()
    with pytest.raises(InputError, match="operations have changed"):
        loss(model(X), Y)
    model.net[0].weight.data *= 1e19
    with pytest.raises(InputError, match="too large to train"):
        CertifiedLoss(model)


def with_blocks():
    return nn.Sequential(
        ConvBlock(3),
        Tied(),
        Call(written_in_parts, nn.Conv2d(3, 3, 1)),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(28, 4),
    )


class Tied(nn.Module):
    """Of the form of an SLL block, with nothing but the loss to hold its gain down."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 2)

    def forward(self, x):
        return x - (x @ self.weight).relu() @ self.weight.T


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return torch.sin(self.rate * x)


def with_a_rule():
    register_rule(Wave)(lambda module, size: module.rate.abs())
    up = nn.ConvTranspose2d(3, 2, 2, 2)
    return nn.Sequential(
        up,
        Wave(),
        Householder(2).requires_grad_(False),
        nn.Upsample(3, mode="bicubic"),
        nn.Flatten(),
        nn.Linear(18, 4),
    )


def on_our_features():
    return nn.Sequential(small_model("lipshift", 0, drop_rate=0, drop_path_rate=0), nn.Linear(4, 4))


@pytest.mark.parametrize("build", [with_blocks, with_a_rule, on_our_features])
def test_blocks_rules_and_our_own_layers_train_too(build):
    torch.manual_seed(0)
    model = certifiable(build(), (3, 8, 8))
    loss, before = CertifiedLoss(model), model.lipschitz_constant()
    values = fit(model, loss, create_optimizer(model, lr=0.003), 5)
    assert values[-1] < values[0] and model.lipschitz_constant() != before

    rivals = ~torch.eye(4, dtype=torch.bool)
    margins = loss.estimate.by_rows(30)[1][torch.arange(4)][rivals]
    bounds = model.layer_bounds()
    rows = model.net[-1].weight.detach()
    by_layers = torch.cdist(rows, rows)[rivals] * math.prod(bound.lipschitz for bound in bounds[:-1])
    torch.testing.assert_close(margins, by_layers, rtol=0.05, atol=0)
    margins.sum().backward()
    assert all(
        part.grad.any()
        for layer in model.net
        if isinstance(layer, Tied | Wave)
        for part in layer.parameters()
    )
