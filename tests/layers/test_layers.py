import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import dense, jacobian, norm, perturbed, without_biases
from torch import nn

from timm_lipshift import CertificationError
from timm_lipshift.layers import (
    AvgPool,
    BatchCenter,
    CenterNorm,
    LayerBound,
    LipschitzLayer,
    LipschitzSequential,
    LiResConv,
    MaxMin,
    NormalizedHead,
    NormalizedLinear,
    PartialAbs,
    PatchConv,
    PixelNorm,
    Shift,
    fused,
    provable,
    winograd,
)
from timm_lipshift.layers.blocks import Block, PatchEmbed, PatchMerge
from timm_lipshift.layers.conv import conv3x3_as_product

seeds = st.integers(0, 2**31)
scales = st.sampled_from([1e-20, 0.01, 1.0, 30.0, 1e20])
sizes = st.tuples(st.sampled_from([2, 6, 12]), st.integers(1, 5), st.integers(1, 5))

AFFINE = {
    "CenterNorm": CenterNorm,
    "BatchCenter": BatchCenter,
    "LiResConv": LiResConv,
    "PatchConv-1": lambda channels: PatchConv(channels, 5),
    "PatchConv-3": lambda channels: PatchConv(channels, 7, 3, bias=True),
    "PatchEmbed": lambda channels: PatchEmbed(channels, 6),
    "PatchMerge": PatchMerge,
    "Shift": lambda _: Shift(),
    "Shift-circular": lambda _: Shift(4, circular=True),
    "AvgPool": lambda _: AvgPool(),
    "Head": lambda channels: NormalizedHead(channels, 3),
    "Head-plain": lambda channels: NormalizedHead(channels, 3, center=False),
    "Head-features": lambda channels: NormalizedHead(channels, 0),
    "Head-unpooled": lambda channels: NormalizedHead(channels, 0, ""),
}


def randomised(layer, seed, scale):
    torch.manual_seed(seed)
    for tensor in layer.state_dict().values():
        tensor.copy_(scale * torch.randn_like(tensor))
    return layer


@pytest.mark.parametrize("kind", AFFINE)
@given(seeds, sizes, scales)
def test_affine_layers_against_their_dense_matrices(kind, seed, size, scale):
    layer = randomised(AFFINE[kind](size[0]), seed, scale)
    true = norm(dense(without_biases(layer), size))
    assert true * (1 - 1e-14) <= layer.lipschitz_constant(size) <= true * 1.001
    assert layer.prove(size).output_size == layer(torch.zeros(1, *size)).shape[1:]


@given(seeds, sizes, scales)
def test_block_against_its_dense_branch_and_its_jacobian(seed, size, scale):
    block = randomised(Block(size[0], 0.2, 0.2, 0.3), seed, scale)
    linear = without_biases(block)
    larger = linear.scale.detach().abs().view(2, -1).amax(0).repeat(2)[:, None, None]
    branch = norm(dense(lambda x: larger * linear.conv(linear.norm(x)), size))
    bound = block.lipschitz_constant(size)
    assert 1 + branch <= bound <= 1 + 1e-14 + branch * 1.001
    assert norm(jacobian(block, torch.randn(size))) <= bound


def test_block_bound_covers_a_channel_that_maxmin_sends_to_the_larger_scale():
    block = Block(2, 0.0, 0.0, 0.0)
    block.scale.data = torch.tensor([0.0, 10.0])
    block.norm.weight.data = torch.tensor([1.0, 0.0])
    slope = norm(jacobian(block, torch.tensor([-1.0, 1.0]).view(2, 1, 1)))
    assert 13 < slope <= block.lipschitz_constant((2, 1, 1))


@given(seeds, sizes, scales, st.booleans())
def test_margin_bounds_against_dense_rows(seed, size, scale, center):
    head = randomised(NormalizedHead(size[0], 4, center=center), seed, scale)
    rows = dense(without_biases(head), size)
    true = (rows[:, None] - rows).norm(dim=2)
    bounds = head.prove_outputs(size).margins(torch.arange(4))
    assert (true <= bounds).all()
    assert (bounds <= true * 1.001 + 1e-9 * rows.norm()).all()


@pytest.mark.parametrize("scale", [1e-40, 1e-20, 1.0, 1e20, 1e37])
def test_head_rows_have_unit_length_at_any_scale(scale):
    layer = randomised(NormalizedLinear(8, 3), 0, scale)
    layer.weight.data[2] = 0
    assert layer.unit_rows().norm(dim=1).tolist() == pytest.approx([1, 1, 0])
    true = norm(dense(without_biases(layer), (8,)))
    assert true <= layer.lipschitz_constant((8,)) <= true * 1.001


@pytest.mark.parametrize("layer", [MaxMin(), PartialAbs(), PartialAbs(1.0)], ids=repr)
def test_activations_have_orthogonal_jacobians(layer):
    matrix = jacobian(layer, torch.randn(6, 2, 3))
    assert torch.equal(matrix @ matrix.T, torch.eye(36, dtype=torch.float64))
    assert layer.lipschitz_constant((6, 2, 3)) == 1


def test_what_the_layers_compute():
    x = torch.tensor([1.0, -5, 3, -7]).view(1, 4, 1, 1)
    assert MaxMin()(x).flatten().tolist() == [3, -5, 1, -7]
    assert PartialAbs()(x).flatten().tolist() == [1, 5, 3, -7]
    assert CenterNorm(4)(x).flatten().tolist() == pytest.approx([4, -4, 20 / 3, -20 / 3])
    assert PixelNorm(0.25)(x).flatten().tolist() == [2, -22, 10, -30]
    assert PixelNorm(0.25).lipschitz_constant((3, 2, 2)) == pytest.approx(4)


@pytest.mark.parametrize("training", [False, True])
def test_shift_moves_a_group_each_way(training):
    x = torch.tensor([[1.0, 2], [3, 4]]).expand(1, 12, 2, 2).contiguous()
    moved = Shift().train(training)(x)[0].flatten(1).tolist()
    assert moved == [[2, 0, 4, 0], [0, 1, 0, 3], [3, 4, 0, 0], [0, 0, 1, 2], *[[1, 2, 3, 4]] * 8]
    x = torch.randn(2, 8, 3, 5)
    rolled = [
        x[:, i : i + 1].roll(step, dim) for i, (step, dim) in enumerate([(-1, 3), (1, 3), (-1, 2), (1, 2)])
    ]
    assert torch.equal(Shift(8, circular=True).train(training)(x), torch.cat([*rolled, x[:, 4:]], 1))


def test_patch_conv_is_a_strided_convolution_that_keeps_ragged_edges():
    layer, x = perturbed(PatchConv(3, 5, 2, bias=True), 1), torch.randn(2, 3, 5, 4)
    torch.testing.assert_close(layer(x), F.conv2d(F.pad(x, (0, 0, 0, 1)), layer.weight, layer.bias, stride=2))


def test_batch_center_uses_the_batch_in_training_and_a_frozen_mean_after():
    layer, x = BatchCenter(3, momentum=1.0), torch.randn(4, 3, 2, 2) + 5
    centred = layer(x)
    assert centred.mean((0, 2, 3)).abs().max() < 1e-5
    torch.testing.assert_close(layer.eval()(x[:1]), centred[:1])


@pytest.mark.parametrize(
    "layer", [Shift(), Shift(6, True), MaxMin(), BatchCenter(12), LiResConv(12)], ids=repr
)
@pytest.mark.parametrize("sides", [(1, 1), (2, 2), (3, 4), (4, 2), (5, 5)])
def test_fused_training_paths_match_the_plain_ones(monkeypatch, layer, sides):
    x, grad = torch.randn(2, 32, 12, *sides)

    def outputs():
        module, probe = copy.deepcopy(layer), x.clone().requires_grad_()
        y = module(probe)
        return y, torch.autograd.grad(y, [probe, *module.parameters()], grad)

    assert fused.applies(x)
    fast = outputs()
    monkeypatch.setattr(fused, "applies", lambda _: False)
    torch.testing.assert_close(fast, outputs(), rtol=1e-4, atol=2e-4)


def test_winograd_serves_training_alone(monkeypatch):
    calls, layer, x = [], LiResConv(4), torch.randn(32, 4, 4, 4)
    monkeypatch.setattr(winograd, "conv3x3", lambda x, _: calls.append(x) or x)
    layer.eval()(x)
    assert not calls
    layer.train()(x)
    assert calls


def test_a_sequence_counts_a_repeated_layer_each_time():
    layer = PatchConv(3, 3)
    layer.weight.data *= 2
    sequence = LipschitzSequential(layer, nn.Dropout(0.9), nn.Sequential(layer, layer))
    assert 8 * (1 - 1e-6) <= sequence.lipschitz_constant((3, 2, 2)) <= 8.001
    assert [bound.name for bound in sequence.layer_bounds((3, 2, 2))] == ["0", "2.0", "2.1"]


@pytest.mark.parametrize(
    "layers",
    [
        (AvgPool(), BatchCenter(4)),
        (NormalizedLinear(4, 2),),
        (CenterNorm(3),),
        (PatchConv(4, 1), BatchCenter(9)),
    ],
    ids=["after-pooling", "before-pooling", "wrong-width", "broadcast"],
)
def test_layers_that_do_not_fit_their_input_are_refused(layers):
    with pytest.raises(CertificationError, match="Cannot certify"):
        LipschitzSequential(*layers).lipschitz_constant((4, 2, 2))


def test_users_can_add_a_layer():
    @provable
    class Sine(LipschitzLayer):
        def forward(self, x):
            return (math.pi * x).sin()

        def prove(self, size):
            return LayerBound(3.15, "derivative", size)

    assert LipschitzSequential(Sine(), Sine()).lipschitz_constant((1, 2, 2)) == pytest.approx(3.15**2)


@pytest.mark.parametrize("sides", [(1, 1), (3, 5)])
def test_a_convolution_as_one_product_is_the_convolution(sides):
    x, weight, bias = torch.randn(2, 4, *sides), torch.randn(4, 4, 3, 3), torch.randn(4)
    expected = torch.nn.functional.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(conv3x3_as_product(x, weight, bias), expected)
