"""The C kernel computes what the layers do."""

import signal
from copy import deepcopy
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from tiny_runs import CALM, assert_same_bits, before_step, in_processes, losses, results, tiny

from lipshift_cli import main
from timm_lipshift.models.compact import CompactLipShiFT
from timm_lipshift.training import kernel
from timm_lipshift.training.kernel import product
from timm_lipshift.training.loop import Trainer

PRECISIONS = {
    torch.float32: "runtime.precision=fp32",
    torch.bfloat16: "runtime.precision=bf16",
    torch.int16: "runtime.precision=auto",
}


@pytest.fixture(params=PRECISIONS, ids=str)
def dtype(request):
    if not kernel.is_available(request.param):
        pytest.skip(f"needs vector instructions for {request.param}, and a C compiler")
    return request.param


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("activation", [None, "abs", "maxmin"])
@pytest.mark.parametrize(
    ("images", "positions", "channels", "rows", "terms", "outputs"),
    [(1, 1, 2, 1, 1, 1), (70, 9, 38, 9, 38, 17), (5, 300, 6, 301, 5, 48), (300, 4, 34, 1, 131, 65)],
)
def test_a_product_is_exact_on_small_whole_numbers(
    threads, dtype, activation, images, positions, channels, rows, terms, outputs
):
    def whole(*shape, most=2):
        return torch.randint(-most, most + 1, shape).float()

    stored = product.stored_as(dtype)
    sources = torch.arange(rows * terms).roll(3).view(rows, terms)
    sources[(sources >= positions * channels) | (sources % 50 == 49)] = -1
    # Quarters keep every comparison from a tie, where the gradient is a matter of choice.
    offset = whole(channels) + torch.where(torch.arange(channels) < channels // 2, 0.25, 0.5)
    given = whole(images, positions, channels), offset, whole(outputs, terms, most=1)
    grad, mean_grad = whole(images, rows, outputs, most=1), whole(terms) * images * rows

    def plain(x, offset, matrix):
        if activation:
            first, second = (x + offset).chunk(2, 2)
            halves = (first.abs(), second) if activation == "abs" else (first.max(second), first.min(second))
            x = torch.cat(halves, 2)
        gathered = F.pad(x.flatten(1), (0, 1))[:, sources]
        return (gathered @ matrix.T).to(stored), gathered.mean((0, 1))

    def fused(x, offset, matrix):
        planned = product.Product(sources, positions, channels, channels // 2, activation == "maxmin", dtype)
        return planned(x.to(stored), offset if activation else None, matrix)

    found = []
    for function in (plain, fused):
        leaves = [tensor.clone().requires_grad_() for tensor in given]
        out = function(*leaves)
        torch.autograd.backward(out, (grad.to(stored), mean_grad))
        found.append([*out, *(leaf.grad for leaf in leaves)])
    if dtype != torch.int16:
        torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=1e-6)
    for exact, rounded in zip(*found, strict=True):  # int16 rounds even whole numbers
        assert exact is rounded is None or (rounded - exact).abs().max() <= 2e-3 * exact.abs().max() + 1e-2


@pytest.mark.parametrize("value", [0.0, 1e-12, 3.0, 1e12, torch.nan, torch.inf])
def test_int16_cannot_overflow_or_hide_a_nan(value):
    if not kernel.is_available(torch.int16):
        pytest.skip("needs AVX2, and a C compiler")
    # Equal entries make every sum as large as the rows' lengths allow.
    planned = product.Product(torch.arange(400 * 70).view(400, 70), 400, 70, 0, False, torch.int16)
    x, matrix = torch.full((2, 400, 70), value), torch.ones(3, 70, requires_grad=True)
    out, _ = planned(x, None, matrix)
    out.sum().backward()
    for found, terms in ((out, 70), (matrix.grad, 800)):
        expected = torch.full_like(found, terms * value if value < torch.inf else torch.nan)
        torch.testing.assert_close(found, expected, atol=0, rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize(
    "build",
    [
        partial(timm.create_model, "lipshiftv2_pico", widths=[7, 33], depths=[2, 1], shift_divisions=4),
        partial(timm.create_model, "lipshiftv2_pico", widths=[40, 8], depths=[1, 0], activation="maxmin"),
        partial(CompactLipShiFT, (18, 38), (2, 2)),
    ],
)
def test_a_whole_pass_matches_the_layers(build, dtype):
    model, x = build(img_size=(13, 9)), torch.rand(64, 3, 13, 9)
    plain = deepcopy(model)
    features, expected = kernel.fused_features(model, dtype)(x), plain.forward_features(x)
    torch.autograd.backward([(features**3).sum(), (expected**3).sum()])
    rounding = 0.01 if dtype == torch.float32 else 1
    torch.testing.assert_close(features, expected, atol=0.02 * rounding, rtol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=1e-3, rtol=0)
    grads = [
        torch.cat([weight.grad.flatten() for weight in one.stages.parameters()]) for one in (model, plain)
    ]
    assert (grads[0] - grads[1]).norm() < 0.15 * rounding * grads[1].norm()  # rounding flips a few signs


def test_other_models_and_sizes_are_declined(dtype):
    assert kernel.fused_features(timm.create_model("lipshift_t", embed_dim=12, depths=(1, 1)), dtype) is None
    with pytest.raises(ValueError, match="planned for"):
        kernel.fused_features(CompactLipShiFT((16,), (1,)), dtype)(torch.rand(2, 3, 8, 8))


def test_a_run_uses_it_resumes_exactly_and_learns_as_without(tmp_path, monkeypatch, dtype):
    assert main(tiny(tmp_path / "whole", PRECISIONS[dtype], CALM)) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(1, partial(signal.raise_signal, signal.SIGINT)))
        assert main(tiny(tmp_path / "cut", PRECISIONS[dtype], CALM)) == 130
    assert main(tiny(tmp_path / "cut", PRECISIONS[dtype], CALM, "--resume")) == 0
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")

    assert main(tiny(tmp_path / "eager", PRECISIONS[dtype], CALM, "runtime.kernel=false")) == 0
    assert in_processes([tiny(tmp_path / "two", PRECISIONS[dtype], CALM)] * 2, tmp_path)[0] == [0, 0]
    for name, used in (("whole", True), ("eager", False), ("two", True)):
        assert results(tmp_path / name)["runtime"]["kernel"] == used
        in_int16 = used and dtype == torch.int16 and kernel.fixed_point_pays()
        assert results(tmp_path / name)["runtime"]["fixed_point"] == in_int16
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "whole"), rel=5e-3)


def test_without_a_compiler_a_run_goes_on_eagerly(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setattr(product, "_library", product._library.__wrapped__)
    assert main(tiny(tmp_path / "out", PRECISIONS[dtype], "max_steps=1")) == 0
    assert results(tmp_path / "out")["runtime"]["kernel"] is False
