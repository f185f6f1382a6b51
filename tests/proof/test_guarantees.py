"""Possible classes, ranks, lowest margins and intervals, in both engines: checked and attacked."""

import copy
import math
import pickle

import pytest
import torch
from reference import attacked, in_float64, jacobian, small_model
from torch import nn

from timm_lipshift import Certifiable, Certificate, CertificationError, certifiable

SIZE = (3, 8, 8)


def network(*end):
    return certifiable(nn.Sequential(nn.Conv2d(3, 4, 4, 2, 1), nn.ReLU(), *end), SIZE, std=0.5).eval()


CLASSIFIERS = {
    "lipshift": lambda: small_model("lipshift", num_classes=6),
    "lipshiftv2": lambda: small_model("lipshiftv2", num_classes=6),
    "max pool": lambda: small_model("lipshiftv2", num_classes=6, global_pool="max"),
    "one logit": lambda: small_model("lipshiftv2", num_classes=1),
    "network": lambda: network(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 6)),
    "network, one logit": lambda: network(nn.Flatten(), nn.Linear(64, 1)),
}
MODELS = CLASSIFIERS | {
    "features": lambda: small_model("lipshift", num_classes=0),
    "map of features": lambda: small_model("lipshiftv2", num_classes=0, global_pool=""),
    "map of logits": lambda: small_model("lipshift", global_pool=""),
    "network, map": lambda: network(nn.Conv2d(4, 2, 3, padding=1), nn.Sigmoid()),
}


def tight(classes):
    """Linear, and without slack: each bound is a true slope."""
    shape = {"widths": (48,), "depths": (0,), "patch_size": 4, "img_size": 4, "num_classes": classes}
    model = small_model("lipshiftv2", 0, **shape)
    del model.stages[0][0].act
    model.head.fc.weight.data.normal_()
    return model


@pytest.fixture
def x():
    return torch.rand(12, *SIZE)


@pytest.mark.parametrize("kind", MODELS)
def test_intervals_cover_the_jacobian_and_survive_an_attack(kind, x):
    model, eps = MODELS[kind](), 0.3
    outputs = model(x).detach()
    low, high = model.output_bounds(x, eps)
    assert isinstance(model, Certifiable) and low.dtype == high.dtype == torch.float64
    assert low.shape == high.shape == outputs.shape and (high - low).isfinite().all()
    slopes = jacobian(model, x[0]).norm(dim=1)
    assert (2 * eps * slopes <= (high - low)[0].flatten()).all()
    entry = torch.randint(outputs[0].numel(), (len(x), 1))
    for sign in (1, -1):
        moved = attacked(lambda x, sign=sign: sign * model(x).flatten(1).gather(1, entry), x, eps)
        assert (low <= model(moved)).all() and (model(moved) <= high).all()
        assert not torch.equal(model(moved), outputs)


@pytest.mark.parametrize("exact", [None, True, False])
@pytest.mark.parametrize("classes", [1, 5])
def test_the_intervals_of_a_linear_model_are_exact(classes, exact):
    model, x, eps = tight(classes), torch.rand(4, 3, 4, 4), torch.tensor([0.05, 0.1, 0.5, 2.0])
    (low, high), centre = model.output_bounds(x, eps, exact), in_float64(model)(x.double())
    true = eps[:, None] * jacobian(model, x[0]).norm(dim=1)
    for width in (high - centre, centre - low):
        assert (true <= width).all() and (width <= 1.01 * true).all()


@pytest.mark.parametrize("kind", ["lipshift", "network", "map of logits"])
def test_an_interval_at_eps_zero_is_the_allowance_for_rounding(kind, x):
    model = MODELS[kind]()
    for exact, outputs, most in ((None, model(x), 1e-2), (True, in_float64(model)(x.double()), 1e-9)):
        low, high = model.output_bounds(x, 0, exact)
        assert (low < outputs).all() and (outputs < high).all() and (high - low).max() < most


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_margins_ranks_and_possible_classes_survive_an_attack(kind, x):
    model = CLASSIFIERS[kind]()
    result, count = model.proven_pass(x), len(model.margin_lipschitz())
    labels, rival = torch.randint(count, (2, len(x), 1))
    eps = float(result.radius.quantile(0.5))
    lowest, certificate = result.lowest_margins(labels[:, 0], eps), model.certify(x, eps)

    def margins(x):
        logits = model.class_logits(model(x))
        return logits.gather(1, labels) - logits

    rows = jacobian(model, x[0]) if count > 2 else torch.cat([0 * (row := jacobian(model, x[0])), row])
    assert ((rows[:, None] - rows).norm(dim=2) <= model.margin_lipschitz()).all()
    found = margins(moved := attacked(lambda x: -margins(x).gather(1, rival), x, eps))
    assert (found >= lowest.scatter(1, labels, 0)).all()
    assert ((found <= 0).sum(1) - 1 <= model.rivals(x, labels[:, 0], eps)).all()
    assert torch.equal((lowest <= 0).sum(1), result.rivals(labels[:, 0], eps))
    assert certificate.possible.gather(1, model.class_logits(model(moved)).argmax(1, keepdim=True)).all()
    assert torch.equal(certificate.possible.sum(1) == 1, certificate.certified)
    assert 0 < certificate.certified.sum() < len(x)
    assert torch.equal(result.radius, certificate.radius) and torch.equal(result.label, certificate.label)
    assert torch.equal(result.pair_radii(result.label).amin(1), result.radius)


def test_in_a_linear_model_every_rival_and_possible_class_is_real():
    model, x, eps = tight(6), torch.rand(200, 3, 4, 4), 0.2
    rows, logits, labels = jacobian(model, x[0]), model(x).double(), torch.randint(6, (200,))
    certificate = model.certify(x, eps, exact=True)

    def lowest(classes):
        return logits.gather(1, classes[:, None]) - logits - eps * (rows[:, None] - rows).norm(dim=2)[classes]

    assert torch.equal(certificate.possible, lowest(certificate.label) <= 0)
    rivals = model.rivals(x, labels, eps, exact=True)
    assert torch.equal(rivals, (lowest(labels) <= 0).sum(1) - 1)
    found = model.proven_pass(x).lowest_margins(labels, eps).scatter(1, labels[:, None], 0)
    assert (found <= lowest(labels)).all() and (found > lowest(labels) - 1e-3).all()
    # A class that can never come first can still pass the label, so `possible` does not give top-k.
    assert (rivals > certificate.possible.sum(1)).any()


@pytest.mark.parametrize("kind", ["lipshiftv2", "network"])
def test_nothing_is_claimed_for_an_image_that_is_not_finite(kind, x):
    model, labels = CLASSIFIERS[kind](), [0] * len(x)
    x[0, 0, 0, 0], x[1, 0, 0, 0] = math.nan, -math.inf
    result = model.proven_pass(x)
    low, high = result.output_bounds(0.1)
    assert (low[:2] == -math.inf).all() and (high[:2] == math.inf).all() and low[2:].isfinite().all()
    assert result.certificate(0).possible[:2].all() and result.rivals(labels, 0)[:2].tolist() == [5, 5]
    assert (result.lowest_margins(labels, 0)[:2, 1:] == -math.inf).all()


def test_an_interval_ends_where_a_perturbed_copy_could_overflow():
    model, grey = tight(2), torch.full((3, 4, 4), 0.5)
    assert model.output_bounds(grey, 1e30)[1].isfinite().all()
    assert model.output_bounds(grey, 1e39)[1].isinf().all()


@pytest.mark.parametrize("kind", ["lipshiftv2", "network", "network, one logit"])
@pytest.mark.parametrize("count", [0, 1])
def test_batches_of_no_image_and_of_one(kind, count):
    model, x = CLASSIFIERS[kind](), torch.rand(count, *SIZE)
    outputs = model(torch.rand(2, *SIZE)).shape[1]
    assert model.certify(x).possible.shape == (count, max(outputs, 2))
    assert model.output_bounds(x)[0].shape == (count, outputs)
    assert model.rivals(x, [0] * count).shape == (count,)


def test_each_image_keeps_its_own_label_and_eps_across_chunks():
    model, x = small_model("lipshiftv2", img_size=128), torch.rand(9, 3, 128, 128)
    labels, eps = torch.randint(4, (9,)), torch.rand(9)
    together = model.proven_pass(x).lowest_margins(labels, eps)
    torch.testing.assert_close(together[-1:], model.proven_pass(x[-1]).lowest_margins(labels[-1:], eps[-1]))


@pytest.mark.parametrize("kind", ["features", "map of logits", "network, map"])
def test_outputs_that_give_no_label_get_no_certificate(kind, x):
    model = MODELS[kind]()
    for call in (lambda: model.certify(x), lambda: model.rivals(x, [0] * len(x)), model.margin_lipschitz):
        with pytest.raises(CertificationError, match="output_bounds"):
            call()


@pytest.mark.parametrize(
    ("labels", "eps", "message"),
    [
        ([0], 0.1, "one class for each of 12"),
        ([4] * 12, 0.1, "from 0 to 3"),
        (["cat"] * 12, 0.1, "whole numbers"),
        ([0] * 12, -1, "eps"),
        ([0] * 12, torch.ones(3), "eps"),
        ([0] * 12, torch.full((12,), math.nan), "eps"),
    ],
)
def test_bad_labels_and_eps_are_named(x, labels, eps, message):
    with pytest.raises(CertificationError, match=message):
        small_model("lipshiftv2").rivals(x, labels, eps)


def test_a_certificate_is_still_a_named_tuple_of_three(model, x):
    certificate = model.certify(x)
    label, radius, certified = certificate
    assert certificate._fields == tuple(certificate._asdict()) == ("label", "radius", "certified")
    assert Certificate(label, radius, certified).radius is certificate[1] is certificate.radius
    for other in (copy.deepcopy(certificate), pickle.loads(pickle.dumps(certificate))):
        torch.testing.assert_close(other, certificate)
        assert torch.equal(other.possible, certificate.possible)
