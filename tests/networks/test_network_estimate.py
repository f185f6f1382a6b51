"""A `certifiable` network trains on an estimate that follows its proof."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from timm_lipshift import InputError, certifiable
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
