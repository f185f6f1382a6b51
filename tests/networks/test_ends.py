"""The ordinary ways in which a network ends."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn

from timm_lipshift import CertificationError, certifiable

SIZE = (1, 4, 4)
Named = namedtuple("Named", ["hidden", "scores"])
Output = make_dataclass("Output", ["loss", "other", "logits"])


class Net(nn.Module):
    def __init__(self, end, features=12, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.end = nn.Linear(16, features), nn.Linear(features, classes), end
        self.head.bias.data.zero_()

    def forward(self, x):
        features = self.body(x.flatten(1) - 0.5).relu()
        return self.end(self.head(features), features)


@pytest.fixture
def x():
    return torch.rand(40, *SIZE)


@pytest.mark.parametrize(
    "end",
    [
        lambda logits, features: (logits,),
        lambda logits, features: (logits, features),
        lambda logits, features: [features, None, logits],
        lambda logits, features: (logits, logits.softmax(1), torch.ones(3)),
        lambda logits, features: Named(features, logits),
        lambda logits, features: {"embedding": features, "out": logits},
        lambda logits, features: Output(None, 2 * logits, logits),
    ],
)
@pytest.mark.parametrize("features", [2, 12])
def test_logits_are_found_inside_a_result(end, features, x):
    model, plain = (certifiable(Net(each, features), SIZE) for each in (end, lambda logits, _: logits))
    torch.testing.assert_close(model.certify(x), plain.certify(x))
    for mode in (model.train, model.eval, model.frozen):
        torch.testing.assert_close(mode()(x), plain(x))


@pytest.mark.parametrize("several_in_training", [False, True])
def test_a_result_may_have_another_form_in_training(several_in_training, x):
    class Auxiliary(Net):
        def forward(self, x):
            logits = super().forward(x)
            return (logits, 2 * logits) if self.training == several_in_training else logits

    model = certifiable(Auxiliary(lambda logits, _: logits), SIZE)
    torch.testing.assert_close(model.train()(x), model.eval()(x))


def test_an_ambiguous_result_names_the_argument_that_decides(x):
    net = Net(lambda logits, features: (features.tanh(), logits))
    with pytest.raises(CertificationError, match=r"output=0 of size \(12,\), output=1 of size \(3,\)"):
        certifiable(net, SIZE)
    for key in (0, 1, -1):
        assert torch.equal(certifiable(net, SIZE, output=key).certify(x).label, net(x)[key].argmax(1))
    with pytest.raises(CertificationError, match=r"output='logits' names no tensor.*\[0, 1\]"):
        certifiable(net, SIZE, output="logits")


@pytest.mark.parametrize(
    ("end", "classes"),
    [
        (lambda logits, _: logits.softmax(-1), 3),
        (lambda logits, _: logits.log_softmax(1), 3),
        (lambda logits, _: logits[:, :, None].softmax(1).flatten(1), 3),
        (lambda logits, _: logits.sigmoid(), 1),
        (lambda logits, _: logits.sigmoid()[:, 0], 1),
        (lambda logits, _: logits.squeeze(1), 1),
    ],
)
def test_an_end_that_keeps_the_label_keeps_the_radius(end, classes, x):
    model, plain = (certifiable(Net(each, classes=classes), SIZE) for each in (end, lambda logits, _: logits))
    found, expected = model.certify(x), plain.certify(x)
    assert torch.equal(found.label, expected.label) and len(found.label.unique()) > 1
    assert (found.radius <= expected.radius).all() and (found.radius > expected.radius - 1e-3).all()
    logits, true = model.class_logits(model(x)), plain.class_logits(plain(x))
    torch.testing.assert_close(logits - logits[:, :1], true - true[:, :1])


@pytest.mark.parametrize("end", [lambda logits, _: logits.softmax(1)[:, 1], lambda z, _: z.sigmoid()[:, :1]])
def test_one_probability_of_several_has_bounds_and_no_label(end, x):
    model = certifiable(Net(end), SIZE)
    low, high = model.output_bounds(x, 0.1)
    assert (low < model(x)).all() and (model(x) < high).all()
    with pytest.raises(CertificationError, match="one of several probabilities"):
        model.certify(x)


@pytest.mark.parametrize(
    ("end", "classes"),
    [
        (lambda z, _: 1 - z.sigmoid(), 1),
        (lambda z, _: z.sigmoid().mean(1), 3),
        (lambda z, _: (z.sigmoid() + (2 * z).sigmoid()) / 2, 1),
        (lambda z, _: z.softmax(1)[:, 1:].sum(1), 3),
        (lambda z, _: nn.functional.logsigmoid(z), 1),
    ],
)
def test_an_output_worked_out_from_probabilities_has_no_label(end, classes, x):
    """Its sign would certify one label for every image."""
    with pytest.raises(CertificationError, match="from probabilities"):
        certifiable(Net(end, classes=classes), SIZE).certify(x)


def test_a_hidden_sigmoid_leaves_one_logit_its_label(x):
    net = nn.Sequential(nn.Flatten(), nn.Sigmoid(), nn.Linear(16, 1))
    assert torch.equal(certifiable(net, SIZE).certify(x).label, (net(x)[:, 0] > 0).long())


@pytest.mark.parametrize(("lead", "rivals", "exact_rivals"), [(30, 1, 1), (200, 2, 1), (900, 2, 2)])
def test_probabilities_that_underflow_are_rivals(lead, rivals, exact_rivals, x):
    layer = nn.Linear(16, 3)
    layer.bias.data = torch.tensor([lead, 0.0, -9.0])
    model, second = certifiable(nn.Sequential(nn.Flatten(), layer, nn.Softmax(1)), SIZE), [1] * len(x)
    assert ((model(x) >= model(x)[:, 1:2]).sum(1) - 1 == rivals).all()
    assert (model.rivals(x, second, 0.1) == rivals).all() and model.certify(x).certified.all()
    assert (model.rivals(x, second, 0.1, exact=True) == exact_rivals).all()


def test_one_logit_is_two_classes_told_by_its_sign(x):
    layer = nn.Linear(16, 1)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model = certifiable(nn.Sequential(nn.Flatten(), layer), SIZE, classes=["good", "cracked"])
    (label, radius, _), logit = model.certify(x, exact=True), model(x)[:, 0].detach()
    assert model.num_classes == 2 and torch.equal(label, (logit > 0).long())
    torch.testing.assert_close(radius.float(), logit.abs() / layer.weight.detach().norm())


@pytest.mark.parametrize(("end", "classes"), [(nn.Softmax(1), 2), (nn.LogSoftmax(1), 2), (nn.Sigmoid(), 1)])
def test_logits_that_round_to_equal_probabilities_get_no_radius(end, classes, x):
    layer = nn.Linear(16, classes)
    layer.weight.data *= 1e-12
    layer.bias.data = torch.tensor([0, 1e-9])[-classes:]
    plain, model = (certifiable(nn.Sequential(nn.Flatten(), layer, *last), SIZE) for last in ((), (end,)))
    assert plain.certify(x).certified.all() and plain.certify(x).label.all()
    assert not model.class_logits(model(x)).argmax(1).any() and not model.certify(x).radius.any()
