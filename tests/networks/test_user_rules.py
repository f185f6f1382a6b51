"""A user's rule proves what we cannot, is named by the model, and is caught if it is wrong."""

import pickle

import pytest
import torch
from oracle import require_sound
from random_networks import Call
from torch import nn

from timm_lipshift import CertificationError, InputError, LayerBound, certifiable
from timm_lipshift.errors import CheckFailedError
from timm_lipshift.layers import LipschitzLayer, LiResConv, provable
from timm_lipshift.networks import calls, check_rule, register_rule

SIZE = (3, 4, 4)


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(calls, "_RULES", {})
    torch.manual_seed(0)


def around(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 1), *layers, nn.Flatten(), nn.Linear(64, 3)).eval()


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.height = nn.Parameter(torch.ones(4, 1, 1)), 1.0

    def forward(self, x):
        return self.height * torch.sin(self.rate * x)


def wave(module, size):
    return module.rate.abs().max() * abs(module.height)


def test_a_rule_for_a_module_proves_it_and_follows_its_weights_and_settings():
    net = around(layer := Wave())
    with pytest.raises(CertificationError, match=r"'sin' in 1 \(Wave\).*@register_rule"):
        certifiable(net, SIZE)
    assert register_rule(Wave)(wave) is wave
    bound, model, x = require_sound(net, SIZE), certifiable(net, SIZE), torch.rand(2, *SIZE)
    layer.rate.data[1] = -3
    assert model.lipschitz_constant() == pytest.approx(3 * bound)
    layer.height = 2.0
    assert model.lipschitz_constant() == pytest.approx(6 * bound)
    layer.register_forward_hook(lambda module, args, output: output * 5)
    assert model.lipschitz_constant() == pytest.approx(30 * bound) and model(x).allclose(net(x))
    frozen = pickle.loads(pickle.dumps(model.frozen()))
    assert frozen.trusted_rules == model.trusted_rules == (f"{__name__}.Wave",)
    assert frozen.certify(x).radius.allclose(model.certify(x).radius)
    assert certifiable(around(), SIZE).trusted_rules == ()
    with pytest.raises(CertificationError, match="'sin'"):
        certifiable(around(type("Other", (Wave,), {})()), SIZE)


def test_a_rule_that_changes_is_asked_again():
    slack = [1.0]
    register_rule(Wave)(lambda module, size: slack[0])
    model = certifiable(around(Wave()), SIZE)
    bound, slack[0] = model.lipschitz_constant(), 2.0
    assert model.lipschitz_constant() == pytest.approx(2 * bound)


@pytest.mark.parametrize("target", [torch.sin, "sin", torch.ops.aten.sin, torch.ops.aten.sin.default])
def test_a_rule_for_an_operation_serves_wherever_it_runs(target):
    register_rule(target)(lambda operation, size: 1.0)
    net = around(Wave(), Call(torch.Tensor.sin_))
    assert require_sound(net, SIZE) == pytest.approx(
        certifiable(nn.Sequential(net[0], *net[3:]), SIZE).lipschitz_constant()
    )
    assert certifiable(net, SIZE).trusted_rules == ("aten.sin",)


def test_a_rule_reads_an_operations_arguments():
    @torch.library.custom_op("lipshift_tests::ripple", mutates_args=())
    def ripple(x: torch.Tensor, rate: float) -> torch.Tensor:
        return (x * rate).cos()

    register_rule(ripple)(lambda operation, size: abs(operation.rate))
    model = certifiable(nn.Sequential(Call(lambda x: ripple(x, 2.5)), nn.Flatten()), SIZE)
    assert model.lipschitz_constant() == pytest.approx(2.5) and model.trusted_rules == (
        "lipshift_tests.ripple",
    )


@pytest.mark.parametrize(
    "target", [torch.relu, torch.mul, nn.functional.softsign, torch.square, Wave(), int, "nothing"]
)
def test_only_what_a_rule_can_reach_is_registered(target):
    with pytest.raises(InputError, match="in a module"):
        register_rule(target)


def test_the_checker_reports_how_tight_a_true_rule_is():
    register_rule(Wave)(wave)
    register_rule(torch.cos)(lambda operation, size: 2)
    (own,), (cosine,), (layer,) = (
        check_rule(target, (4, 3, 3)) for target in (Wave(), torch.cos, LiResConv(4))
    )
    assert (own.name, cosine.name, layer.name) == ("Wave", "cos", "LiResConv")
    assert all(0.99 * check.stated < check.found <= check.stated for check in (own, layer))
    assert cosine.stated == pytest.approx(2) and cosine.found == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="no rule to check"):
        check_rule(nn.ReLU(), (4,))


class Vouched(Call):
    pass


def straight_through(x):
    return x + (x.round() - x).detach()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: 1.01 * x.sin(), "stated as 1, but between two inputs its slope is 1.0"),
        (lambda x: x.cumsum(1) / 2, "slope is 1.4"),
        (lambda x: x * x / 100, "slope is"),
        (torch.sign, "slope is"),
        (straight_through, "slope is"),
        (lambda x: nn.functional.layer_norm(x, x.shape[1:]), "slope is"),
        (lambda x: x - x.mean(0), "rest of the batch"),
        (lambda x: x + 1e-3 * torch.rand_like(x), "random"),
        (torch.log, "not finite"),
        (lambda x: (x + 1e4) - 1e4, "in float32 it errs"),
        (lambda x: x.float().sin(), "not float64"),
    ],
)
def test_a_wrong_rule_fails_the_checker_and_never_certifies(function, words):
    register_rule(Vouched)(lambda module, size: 1)
    with pytest.raises(CheckFailedError, match=f"Vouched is wrong.*{words}"):
        check_rule(Vouched(function), (4, 4, 4))
    with pytest.raises(CertificationError, match=rf"'Vouched' in 1 \(Vouched\).*{words}"):
        certifiable(around(Vouched(function)), SIZE)


def test_a_rule_that_holds_only_at_the_start_is_caught():
    register_rule(Wave)(lambda module, size: 1)
    with pytest.raises(CheckFailedError, match="once its weights are moved"):
        check_rule(Wave(), (4, 2, 2))
    model = certifiable(net := around(Wave()), SIZE)
    net[1].rate.data[2] = 1.1
    with pytest.raises(CertificationError, match="its slope is 1.0|its slope is 1.1"):
        model.certify(torch.rand(SIZE))


@pytest.mark.parametrize(
    ("function", "bound", "words"),
    [
        (torch.sin, -1, "one finite number"),
        (torch.sin, torch.nan, "one finite number"),
        (torch.sin, torch.ones(2), "one finite number"),
        (torch.sin, None, "one finite number"),
        (torch.abs, LayerBound(1.0, "slope", (4, 4)), "output_size"),
        (torch.Tensor.sin_, 1, "in place"),
        (lambda x: x.repeat(2, 1, 1, 1)[: len(x) + 1], 1, "a row for each image"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(function, bound, words):
    register_rule(Vouched)(lambda module, size: bound)
    with pytest.raises(CertificationError, match=words):
        certifiable(around(Vouched(function)), SIZE)


def test_an_output_that_shares_its_inputs_memory_is_followed():
    def amplified(x, same):
        same(x)[:, :2].mul_(7)
        return x

    register_rule(Vouched)(lambda module, size: 1)
    assert (
        require_sound(nn.Sequential(Call(amplified, Vouched(lambda x: x.mT)), nn.Flatten()), SIZE, mean=0.5)
        >= 7
    )


@provable
class Bend(LipschitzLayer):
    def __init__(self, stated):
        super().__init__()
        self.stated = stated

    def forward(self, x):
        return torch.where(x > 0, x, -2 * x)

    def prove(self, size):
        return LayerBound(self.stated, "slope", size)


def test_a_layers_own_proof_is_a_users_rule_too():
    assert check_rule(Bend(2.0), SIZE)[0].found == pytest.approx(2)
    assert certifiable(around(Bend(2.0)), SIZE).trusted_rules == (f"{__name__}.Bend",)
    with pytest.raises(CheckFailedError, match="stated as 1.9"):
        check_rule(Bend(1.9), SIZE)
