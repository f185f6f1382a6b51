import math
from fractions import Fraction

import mpmath
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import dense, norm

from timm_lipshift.bounds import (
    Enclosure,
    banded,
    certified_radius,
    convolution_method,
    convolution_norm,
    matrix_norm,
    product_up,
    row_distances,
)
from timm_lipshift.bounds.convolution import circular_norm

seeds = st.integers(0, 2**31)
scales = st.sampled_from([1e-38, 1e-20, 1e-3, 1.0, 37.0, 1e20, 1e37])
sides = st.integers(1, 6)


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def dense_conv_norm(kernel, height, width):
    return norm(dense(lambda x: F.conv2d(x, kernel.double(), padding=1), (kernel.shape[1], height, width)))


@given(seeds, sides, sides, scales)
def test_matrix_norm_is_just_above_the_norm_in_high_precision(seed, rows, columns, scale):
    matrix = random(seed, rows, columns) * scale
    with mpmath.workdps(60):
        true = max(mpmath.svd_r(mpmath.matrix(matrix.double().tolist()), compute_uv=False))
        assert true <= matrix_norm(Enclosure.exact(matrix)) <= true * (1 + 1e-8)


def test_a_wrong_eigenvalue_proposal_cannot_lower_a_matrix_norm(monkeypatch):
    matrix = random(0, 20, 30)
    true = norm(matrix.double())
    monkeypatch.setattr(torch.linalg, "eigvalsh", lambda grams: torch.zeros(grams.shape[:2]))
    assert matrix_norm(Enclosure.exact(matrix)) >= true


@given(seeds, st.integers(1, 4), st.integers(1, 4), sides, sides, scales)
def test_convolution_norm_is_within_a_thousandth_of_the_dense_one(
    seed, outputs, inputs, height, width, scale
):
    kernel = random(seed, outputs, inputs, 3, 3) * scale
    true = dense_conv_norm(kernel, height, width)
    assert true <= convolution_norm(Enclosure.exact(kernel), height, width) <= true * 1.001


@pytest.mark.parametrize("proposal", [0.0, 0.3, 5.0])
def test_a_low_lanczos_proposal_costs_neither_soundness_nor_tightness(monkeypatch, proposal):
    monkeypatch.setattr(banded, "_lanczos", lambda *_: proposal)
    kernel = random(1, 5, 5, 3, 3)
    true = dense_conv_norm(kernel, 3, 5)
    assert true <= convolution_norm(Enclosure.exact(kernel), 3, 5) <= true * 1.001


@given(seeds, st.integers(1, 3), sides, sides)
def test_circular_norm_is_that_of_the_larger_circular_convolution(seed, channels, height, width):
    kernel = random(seed, channels, channels, 3, 3).double()
    kernel /= kernel.abs().max()

    def circular(x):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), kernel)

    bound = circular_norm(kernel, height, width)
    assert bound >= dense_conv_norm(kernel, height, width)
    assert bound == pytest.approx(norm(dense(circular, (channels, height + 1, width + 1))), rel=1e-8)


def test_the_maps_own_frequency_grid_would_not_be_a_bound():
    # On a circle of two pixels these taps cancel. With zero padding they do not.
    kernel = torch.tensor([[0.0, 0, 0], [1, 0, -1], [0, 0, 0]]).double().view(1, 1, 3, 3)
    assert circular_norm(kernel, 2, 2) >= dense_conv_norm(kernel, 2, 2) == pytest.approx(1)


@pytest.mark.parametrize(("side", "method"), [(2, "banded"), (16, "banded"), (32, "frequency")])
def test_all_ones_kernel(side, method):
    true = (1 + 2 * math.cos(math.pi / (side + 1))) ** 2
    assert convolution_method(1, side, side) == method
    bound = convolution_norm(Enclosure.exact(torch.ones(1, 1, 3, 3)), side, side)
    assert true <= bound <= (true * 1.001 if method == "banded" else 9 + 1e-6)


@pytest.mark.parametrize("side", [4, 20])
def test_a_kernel_that_power_iteration_from_ones_cannot_see(side):
    kernel = torch.zeros(2, 2, 3, 3)
    kernel[:, :, 1, 1] = torch.eye(2) + 3 * torch.tensor([[1.0, -1], [-1, 1]])
    ones = torch.ones(1, 2, side, side)
    assert torch.equal(F.conv2d(ones, kernel, padding=1), ones)
    assert 7 <= convolution_norm(Enclosure.exact(kernel), side, side) <= 7.007


def test_a_kernel_that_our_own_fixed_start_cannot_see():
    start = banded._start(3)
    hidden = F.normalize(torch.linalg.cross(start, torch.ones(3).double()), dim=0)
    kernel = F.pad((torch.eye(3) + 6 * hidden.outer(hidden))[:, :, None, None], (1, 1, 1, 1))
    assert banded._lanczos(kernel, 1, 1) == pytest.approx(1)
    assert 7 <= convolution_norm(Enclosure.exact(kernel), 1, 1) <= 7.007


def test_zero_weights_have_a_tiny_positive_bound():
    assert 0 < matrix_norm(Enclosure.exact(torch.zeros(3, 4))) < 1e-300
    assert 0 < convolution_norm(Enclosure.exact(torch.zeros(2, 2, 3, 3)), 4, 4) < 1e-300


@given(seeds, st.integers(2, 7), scales)
def test_enclosure_holds_the_rational_result(seed, size, scale):
    a, b, c = random(seed, 3, size) * torch.tensor([[scale], [1.0], [scale]])
    fused = (Enclosure.exact(a) * Enclosure.exact(b) + Enclosure.exact(c)).centred(0)
    sums = [
        Fraction(x) * Fraction(y) + Fraction(z)
        for x, y, z in zip(*(t.tolist() for t in (a, b, c)), strict=True)
    ]
    exact = [(value - sum(sums) / size) * Fraction(size, size - 1) for value in sums]
    squared = sum((Fraction(got) - want) ** 2 for got, want in zip(fused.value.tolist(), exact, strict=True))
    assert squared <= Fraction(fused.error_norm()) ** 2 <= (Fraction(scale) / 10**11) ** 2


@given(seeds, scales)
def test_row_distances_hold_for_rows_that_nearly_agree(seed, scale):
    rows = (random(seed, 1, 40) + 1e-6 * random(seed + 1, 30, 40)) * scale
    bounds = row_distances(Enclosure.exact(rows))
    for i, j in [(0, 1), (5, 29)]:
        squared = sum(
            (Fraction(x) - Fraction(y)) ** 2 for x, y in zip(rows[i].tolist(), rows[j].tolist(), strict=True)
        )
        assert squared <= Fraction(float(bounds[i, j])) ** 2 <= squared * Fraction(1_000_001, 1_000_000)


def test_products_round_up_and_never_vanish():
    assert Fraction(product_up([0.1] * 50)) >= Fraction(0.1) ** 50
    assert product_up([1e-200, 1e-200, 1e200, 1e200]) >= 1


def radius_of(logits, rates=(0.0, 2.0, 0.5), allowance=0.0):
    logits = torch.tensor([logits])
    rates = torch.tensor([rates], dtype=torch.float64)
    return float(certified_radius(logits, torch.tensor([0]), rates, torch.full_like(rates, allowance)))


def test_radius_is_the_nearest_rival_by_rate_and_not_by_logit():
    assert 1 - 1e-12 < radius_of([3.0, 1.0, 2.25]) < 1
    assert radius_of([3.0, 1.0, 2.25], allowance=0.5) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "logits",
    [[1.0, 1.0, 0.0], [math.nan, 0.0, 0.0], [math.inf, 0.0, 0.0], [1.0, 0.0, -math.inf], [0.0, 1.0, 0.0]],
)
def test_ties_and_non_finite_logits_give_radius_zero(logits):
    assert radius_of(logits) == 0


def test_the_allowance_comes_off_the_margin():
    assert radius_of([1.0, 1.0 - 1e-7, 0.0], rates=(0.0, 1e-300, 1.0), allowance=1e-6) == 0


@pytest.mark.parametrize("spread", [1e-9, 1e-5, 1e-3])
def test_a_kernel_near_the_identity_is_bounded_tightly(spread):
    kernel = torch.nn.init.dirac_(torch.empty(12, 12, 3, 3)).double() + spread * random(0, 12, 12, 3, 3)
    true = dense_conv_norm(kernel, 4, 4)
    assert true <= convolution_norm(Enclosure.exact(kernel), 4, 4) <= true * 1.001
