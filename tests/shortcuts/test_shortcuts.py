"""Inactive blocks, kernels with one tap and unused channels: the same function and a true bound, for less."""

import json
import math
from copy import deepcopy

import high_precision as hp
import numpy as np
import pytest
import torch
from compact_models import place, trained_looking
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import dense, ideal_radius, in_float64, jacobian, norm, perturbed, small_model, without_biases
from torch.overrides import TorchFunctionMode

from timm_lipshift import CertificationError
from timm_lipshift.audit import Certification, pgd_l2, verify, write_certificate
from timm_lipshift.bounds import Enclosure, convolution_bound
from timm_lipshift.errors import CheckFailedError
from timm_lipshift.layers import LiResConv, blocks
from timm_lipshift.layers.blocks import Block

seeds = st.integers(0, 2**31)
CENTRE = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])


def wide(model, x):
    """Each layer's own `forward`, with no narrow stand-in."""
    return model.head(model.stages(model.stem(x)))


def sparse_model(seed, **arguments):
    """Zeros anywhere: whole channels of any weight, and blocks with no tap, one tap or all nine."""
    torch.manual_seed(seed)
    model = small_model("lipshift", 0.3, **{"depths": (3, 2), **arguments})
    for tensor in model.state_dict().values():
        for dim in range(min(2, tensor.ndim)):
            tensor.transpose(0, dim)[torch.rand(tensor.shape[dim]) < 0.8 * torch.rand(())] = 0
    first, *others = (block for block in model.modules() if isinstance(block, Block))
    first.conv.weight.data *= CENTRE
    first.scale.data[0] = 1
    for block, kind in zip(others, torch.randint(4, (len(others),)), strict=True):
        block.scale.data *= kind > 0
        block.skip_gain.fill_(1 if kind % 2 == 0 else block.skip_gain)
        block.conv.weight.data *= CENTRE if kind > 1 else 1
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def placed():
    torch.manual_seed(0)
    compact = trained_looking((16, 48), (2, 3), img_size=8)
    return place(compact, embed_dim=48, depths=(3, 5))


class Products(TorchFunctionMode):
    """Note the shapes of the weights that products use."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.addmm, torch.conv2d):
            self.shapes.add(tuple(args[1].shape))
        return function(*args, **kwargs or {})


@settings(max_examples=20)
@given(seeds, st.integers(1, 7), st.integers(1, 7), st.sampled_from([4, 12, 99]))
def test_narrow_layers_compute_the_same_function_and_gradient(seed, height, width, divisions):
    model = sparse_model(seed, shift_divisions=divisions).double()
    x = torch.rand(3, 3, height, width, dtype=torch.float64, requires_grad=True)
    assert model.narrow_trunk(x) is not None
    results = [(y, torch.autograd.grad(y.square().sum(), x)[0]) for y in (model(x), wide(model, x))]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)


@settings(max_examples=8)
@given(seeds, st.sampled_from([1e-20, 1.0, 1e6]))
def test_narrow_radii_stay_within_those_of_high_precision(seed, scale):
    model, x = sparse_model(seed, embed_dim=6, shift_divisions=6, depths=(2, 1)), torch.rand(1, 3, 4, 4)
    tensors = list(model.state_dict().values())
    tensors[torch.randint(len(tensors), ())].mul_(scale)
    logits, table = hp.logits(model, hp.exact(x[0])), model.margin_lipschitz(4)
    for exact in (False, True):
        label, radius, _ = (part.item() for part in model.certify(x, exact=exact))
        true = min((logits[label] - z) / table[label, j].item() for j, z in enumerate(logits) if j != label)
        assert radius <= max(0, true)


@settings(max_examples=10)
@given(seeds, st.integers(1, 4), st.sampled_from([1e-20, 1.0, 1e20]))
def test_a_centre_tap_is_bounded_as_tightly_as_a_matrix(seed, side, scale):
    torch.manual_seed(seed)
    block, size = perturbed(Block(6, 0.2, 0.2, 0), 1), (6, side, 3)
    block.conv.weight.data *= scale * CENTRE
    block.scale.data[[0, 1, 3]] = 0
    linear = without_biases(block)
    branch = norm(dense(lambda x: linear.pair_scale()[:, None, None] * linear.conv(linear.norm(x)), size))
    for layer, true in ((block, 1 + branch), (block.conv, norm(dense(linear.conv, size)))):
        assert layer.prove(size).method == "centre tap"
        assert true <= layer.lipschitz_constant(size) <= true * (1 + 1e-8)
    assert norm(jacobian(block, torch.randn(size))) <= block.lipschitz_constant(size)


@pytest.mark.parametrize("fill", [torch.Tensor.normal_, torch.Tensor.uniform_, lambda tap: tap.fill_(1)])
def test_the_rounding_of_a_centre_tap_covers_the_wide_convolution(fill):
    layer, size = LiResConv(192, 1.0).eval(), (192, 2, 2)
    fill(layer.weight.data.zero_()[:128, 64:, 1, 1])
    x = torch.cat([torch.rand(64, 1, 1, 1).expand(64, *size), torch.randn(8, *size)])
    error = (layer(x) - in_float64(layer)(x.double())).flatten(1).norm(dim=1)
    assert (error <= layer.prove(size).rounding.slope * x.flatten(1).norm(dim=1)).all()


def test_placing_costs_only_the_skip_connections_and_a_small_allowance(placed):
    model, x = placed, torch.rand(50, 3, 8, 8)
    gains = [bound.lipschitz for bound in model.layer_bounds() if bound.method == "centre tap"]
    assert gains == pytest.approx([1 + 2**-12] * 5, rel=1e-6)
    label, radius, _ = model.certify(x)
    ideal = ideal_radius(model, x, label)
    assert (radius <= ideal.clamp_min(0)).all() and (radius > ideal - 5e-4).all()
    error = (wide(model, x) - wide(in_float64(model), x.double())).abs().amax(1)
    assert (4 * error < (ideal - radius) * model.margin_lipschitz().max())[radius > 0].all()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model.certify(x),
        lambda model, x: model.certify(x, exact=True),
        lambda model, x: torch.inference_mode()(model)(x),
        lambda model, x: pgd_l2(model, x, torch.zeros(2).long(), 0.1, steps=1),
    ],
    ids=["certify", "exact", "forward", "attack"],
)
def test_a_placed_model_runs_products_of_the_compact_widths(placed, call):
    with Products() as products:
        call(placed, torch.rand(2, 3, 8, 8))
    assert products.shapes - {(32, 32, 3, 3)} == {(16, 12), (16, 16), (48, 48)}  # less the probe of precision


@pytest.mark.parametrize("count", [0, 9])
def test_forward_takes_batches_of_no_and_of_several_chunks(placed, count):
    x = torch.rand(count, 3, 128, 128)
    with torch.no_grad():
        logits = placed(x)
        assert logits.shape == (count, 4) and len(placed.certify(x).radius) == count
        torch.testing.assert_close(logits[-1:], wide(placed, x[-1:]))


def test_forward_follows_edits_hooks_modes_and_weights_that_learn(placed):
    model, x = deepcopy(placed), torch.rand(2, 3, 8, 8)
    block, seen = model.stages[1][-1], []
    model(x).sum().backward()
    assert block.conv.weight.grad.any() and model.stages[1][1].scale.grad.any()
    before = model.requires_grad_(False)(x)
    with block.conv.register_forward_hook(lambda *_: seen.append(True)):
        torch.testing.assert_close(model(x), before)
    assert seen
    model.stem.drop.train()
    assert not torch.allclose(model(x), before)
    with pytest.raises(RuntimeError, match="3 channels"):
        model.eval()(torch.rand(2, 4, 8, 8))
    for edit in (block.conv.weight.data[0, 1, 2, 2:], model.stages[1][1].scale.data):
        edit += 1
        assert not torch.allclose(model(x), before)
        torch.testing.assert_close(before := model(x), wide(model, x))


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_an_inactive_kernel_reaches_no_path_so_it_need_not_be_compared(value):
    model, x = small_model("lipshift", skip_gains=False), torch.rand(2, 3, 8, 8)
    model.stages[1][1].scale.data.zero_()
    logits, view = model(x), model.frozen_view()
    assert view.parts[-2][1].module.conv.weight.untyped_storage().nbytes() == 4
    model.stages[1][1].conv.weight.data.fill_(value)
    assert model.frozen_view() is view
    for run in (model, torch.no_grad()(model)):
        assert torch.equal(run(x), logits)
    torch.testing.assert_close(torch.func.vmap(model)(x[None])[0], logits)
    if not math.isfinite(value):
        model.stages[1][1].scale.data[0] = 1
        with pytest.raises(CertificationError, match="NaN or infinite"):
            model.certify(x)


def as_any_kernel(kernel, size):
    """The bound that the earliest stored certificates hold."""
    padding = (1 - kernel.value.shape[2] // 2,) * 4
    parts = (torch.nn.functional.pad(part, padding) for part in (kernel.value, kernel.magnitude))
    return convolution_bound(Enclosure(*parts, kernel.roundings), *size[1:])


def test_a_certificate_with_the_looser_bound_of_a_centre_tap_still_verifies(tmp_path, monkeypatch):
    model, images, path = sparse_model(1), tmp_path / "images.npz", tmp_path / "certificate.json"
    np.savez(images, image=np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8))
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "kernel_bound", as_any_kernel)
        write_certificate(Certification(deepcopy(model), images), path)
    claimed = json.loads(path.read_text())
    assert verify(path, model).lipschitz > model.lipschitz_constant() * (1 + 1e-5)
    claimed["results"][0]["radius"] *= 1.01
    path.write_text(json.dumps(claimed))
    with pytest.raises(CheckFailedError, match="radius"):
        verify(path, model)
