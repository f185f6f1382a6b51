"""Whole models: the bound holds, and certificates survive what has broken other libraries'."""

import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reference import SMALL, ideal_radius, jacobian, norm, small_model

from timm_lipshift import CertificationError
from timm_lipshift.audit import pgd_l2
from timm_lipshift.proof import inference

families = st.sampled_from(list(SMALL))
seeds = st.integers(0, 2**31)


@pytest.fixture
def x():
    return torch.rand(16, 3, 8, 8)


def same(first, second):
    return all(map(torch.equal, first, second))


@given(
    families,
    seeds,
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([1, 3]),
    st.sampled_from([0, 0.1, 3]),
)
def test_bounds_cover_the_jacobian(family, seed, height, width, channels, noise):
    torch.manual_seed(seed)
    model = small_model(family, noise, img_size=(height, width), in_chans=channels)
    matrix = jacobian(model, torch.rand(channels, height, width))
    assert norm(matrix) <= model.lipschitz_constant()
    assert ((matrix[:, None] - matrix).norm(dim=2) <= model.margin_lipschitz()).all()


def tight_model():
    """Linear, and without slack: each margin's bound is its true slope."""
    model = small_model("lipshiftv2", 0, widths=(48,), depths=(0,), patch_size=4, img_size=4, num_classes=2)
    del model.stages[0][0].act
    return model


def test_the_bound_of_a_linear_model_is_its_dense_norm():
    model = tight_model()
    true = norm(jacobian(model, torch.rand(3, 4, 4)))
    assert true <= model.lipschitz_constant() <= true * 1.001


def test_labels_hold_to_the_very_edge_of_a_tight_radius_and_flip_just_past_it():
    model, x = tight_model(), torch.rand(2000, 3, 4, 4)
    label, radius, _ = model.certify(x)
    rows = jacobian(model, x[0])
    towards_rival = (rows[1] - rows[0]).view(3, 4, 4) / (rows[1] - rows[0]).norm()
    step = (1 - 2 * label).view(-1, 1, 1, 1) * towards_rival
    for extra, flipped in [(0, False), (1e-4, True)]:
        moved = (x + step * (radius + extra).view(-1, 1, 1, 1)).float()
        assert ((model(moved).argmax(1) != label) == flipped)[radius > 0].all()


def test_an_attack_flips_nothing_inside_the_radius_and_something_outside(model, x):
    label, radius, _ = model.certify(x)
    assert (radius > 0).all()
    assert torch.equal(model(pgd_l2(model, x, label, radius)).argmax(1), label)
    assert not torch.equal(model(pgd_l2(model, x, label, 5.0)).argmax(1), label)


def test_what_a_certificate_holds(model, x):
    eps = float(model.certify(x).radius.median())
    label, radius, certified = model.certify(x, eps)
    assert (label.dtype, radius.dtype, certified.dtype) == (torch.int64, torch.float64, torch.bool)
    assert torch.equal(label, model(x).argmax(1))
    assert torch.equal(certified, radius > eps) and certified.sum() == 8
    ideal = ideal_radius(model, x, label)
    assert (radius < ideal).all() and (radius > ideal - 2e-4).all()


def test_layer_bounds_multiply_to_the_constant(model):
    bounds = model.layer_bounds()
    assert math.prod(bound.lipschitz for bound in bounds) == pytest.approx(model.lipschitz_constant())
    assert all(model.get_submodule(bound.name) is not None for bound in bounds) and bounds[-1].name == "head"


def test_forms_of_input(model):
    pixels = torch.randint(256, (300, 3, 24, 24), dtype=torch.uint8)
    expected = model.certify(pixels / 255)
    assert same(model.certify(pixels), expected)
    assert model.certify(pixels[:0]).radius.shape == (0,)
    torch.testing.assert_close(model.certify(pixels[-1]).radius, expected.radius[-1:], atol=1e-6, rtol=0)
    torch.testing.assert_close(
        model.certify(pixels.double() / 255).radius, expected.radius, atol=1e-6, rtol=0
    )
    torch.testing.assert_close(model.double().certify(pixels).radius, expected.radius, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: (x - 0.45) / 0.22, "already normalised"),
        (lambda x: x * 255, "0 to 255"),
        (lambda x: torch.cat([x * 255, x * math.nan]), "0 to 255"),
        (lambda x: x.permute(0, 2, 3, 1), "channels-last"),
        (lambda x: x[:, :1], "3 channel"),
        (lambda x: x[0, 0], "NCHW or CHW"),
        (lambda x: (x * 255).long(), "uint8"),
        (np.asarray, "torch.Tensor"),
    ],
)
def test_what_is_not_pixels_is_refused(model, x, change, message):
    with pytest.raises(CertificationError, match=message):
        model.certify(change(x))


@pytest.mark.parametrize("eps", [-0.1, math.nan, math.inf, "36/255", None])
def test_a_bad_eps_is_refused(model, x, eps):
    with pytest.raises(CertificationError, match="eps"):
        model.certify(x, eps)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_image_gets_radius_zero_and_spoils_no_other(model, x, value):
    expected = model.certify(x).radius
    x[0, 1, 7, 7] = value
    _, radius, certified = model.certify(x, 0)
    assert radius[0] == 0 and not certified[0]
    torch.testing.assert_close(radius[1:], expected[1:])


@pytest.mark.parametrize("factor", [1.0, 3.0, 1e-20])
def test_tied_logits_get_radius_zero(model, x, factor):
    head = model.get_classifier()
    head.weight.data[1] = factor * head.weight.data[0]
    head.bias.data = torch.tensor([50.0, 50, 0, 0])
    certificate = model.certify(x, 0)
    assert (certificate.radius == 0).all() and not certificate.certified.any()


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_tiny_and_huge_weights_scale_the_bound_and_keep_the_radius(x, scale):
    model = small_model("lipshiftv2", 0)
    bound, expected = model.lipschitz_constant(), model.certify(x)
    model.stages[0][0].conv.weight.data *= scale
    assert model.lipschitz_constant() == pytest.approx(bound * scale, rel=1e-5, abs=0)
    torch.testing.assert_close(model.certify(x).radius, expected.radius, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", SMALL)
def test_dropout_and_training_mode_change_nothing_and_are_left_as_found(family, x):
    model = small_model(family, drop_rate=0.0, drop_path_rate=0.0)
    dropping = small_model(family, drop_rate=0.9, drop_path_rate=0.9 if family == "lipshift" else 0.0)
    dropping.load_state_dict(model.state_dict())
    dropping.train().head.eval()
    modes = [module.training for module in dropping.modules()]
    assert same(dropping.certify(x), model.certify(x))
    assert dropping.lipschitz_constant() == model.lipschitz_constant()
    assert [module.training for module in dropping.modules()] == modes
    assert same(dropping.state_dict().values(), model.state_dict().values())


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode])
def test_autocast_and_inference_mode_change_nothing(model, x, context):
    fresh = copy.deepcopy(model)
    with context():
        inside = model.certify(x), model.lipschitz_constant()
    assert same(inside[0], fresh.certify(x)) and inside[1] == fresh.lipschitz_constant()
    assert same(model.certify(x), inside[0])


def test_tf32_is_off_while_certifying_and_restored_after(model, x, monkeypatch):
    expected, seen = copy.deepcopy(model).certify(x), set()
    flags, linear = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), torch.nn.functional.linear

    def watched(*args):
        seen.update(flag.fp32_precision for flag in flags)
        return linear(*args)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    torch.set_float32_matmul_precision("medium")
    try:
        assert same(model.certify(x), expected)
        assert seen == {"ieee"}
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_backend_that_rounds_behind_the_flags_is_caught(model, x, monkeypatch):
    conv2d = torch.nn.functional.conv2d
    monkeypatch.setattr(inference.F, "conv2d", lambda x, *a, **k: conv2d(x.bfloat16().float(), *a, **k))
    with pytest.raises(CertificationError, match="lower precision"):
        model.certify(x)


def test_every_weight_edited_through_data_is_noticed(model, x):
    model.certify(x)
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data.view(-1)[-1] += 0.5
        fresh = copy.deepcopy(model)
        assert same(model.certify(x), fresh.certify(x))
        assert model.lipschitz_constant() == fresh.lipschitz_constant()


def test_an_edited_setting_is_noticed(model):
    bound = model.lipschitz_constant()
    model.stem.pixels.std /= 2
    assert model.lipschitz_constant() == pytest.approx(2 * bound)


def test_an_unchanged_model_is_proven_once_and_a_pickled_one_again(model, x, monkeypatch):
    expected = model.certify(x)
    model.margin_lipschitz().zero_()
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda *_: 1 / 0)
    assert same(model.certify(x), expected)
    with pytest.raises(ZeroDivisionError):
        pickle.loads(pickle.dumps(model)).certify(x)


def test_each_input_size_has_its_own_proof(model, x):
    own, small = model.lipschitz_constant(), torch.rand(4, 3, 4, 2)
    assert model.lipschitz_constant(8) == model.lipschitz_constant((3, 8, 8)) == own
    assert model.lipschitz_constant((4, 2)) != own
    model.certify(x)
    assert same(model.certify(small), copy.deepcopy(model).certify(small))
    for size in [0, (1, 8, 8), (8,), (8.0, 8.0), (1, 3, 8, 8)]:
        with pytest.raises(CertificationError):
            model.lipschitz_constant(size)


def test_another_size_warns_and_names_a_call_that_ends_the_warning():
    model = small_model("lipshiftv2", img_size=32)
    with pytest.warns(UserWarning, match="are 16x12, and the model is made for 32x32") as caught:
        model.certify(torch.rand(3, 16, 12))
    transform = eval(str(caught[0].message).partition("Resize with ")[2], {"timm": timm, "model": model})
    with warnings.catch_warnings(action="error"):
        model.certify(transform(Image.new("RGB", (12, 16))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(model, x):
    expected = model.certify(x)
    radius = model.cuda().certify(x.cuda()).radius
    torch.testing.assert_close(radius.cpu(), expected.radius, atol=1e-5, rtol=0)


def test_a_precision_that_was_inherited_is_not_pinned(model, x):
    torch.backends.mkldnn.matmul.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        model.certify(x)
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_gradient_checkpointing_runs_repeated_layers_as_often_as_the_proof_counts_them(model, x):
    model.stages[1].append(model.stages[1][1])
    model.stages.append(model.stages[1][1])
    expected = model(x)
    model.set_grad_checkpointing()
    assert torch.equal(model(x), expected)
    assert torch.equal(model.forward_head(model.forward_intermediates(x, 1)[0]), expected)
