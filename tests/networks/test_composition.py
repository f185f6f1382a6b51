"""Our own models, inside a user's module, keep their radii."""

import pickle

import pytest
import timm
import torch
from oracle import require_sound
from random_networks import Call
from reference import small_model
from torch import nn

from timm_lipshift import CertificationError, certifiable
from timm_lipshift.layers import PartialAbs
from timm_lipshift.models import shape_of, weights_digest

X = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def shipped():
    names = ("lipshiftv2_nano.cifar10", "lipshiftv2_nano.cifar10_v1")
    return [timm.create_model(name, pretrained=True).eval().requires_grad_(False) for name in names]


def require_radius(net, rates, x=X):
    """`rates` bounds the margins, as worked out by hand."""
    with torch.no_grad():
        logits = net(x).double()
    top, label = logits.max(1)
    by_hand = ((top[:, None] - logits) / rates[label]).scatter(1, label[:, None], torch.inf).amin(1)
    model = certifiable(net, x.shape[1:])
    found = model.certify(x, exact=True)
    assert found.label.equal(label) and (found.radius >= 0.999 * by_hand).all() and model.trusted_rules == ()
    assert model.certify(x).radius.sum() >= 0.97 * by_hand.sum()


def test_a_weighted_ensemble(shipped):
    net = Call(lambda x, first, second: 0.3 * first(x) + 0.7 * second(x), *shipped).eval()
    require_radius(net, 0.3 * shipped[0].margin_lipschitz() + 0.7 * shipped[1].margin_lipschitz())


@pytest.mark.parametrize("dim", [0, 2])
def test_the_mean_with_a_flipped_copy(shipped, dim):
    net = Call(lambda x, model: torch.stack([model(x), model(x.flip(3))], dim).mean(dim), shipped[0]).eval()
    require_radius(net, shipped[0].margin_lipschitz())


@pytest.mark.parametrize("family", ["lipshift", "lipshiftv2"])
def test_a_new_head_on_our_features(family):
    """With the old head's rows in another order, its margins are the old ones."""
    model, order = small_model(family, 0), torch.tensor([2, 0, 3, 1])
    head = nn.Linear(model.num_features, 4)
    head.weight.data = 3 * model.head.fc.unit_rows().detach()[order]
    net = Call(
        lambda x, model, head: head(model.forward_head(model.forward_features(x), pre_logits=True)),
        model,
        head,
    )
    require_radius(net.eval(), 3 * model.margin_lipschitz()[order][:, order], X[..., :8, :8])


@pytest.mark.parametrize("family", ["lipshift", "lipshiftv2"])
def test_compositions_hold_against_jacobians_attacks_and_their_own_rounding(family):
    def mixed(x, first, second):
        return sum([first(x), second(x.flip(2)).flip(1) * -0.5, first(x.mT)[:, [0, 0, 1, 2]]]) / 3

    require_sound(Call(mixed, small_model(family, 0), small_model(family, 1)), (3, 8, 8))


def test_certificate_files_name_a_composition_by_its_weights_and_its_form():
    def build(side):
        torch.manual_seed(0)
        net = Call(lambda x, model: model(x) + model(x.flip(side)), small_model("lipshift"))
        return certifiable(net.eval(), (3, 8, 8)).frozen()

    first, again, other = build(2), pickle.loads(pickle.dumps(build(2))), build(3)
    assert (shape_of(first), weights_digest(first)) == (shape_of(again), weights_digest(again))
    assert shape_of(first) != shape_of(other)
    assert first.certify(X[..., :8, :8]).radius.allclose(again.certify(X[..., :8, :8]).radius)


def test_a_frozen_composition_refuses_a_layer_whose_code_was_replaced(monkeypatch):
    frozen = certifiable(nn.Sequential(small_model("lipshiftv2")), (3, 8, 8)).frozen()
    monkeypatch.setattr(PartialAbs, "forward", lambda self, x: 100 * x)
    with pytest.raises(CertificationError, match="'forward' was replaced"):
        frozen.certify(X[..., :8, :8])


def test_hooks_and_edits_inside_our_models_are_followed():
    inner, x = small_model("lipshiftv2", 0), X[..., :8, :8]
    model = certifiable(nn.Sequential(inner), (3, 8, 8))
    bound, conv = model.lipschitz_constant(), inner.stages[0][0].conv
    assert bound == pytest.approx(inner.lipschitz_constant(), rel=1e-5)
    conv.weight.data *= 2
    conv.register_forward_hook(lambda module, args, output: output * 3)
    assert model.lipschitz_constant() == pytest.approx(6 * bound)
    conv.forward = lambda x: 5 * type(conv).forward(conv, x)
    assert model.lipschitz_constant() == pytest.approx(30 * bound, rel=1e-3)
    torch.testing.assert_close(model.frozen()(x), inner(x))
