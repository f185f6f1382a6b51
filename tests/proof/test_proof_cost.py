"""What a proof may cost: many classes, and large images."""

from fractions import Fraction

import pytest
import timm
import torch
from reference import ideal_radius, small_model
from torch.overrides import TorchFunctionMode

from timm_lipshift import CertificationError
from timm_lipshift.bounds import Enclosure, convolution, row_distances
from timm_lipshift.layers import LiResConv


class LargestTensor(TorchFunctionMode):
    entries = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("exact", [False, True])
def test_many_classes_need_no_square_table(exact):
    model, x = small_model("lipshift", num_classes=1000), torch.rand(5, 3, 8, 8)
    with LargestTensor() as largest:
        label, radius, _ = model.certify(x, exact=exact)
    assert largest.entries < 50_000
    ideal = ideal_radius(model, x, label)
    assert (radius < ideal).all() and (radius > ideal - (1e-9 if exact else 2e-4)).all()
    table = model.margin_lipschitz()
    assert table.shape == (1000, 1000) and not table.diagonal().any()
    torch.testing.assert_close(model.margin_lipschitz(classes=label), table[label], rtol=1e-12, atol=0)


@pytest.mark.parametrize("spread", [0, 1e-6, 0.03, 1])
def test_distances_among_many_rows_hold_and_are_tight(spread):
    rows = torch.randn(1, 40) + spread * torch.randn(300, 40)
    bounds = row_distances(Enclosure.exact(rows))
    for i, j in torch.randint(300, (20, 2)).tolist():
        pairs = zip(rows[i].tolist(), rows[j].tolist(), strict=True)
        squared = sum((Fraction(x) - Fraction(y)) ** 2 for x, y in pairs)
        assert squared <= Fraction(float(bounds[i, j])) ** 2 <= squared * (1 + 1e-8) + 1e-200


@pytest.mark.parametrize("classes", [[4], [-1], [0.5], [[0]], [True]])
def test_rows_of_classes_that_do_not_exist_are_refused(model, classes):
    with pytest.raises(CertificationError, match="from 0 to 3"):
        model.margin_lipschitz(classes=classes)


def test_a_table_that_would_not_fit_is_refused():
    model = small_model("lipshiftv2", num_classes=20_000)
    with pytest.raises(CertificationError, match="fewer `classes`"):
        model.margin_lipschitz()
    assert model.margin_lipschitz(classes=[7]).shape == (1, 20_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small_model("lipshift").lipschitz_constant(1024), "512x512, too many pixels"),
        (
            lambda: small_model("lipshiftv2").lipschitz_constant(6000),
            "At 'stages.0.0.conv'.*too many numbers",
        ),
        (
            lambda: small_model("lipshiftv2").certify(torch.zeros(1).expand(3, 10**5, 10**5)),
            "too many numbers",
        ),
        (lambda: LiResConv(600).lipschitz_constant((600, 128, 128)), "too many operations"),
        (
            lambda: timm.create_model("lipshift_t", embed_dim=256, depths=(12,)).lipschitz_constant(256),
            "too many operations",
        ),
    ],
)
def test_what_would_take_too_long_is_refused_before_it_starts(monkeypatch, call, message):
    monkeypatch.setattr(convolution, "frequency_norm", lambda *_: 1 / 0)
    monkeypatch.setattr(torch.nn.init, "orthogonal_", torch.nn.init.normal_)
    with pytest.raises(CertificationError, match=f"{message}.*LIPSHIFT_NO_LIMITS"):
        call()


def test_the_limits_can_be_lifted(monkeypatch):
    model = small_model("lipshiftv2", input_filter=False)
    monkeypatch.setenv("LIPSHIFT_NO_LIMITS", "1")
    assert model.lipschitz_constant(8000) == pytest.approx(model.lipschitz_constant(8) / 1000)
