"""The float32 allowance is not proven, so these try to exceed it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import SMALL, ideal_radius, in_float64, small_model

from timm_lipshift import CertificationError
from timm_lipshift.layers import AvgPool, CenterNorm, ChannelCenter, LiResConv, NormalizedLinear, PatchConv

families = st.sampled_from(list(SMALL))
seeds = st.integers(0, 2**31)


@settings(max_examples=60)
@given(families, seeds, st.lists(st.sampled_from([1e-30, 1e-20, 1e-6, 1e4, 1e20]), min_size=1, max_size=4))
def test_radii_never_exceed_float64s_whatever_the_scales(family, seed, scales):
    torch.manual_seed(seed)
    model, x = small_model(family), torch.rand(8, 3, 8, 8)
    tensors = list(model.state_dict().values())
    for scale, index in zip(scales, torch.randperm(len(tensors)), strict=False):
        tensors[index].mul_(scale)
    for exact in (None, False):
        label, radius, _ = model.certify(x, exact=exact)
        assert (radius <= ideal_radius(model, x, label).clamp_min(0)).all()


@pytest.mark.parametrize("size", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("where", ["stem.embed.conv.bias", "stem.embed.conv.weight", "stages.0.1.conv.bias"])
def test_the_allowance_covers_large_terms_that_cancel(where, size):
    """CenterNorm removes what all channels share from the logits, but not from the rounding."""
    model, x = small_model("lipshift", 0), torch.rand(200, 3, 8, 8)
    model.get_parameter(where).data += size
    for exact in (None, False):
        label, radius, _ = model.certify(x, exact=exact)
        assert (radius <= ideal_radius(model, x, label).clamp_min(0)).all()


WEIGHTS = {
    "random": lambda weight: weight.normal_(),
    "ones": lambda weight: weight.fill_(1),
    "positive": lambda weight: weight.uniform_(),
    "one-large": lambda weight: weight.fill_(2**-12).flatten(1)[:, 0].fill_(1),
}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    "layer",
    [PatchConv(256, 256), PatchConv(96, 96, 2), PatchConv(3, 8, 2), LiResConv(96), NormalizedLinear(256, 8)],
    ids=repr,
)
def test_the_error_of_long_sums_stays_within_the_model(layer, weights):
    """Equal terms all round the same way. Only large batches reach the kernels that sum them in turn."""
    WEIGHTS[weights](layer.weight.data)
    channels = layer.weight.shape[1]
    size = (channels, 2, 2)[: layer.input_ranks[0]]
    constant = torch.rand(64, *[1] * len(size)).expand(64, *size)
    like_a_row = layer.weight.data.flatten(1)[0, :channels].view(-1, *[1] * (len(size) - 1)).expand(8, *size)
    assert_within_model(layer, torch.cat([constant, like_a_row, torch.randn(8, *size)]))


@pytest.mark.parametrize("layer", [CenterNorm(768), AvgPool()], ids=repr)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_error_of_means_stays_within_the_model(layer, layout):
    assert_within_model(layer, torch.rand(32, 1, 1, 1).expand(32, 768, 8, 8).contiguous(memory_format=layout))


@pytest.mark.parametrize("channels", [12, 15, 16, 17, 32, 128])
def test_the_error_of_centring_equal_channels_stays_within_the_model(channels):
    assert_within_model(ChannelCenter(), (1 + torch.rand(300, 1, 1, 1)).repeat(1, channels, 4, 8))


def assert_within_model(layer, x):
    rounding = layer.prove(tuple(x.shape[1:])).rounding
    error = (layer.eval()(x) - in_float64(layer)(x.double())).flatten(1).norm(dim=1)
    assert (error <= rounding.slope * x.flatten(1).norm(dim=1) + rounding.floor).all()


def test_a_running_sum_that_swallows_its_terms_gives_no_false_radius():
    shape = {"widths": (256,), "depths": (1,), "patch_size": 1, "shift_divisions": 512}
    model, small = small_model("lipshiftv2", 0, in_chans=1, num_classes=2, **shape), 2.0**-12
    (first, second), row = model.stages[0], torch.tensor([1.0, *[small] * 255])
    first.conv.weight.data.zero_()[0] = small
    first.center.bias.data = row.clone()
    second.conv.weight.data.zero_()[0, :, 0, 0] = row
    model.head.fc.weight.data.zero_()[:, 0] = torch.tensor([1.0, -1])
    model.head.fc.bias.data = torch.tensor([-1.0, 1]) * (1 + 200 * 2.0**-24)
    x = torch.linspace(0.49, 0.51, 21).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    for exact in (None, False):
        label, radius, _ = model.certify(x, exact=exact)
        assert (radius <= ideal_radius(model, x, label).clamp_min(0)).all()


def test_a_radius_ends_before_a_perturbed_copy_could_overflow():
    model = small_model("lipshiftv2", 0, widths=(12,), depths=(3,), img_size=4)
    for unit, scale in zip(model.stages[0], [1e21, 1e21, 1e-21, 1e-21], strict=True):
        unit.conv.weight.data *= scale
    model.head.fc.bias.data[3] = 1
    grey, nudged = torch.full((2, 1, 3, 4, 4), 0.5)
    nudged[0, 0, 0, 0] += 2 / 255
    assert model(grey).isfinite().all() and model(nudged).isnan().any()
    assert all(model.certify(grey, exact=exact).radius < 2 / 255 for exact in (None, False))


def test_a_subnormal_gain_rounds_coarsely():
    layer = CenterNorm(12)
    layer.weight.data.fill_(6 * 2.0**-149)
    assert_within_model(layer, 1e15 * torch.randn(4, 12, 2, 2))


def test_flushing_subnormals_is_refused(model):
    model.lipschitz_constant()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        with pytest.raises(CertificationError, match="set_flush_denormal"):
            model.lipschitz_constant()
    finally:
        torch.set_flush_denormal(False)


WORKERS_STARTED_FLUSHING = """
import torch
torch.set_num_threads(2)
torch.set_flush_denormal(True)
torch.ones(1 << 20).mul(2)
torch.set_flush_denormal(False)
from timm_lipshift import CertificationError
from timm_lipshift.layers import PatchConv
layer = PatchConv(256, 256)
layer.weight.data.zero_()[-1, 0] = 1e-39
try:
    print(layer.lipschitz_constant((256, 1, 1)))
except CertificationError:
    print("inf")
"""


def test_worker_threads_that_still_flush_cannot_hide_a_weight():
    result = subprocess.run([sys.executable, "-c", WORKERS_STARTED_FLUSHING], capture_output=True, check=True)
    assert float(result.stdout) > 0.99e-39


def test_pooling_a_flat_map_by_a_running_sum_stays_within_the_allowance():
    rounding, levels = AvgPool().prove((1, 64, 64)).rounding, np.arange(1, 256, dtype="f4") / 255
    means = np.repeat(levels[:, None], 64 * 64, 1).cumsum(1, dtype="f4")[:, -1] / (64 * 64)
    assert (abs(means - levels) <= rounding.slope * 64 * levels).all()
