"""`CertifiedLoss` and `create_optimizer` in a user's loop, and estimates for a user's layers."""

import io
import pickle
import runpy
from copy import deepcopy
from pathlib import Path

import pytest
import timm
import torch
from reference import ideal_radius, perturbed, small_model
from tiny_runs import loopback
from torch import nn
from torch.optim import lr_scheduler

from timm_lipshift import InputError, LayerBound, layers
from timm_lipshift.bounds import round_up
from timm_lipshift.layers import LipschitzLayer, LipschitzSequential, provable
from timm_lipshift.models.compact import CompactLipShiFT
from timm_lipshift.models.placement import placed
from timm_lipshift.training import (
    CertifiedLoss,
    LipschitzEstimate,
    create_optimizer,
    emma_loss,
    margin_loss,
    register_estimate,
    trades_loss,
)
from timm_lipshift.training.optimizer import is_orthogonal

EXAMPLES = Path(__file__).parents[2] / "examples"
_GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.rand(16, 3, 8, 8, generator=_GENERATOR), torch.arange(16) % 4


def fit(model, loss, optimizer, steps, scheduler=None):
    values = []
    for _ in range(steps):
        value = loss(model(X), Y)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        values.append(value.item())
        if scheduler:
            scheduler.step()
    return values


def fresh(family):
    return small_model(family, 0, drop_rate=0, drop_path_rate=0).train()


def placed_model():
    compact = CompactLipShiFT((16, 16), (2, 2), num_classes=4, img_size=8)
    fit(compact, CertifiedLoss(compact), create_optimizer(compact), 5)
    shape = {"embed_dim": 36, "depths": (3, 2), "num_classes": 4, "img_size": 8}
    model = timm.create_model("lipshift_t", **shape, drop_rate=0, drop_path_rate=0)
    model.load_state_dict(placed(compact, model))
    return model


def test_the_example_learns():
    assert runpy.run_path(str(EXAMPLES / "own_loop.py"))["vra"] > 0.85


@pytest.mark.parametrize("family", ["lipshift", "lipshiftv2"])
def test_the_defaults_lower_the_loss_and_a_saved_loop_goes_on_with_the_same_bits(family):
    model = fresh(family)
    parts = model, CertifiedLoss(model), create_optimizer(model)
    first = fit(*parts, 3)[0]
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    expected = fit(*parts, 3)
    assert expected[-1] < first and not list(parts[1].parameters())
    assert family == "lipshift" or is_orthogonal(model)

    states, model = torch.load(io.BytesIO(file.getvalue())), fresh(family)
    model.load_state_dict(states[0])  # first, as Lightning does, so that the optimiser meets trained weights
    loss, optimizer = CertifiedLoss(model), create_optimizer(model)
    loss.load_state_dict(states[1])
    optimizer.load_state_dict(states[2])
    assert fit(model, loss, optimizer, 3) == expected


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=5),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2, eta_min=1e-5),
    ],
)
def test_placed_weights_survive_schedulers_that_set_one_rate_for_all(schedule):
    model = placed_model()
    bound, optimizer = model.lipschitz_constant(), create_optimizer(model)
    values = fit(model, CertifiedLoss(model), optimizer, 4, schedule(optimizer))
    assert values[-1] < values[0] and model.lipschitz_constant() == pytest.approx(bound, rel=0.05)
    assert {layer.method for layer in model.layer_bounds()} == {"scale", "cholesky", "centre tap", "at rest"}
    label, radius, _ = model.certify(X)
    torch.testing.assert_close(radius, ideal_radius(model, X, label), atol=2e-3, rtol=0)


def test_a_second_optimiser_does_not_scale_the_gradients_again():
    model, norms = placed_model(), []
    loss = CertifiedLoss(model).eval()
    for _ in range(2):
        create_optimizer(model).zero_grad()
        loss(model(X), Y).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    assert norms[0] == norms[1] < 1e3


def test_the_papers_family_loads_trained_weights_without_dropout_unless_asked():
    weights = {"state_dict": fresh("lipshift").state_dict(), "num_classes": 4}
    trained = {"pretrained": True, "pretrained_cfg_overlay": weights, "noise": 0}
    model = small_model("lipshift", **trained).train()
    assert torch.equal(model(X), model(X))
    assert small_model("lipshift", **trained, drop_rate=0.3).stem.drop.p == 0.3


def test_rates_suit_the_weights_and_move_with_lr():
    def rates(model, **settings):
        groups = create_optimizer(model, **settings).param_groups
        return {bool(group.get("orthogonal")): group["lr"] * group["lr_factor"] for group in groups[:-1]}

    model = fresh("lipshiftv2")
    start = rates(model)
    assert rates(model, lr=start[False] / 2) == pytest.approx({key: rate / 2 for key, rate in start.items()})
    assert rates(model, orthogonal_lr=0.1) == pytest.approx(start | {True: 0.1})
    fit(model, CertifiedLoss(model), create_optimizer(model), 1)
    assert rates(model)[True] < start[True] / 2
    assert True not in rates(perturbed(model, 0.1))
    with pytest.raises(InputError, match="not orthogonal"):
        create_optimizer(model, name="orthogonal")


def test_the_loss_sees_the_bound_whatever_optimiser_moves_the_weights():
    model = fresh("lipshiftv2")
    loss = CertifiedLoss(model)
    fit(model, loss, torch.optim.Adam(model.parameters(), 0.02), 5)
    found = loss.estimate.trunk(50) * loss.estimate.head_norm()
    assert not is_orthogonal(model) and found.item() == pytest.approx(model.lipschitz_constant(), rel=0.02)


@pytest.mark.parametrize("function", [emma_loss, margin_loss, trades_loss])
def test_each_name_gives_its_own_loss(function):
    model, name = small_model("lipshiftv2"), function.__name__.removesuffix("_loss")
    loss = CertifiedLoss(model, 0.1, name=name, temperature=None, eps_multiple=2).eval()
    for eps, radius in ((None, 0.2), (torch.tensor(0.3), 0.6)):
        torch.testing.assert_close(loss(model(X), Y, eps), function(model(X), Y, loss.estimate()[1], radius))


def test_the_loss_works_as_frameworks_call_it(model):
    loss = CertifiedLoss(torch.compile(model, backend="eager")).eval()
    expected = loss(model(X), Y).detach()
    for copy in (deepcopy((model, loss)), pickle.loads(pickle.dumps((model, loss)))):
        copy[1](copy[0](X), Y.int()).backward()
        assert all(weight.grad is not None for weight in copy[0].parameters())
    assert all(weight.grad is None for weight in model.parameters())
    logits = model(X)
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(logits, Y) == expected and loss(logits.bfloat16(), Y).dtype == torch.float32
    model.double()  # as a move to another device would, this leaves the loss behind
    with torch.inference_mode():
        torch.testing.assert_close(loss(model(X.double()), Y).float(), expected)
    assert loss.train()(model(X.double()), Y).requires_grad


def test_both_look_through_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback()["GLOO_SOCKET_IFNAME"])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, values = fresh("lipshiftv2"), []
        for each in (nn.parallel.DistributedDataParallel(deepcopy(model)), model):
            torch.manual_seed(0)
            values.append(fit(each, CertifiedLoss(each), create_optimizer(each), 3))
    finally:
        torch.distributed.destroy_process_group()
    assert values[0] == pytest.approx(values[1], rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: CertifiedLoss(model, name="hinge"), "loss.name is 'hinge'"),
        (lambda model: CertifiedLoss(model, trades_weight=2), "has no trades_weight"),
        (lambda model: CertifiedLoss(model, name="trades", saturation=0.2), "needs the emma or the margin"),
        (lambda model: CertifiedLoss(model, -1), "eps is -1"),
        (lambda model: CertifiedLoss(model)(model(X), torch.eye(5)[Y]), "or .N, K. probabilities"),
        (lambda model: CertifiedLoss(model)(model(X), Y.float()), "N class numbers"),
        (lambda model: CertifiedLoss(model)(X, Y), "takes .N, K. logits"),
        (lambda model: CertifiedLoss(model, weight=[1, 2]), "each of the 4 classes"),
        (lambda model: CertifiedLoss(model, weight=[1, 2, 3, -1]), "0 or more"),
        (lambda model: CertifiedLoss(model, label_smoothing=2), "between 0 and 1"),
        (lambda model: CertifiedLoss(nn.Linear(2, 2)), "Linear has no proven bound"),
        (lambda model: CertifiedLoss(small_model("lipshiftv2", num_classes=0)), "no classifier"),
        (lambda model: create_optimizer(model.parameters()), "has no proven bound"),
        (lambda model: create_optimizer(model, clip=3), "no setting 'clip'"),
        (lambda model: create_optimizer(model, lr=-1), "optimizer.lr is -1"),
        (lambda model: register_estimate(lambda *_: 1), "YourLayer"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(fresh("lipshiftv2"))


@provable
class Half(LipschitzLayer):
    def forward(self, x):
        return x.relu() / 2

    def prove(self, size):
        return LayerBound(0.5, "slope", size)


@provable
class ToMap(LipschitzLayer):
    input_ranks = (1,)

    def forward(self, x):
        return x[:, :, None, None]

    def prove(self, size):
        return LayerBound(1.0, "reshape", (*size, 1, 1))


@provable
class Gain(LipschitzLayer):
    def __init__(self):
        super().__init__()
        self.gain, self.center = nn.Parameter(torch.ones(24, 1, 1)), layers.BatchCenter(24)

    def forward(self, x):
        return self.center(self.gain * x)

    def prove(self, size):
        return LayerBound(self.gain.abs().max().item(), "scale", size)


@provable
class Tripled(layers.PatchConv):
    def forward(self, x):
        return 3 * super().forward(x)

    def prove(self, size):
        return LayerBound(round_up(3 * super().prove(size).lipschitz), "cholesky", size)


@provable
class Residual(LipschitzLayer):
    """At its start, with a scale of zero, it looks affine."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))
        self.branch = LipschitzSequential(layers.LiResConv(24), layers.MaxMin(), layers.PatchConv(24, 24))

    def forward(self, x):
        return x + self.scale * self.branch(x)

    def prove(self, size):
        return LayerBound(1 + abs(self.scale.item()) * self.branch.lipschitz_constant(size), "sum", size)


@provable
class KnownResidual(Residual):
    pass


@register_estimate(KnownResidual)
def known_residual(layer, size, estimate):
    return 1 + layer.scale.abs() * estimate(layer.branch)


@provable
class Detached(Gain):
    def forward(self, x):
        return self.gain.detach() * x


def ending_in(*more):
    model = fresh("lipshiftv2")
    model.stages[-1].extend(more)
    return model


def shipped_layers():
    head = layers.NormalizedHead(24, 24)
    maps = [
        layers.CenterNorm(24),
        layers.LiResConv(24),
        layers.ChannelCenter(),
        layers.MaxMin(),
        layers.Activation("relu"),
        head,
        ToMap(),
    ]
    return [*maps, layers.AvgPool(), layers.NormalizedLinear(24, 24), ToMap(), layers.MaxPool(), ToMap()]


def test_those_are_all_the_shipped_layers():
    kinds = (getattr(layers, name) for name in layers.__all__)
    shipped = {kind for kind in kinds if isinstance(kind, type) and issubclass(kind, LipschitzLayer)}
    assert shipped - set(map(type, ending_in(*shipped_layers()).modules())) == {LipschitzLayer}


@pytest.mark.parametrize(
    "build", [shipped_layers, lambda: [Half(), Gain(), Tripled(24, 24)], lambda: [KnownResidual()]]
)
def test_a_layer_is_estimated_as_it_is_proven_and_trains(build):
    model = perturbed(ending_in(*build()), 0.1)
    before, estimate = deepcopy(model.state_dict()), LipschitzEstimate(model, 2)
    found = estimate.trunk(100) * estimate.head_norm()
    assert found.item() == pytest.approx(model.lipschitz_constant(), rel=0.02)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(part.training for part in model.modules())
    found.backward()
    assert all(weight.grad is not None for name, weight in model.named_parameters() if "bias" not in name)
    values = fit(model, CertifiedLoss(model), create_optimizer(model, lr=1e-3), 5)
    assert values[-1] < values[0]


@pytest.mark.parametrize("layer", [Residual, Detached])
def test_any_other_layer_is_refused_with_the_remedy(layer):
    with pytest.raises(InputError, match=rf"'stages.1.2'.*@register_estimate\({layer.__name__}\)"):
        CertifiedLoss(ending_in(layer()))


def test_an_estimate_without_a_gradient_is_refused():
    kind = provable(type("Careless", (Residual,), {}))
    register_estimate(kind)(lambda layer, size, estimate: 1 + layer.scale.item())
    with pytest.raises(InputError, match="must be a tensor"):
        CertifiedLoss(ending_in(kind()))
