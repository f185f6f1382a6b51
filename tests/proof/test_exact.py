"""The exact path's allowance against 60-digit arithmetic, and both paths at the very edge of a radius."""

import math

import high_precision as hp
import pytest
import torch
from crafted import crafted
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import SMALL, ideal_radius, in_float64, small_model

from timm_lipshift import CertificationError, certifiable
from timm_lipshift.bounds import Rounding
from timm_lipshift.layers import LayerBound, LipschitzLayer, provable

TINY = {
    "lipshift": {"embed_dim": 6, "shift_divisions": 6},
    "lipshiftv2": {"widths": (8, 8), "shift_divisions": 8},
}


def true_radius(model, x, label):
    logits, rates = hp.logits(model, x), model.margin_lipschitz()[label].tolist()
    return min((logits[label] - logit) / rates[j] for j, logit in enumerate(logits) if j != label)


@settings(max_examples=15)
@given(
    st.sampled_from(list(SMALL)),
    st.integers(0, 2**31),
    st.lists(st.sampled_from([1e-30, 1e-6, 1e6, 1e12, 1e30]), max_size=3),
    st.sampled_from([0, 1e8]),
)
def test_each_layers_error_and_the_radius_against_high_precision(family, seed, scales, offset):
    torch.manual_seed(seed)
    model = small_model(family, img_size=4, **TINY[family])
    tensors = list(model.state_dict().values())
    for scale, index in zip(scales, torch.randperm(len(tensors)), strict=False):
        tensors[index].mul_(scale)
    tensors[torch.randint(len(tensors), ())].add_(offset)
    image = torch.randint(256, (3, 4, 4), dtype=torch.uint8)

    x, wide = image[None].double() / 255, in_float64(model)
    for (_, layer), bound in zip(
        [*wide.trunk_steps(), ("head", wide.head)], model.layer_bounds(), strict=True
    ):
        y, case = layer(x), bound.worst_case
        error = hp.length(hp.exact(y[0]) - hp.forward(layer, hp.exact(x[0])))
        assert error <= (case.slope * float(x.norm()) + case.floor if case else 0), bound.name
        x = y.detach()

    label, radius, _ = model.certify(image, exact=True)
    assert float(radius) <= max(0, true_radius(model, hp.exact(image) / 255, int(label)))


def test_the_allowance_covers_large_terms_that_cancel():
    model = small_model("lipshift", img_size=4, **TINY["lipshift"])
    model.stem.embed.conv.bias.data.fill_(1e8)
    x = torch.rand(12, 3, 4, 4)
    label, radius, _ = model.certify(x, exact=True)
    truth = torch.tensor(
        [float(true_radius(model, hp.exact(image), int(own))) for image, own in zip(x, label, strict=True)],
        dtype=torch.float64,
    )
    error = (ideal_radius(model, x, label) - truth).abs()
    assert error.max() > 1e-12 and (radius > 0).all() and (radius <= truth - error).all()


def test_the_exact_radius_gives_away_almost_nothing(model):
    x = torch.rand(20, 3, 8, 8)
    exact, fast = model.certify(x, exact=True), model.certify(x)
    torch.testing.assert_close(exact.radius, ideal_radius(model, x, exact.label), rtol=0, atol=1e-9)
    assert (exact.radius > fast.radius).all() and torch.equal(exact.label, fast.label)
    assert next(model.parameters()).dtype == torch.float32


@pytest.mark.parametrize(("exact", "bias"), [(None, 100.0), (False, 100.0), (True, 1e10)])
def test_no_search_at_the_edge_of_a_tight_radius_changes_the_label(exact, bias):
    """The attack of arXiv 2205.10159: go to the boundary, then try neighbours that round differently."""
    model = small_model("lipshiftv2", 0, widths=(12,), depths=(0,), img_size=2, num_classes=2)
    model.stages[0][0].center.bias.data.fill_(bias)  # so nothing folds: the model is linear, its bound tight
    model.head.fc.weight.data = torch.tensor([[1.0, -1] * 6, [-1.0, 1] * 6])
    runner = in_float64(model) if exact else model
    dtype = next(runner.parameters()).dtype
    flips = {"certified": 0, "without allowance": 0}
    for x in (0.4 + 0.2 * torch.rand(40, 1, 3, 2, 2)).to(dtype):
        label, radius, _ = model.certify(x, exact=exact)
        logits = runner(x.requires_grad_())[0]
        margin = logits[label] - logits[1 - label]
        direction, x = torch.autograd.grad(margin, x)[0].double(), x.detach()
        naive = margin.detach().double() / model.margin_lipschitz()[0, 1]
        assert radius > naive - 2e-3
        for name, reach in (("certified", radius), ("without allowance", naive)):
            turned = direction / direction.norm() + 3e-4 * torch.randn(500, 3, 2, 2)
            copies = (x - turned * reach * (1 - 1e-12) / turned.norm(dim=(1, 2, 3), keepdim=True, p=2)).to(
                dtype
            )
            inside = (copies.double() - x).flatten(1).norm(dim=1) < reach
            flips[name] += int((runner(copies).argmax(1) != label)[inside].sum())
    assert flips["certified"] == 0 and flips["without allowance"] > 0


def test_the_default_is_not_fooled_by_weights_that_defeat_the_tested_allowance():
    model, x = crafted(96)
    default, exact = model.certify(x), model.certify(x, exact=True)
    assert default.label == exact.label and default.radius < exact.radius


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_default_computes_in_float64_and_allows_for_float32(model, wrapped):
    if wrapped:
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 3))
        model = certifiable(net, (3, 8, 8))
    x = torch.rand(20, 3, 8, 8)
    default, exact, fast = (model.certify(x, exact=exact).radius for exact in (None, True, False))
    assert (fast > 0).all() and (exact - default > 0.9 * (exact - fast)).all()
    assert (default - fast).abs().max() < 1e-4
    # Each image alone is summed in another order, which float32 would show.
    alone = torch.cat([model.certify(image).radius for image in x])
    torch.testing.assert_close(alone, default, rtol=0, atol=1e-13)


def test_a_layer_that_cannot_run_in_float64_is_named(model):
    @provable
    class Narrow(LipschitzLayer):
        def forward(self, x):
            return x @ torch.eye(x.shape[-1])

        def prove(self, size):
            return LayerBound(1.0, "identity", size)

    model.stem.add_module("narrow", Narrow())
    assert model.certify(torch.rand(3, 8, 8), exact=False).radius > 0
    with pytest.raises(CertificationError, match=r"stem\.narrow.*float64.*exact=False"):
        model.certify(torch.rand(3, 8, 8))


def test_it_follows_edited_weights_and_ignores_the_mode(model):
    x = torch.rand(4, 3, 8, 8)
    before = model.certify(x, exact=True)
    with torch.autocast("cpu"):
        assert torch.equal(model.train().certify(x, exact=True).radius, before.radius)
    model.head.fc.bias.data[(int(before.label[0]) + 1) % 4] += 1e3
    assert model.certify(x, exact=True).label[0] != before.label[0]


def test_ties_and_images_that_are_not_finite_get_no_radius(model):
    x = torch.rand(3, 3, 8, 8)
    x[0, 0, 0, 0], x[1, 0, 0, 0] = math.nan, math.inf
    assert (model.certify(x, exact=True).radius > 0).tolist() == [False, False, True]
    model.head.fc.weight.data[:], model.head.fc.bias.data[:] = model.head.fc.weight.data[0].clone(), 0
    assert not model.certify(x, exact=True).radius.any()


def test_half_precision_weights_are_certified_as_stored(model):
    x = torch.rand(4, 3, 8, 8)
    stored = model.half().certify(x, exact=True)
    assert torch.equal(stored.radius, model.float().certify(x, exact=True).radius)


def test_a_layer_that_rounds_and_gives_no_worst_case_is_refused(model):
    @provable
    class Third(LipschitzLayer):
        def forward(self, x):
            return x / 3

        def prove(self, size):
            return LayerBound(0.34, "scale", size, Rounding.of(math.prod(size), 0.34))

    model.stem.add_module("third", Third())
    assert model.certify(torch.rand(3, 8, 8)).radius > 0  # its float32 rounding covers float64's
    with pytest.raises(CertificationError, match=r"stem\.third.*worst_case"):
        model.certify(torch.rand(3, 8, 8), exact=True)


def test_a_weight_that_was_never_registered_is_widened_too():
    model, x = small_model("lipshift"), torch.rand(4, 3, 8, 8)
    gain = model.head.norm.weight.data.half()
    model.head.norm.weight.data = gain.float()
    expected = model.certify(x, exact=True).radius
    del model.head.norm.weight
    model.head.norm.weight = gain
    assert torch.equal(model.certify(x, exact=True).radius, expected)
    with pytest.raises(CertificationError, match="float16"):
        model.certify(x)
