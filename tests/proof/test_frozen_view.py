"""A certificate is about one frozen state of the model, whatever other threads and processes do."""

import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from reference import small_model
from torch.utils._python_dispatch import TorchDispatchMode

from timm_lipshift import CertificationError
from timm_lipshift.layers import PixelNorm
from timm_lipshift.proof import cache
from timm_lipshift.proof.arguments import as_pixels
from timm_lipshift.proof.inference import strict_inference
from timm_lipshift.proof.view import View

MATMUL = torch.backends.mkldnn.matmul


@pytest.fixture
def x():
    return torch.rand(4, 3, 8, 8)


@pytest.fixture
def lowered():
    yield lambda: setattr(MATMUL, "fp32_precision", "bf16")
    MATMUL.fp32_precision = "none"


def same(first, second):
    return all(map(torch.equal, first, second))


@contextmanager
def paused(call, owner=F, name="linear"):
    """Hold `call` in another thread, where it first reaches a function."""
    reached, resume, function = threading.Event(), threading.Event(), getattr(owner, name)

    def pausing(*args, **kwargs):
        if not reached.is_set():
            reached.set()
            resume.wait()
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, pausing)
        future = pool.submit(call)
        try:
            assert reached.wait(60)
            yield future
        finally:
            resume.set()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("where", [(F, "linear"), (torch.linalg, "cholesky_ex")], ids=["running", "proving"])
def test_training_in_another_thread_does_not_reach_the_certificate(model, x, exact, where):
    expected = deepcopy(model).certify(x, exact=exact)
    with paused(lambda: model.certify(x, exact=exact), *where) as result:
        model.train()(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
    assert same(result.result(), expected) and model.training
    assert same(model.certify(x, exact=exact), deepcopy(model).certify(x, exact=exact))


def test_a_step_while_the_weights_are_copied_does_not_mix_two_models(model, x):
    with paused(lambda: model.certify(x), cache, "require_provable") as result:
        model.stem.pixels.std *= 2
        for weight in model.parameters():
            weight.data *= 1.5
    assert same(result.result(), deepcopy(model).certify(x))


def test_weights_that_never_hold_still_get_a_warning(model, x, monkeypatch):
    monkeypatch.setattr(cache, "require_provable", lambda *_: model.head.fc.bias.data.add_(1))
    with pytest.warns(UserWarning, match="kept changing"):
        model.certify(x)


def test_precision_that_is_lowered_meanwhile_is_refused_and_left_as_chosen(model, x, lowered):
    expected = model.certify(x)
    with paused(lambda: model.certify(x, exact=False)) as result:
        lowered()
    with pytest.raises(CertificationError, match="another thread lowered"):
        result.result()
    assert MATMUL.fp32_precision == "bf16"
    with paused(lambda: model.certify(x)) as result:
        lowered()
    assert same(result.result(), expected)


def test_a_later_call_that_raises_the_precision_again_does_not_hide_the_lapse(model, x, lowered):
    expected = model.certify(x, exact=False)
    with paused(lambda: model.certify(x, exact=False)) as result:
        lowered()
        assert same(model.certify(x, exact=False), expected)
    with pytest.raises(CertificationError, match="another thread lowered"):
        result.result()
    assert MATMUL.fp32_precision == "bf16" and same(model.certify(x, exact=False), expected)


def test_calls_do_not_wait_for_each_other_and_the_last_restores_the_flags(model, x, lowered):
    expected = model.certify(x)
    lowered()
    with paused(lambda: model.certify(x)) as result:
        assert same(deepcopy(model).certify(x), expected) and same(model.certify(x), expected)
        assert MATMUL.fp32_precision == "ieee"
    assert same(result.result(), expected) and MATMUL.fp32_precision == "bf16"


def test_strict_inference_lasts_until_its_last_user_leaves(model):
    first, second = (strict_inference(model.train(), torch.device("cpu")) for _ in range(2))
    with torch.enable_grad():
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert not any(part.training for part in model.modules())
            assert not any(weight.requires_grad for weight in model.parameters())
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_worker_that_is_forked_during_a_call_can_certify(x, lowered):
    model = small_model("lipshiftv2")
    expected = model.certify(x)

    def work():
        torch.set_num_threads(1)  # as a DataLoader's workers do
        torch.testing.assert_close(model.certify(x), expected)
        assert MATMUL.fp32_precision == "bf16"

    lowered()
    with paused(lambda: model.certify(x)):
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_values_that_change_places_are_noticed(x):
    model = small_model("lipshift")
    norm, before = model.stem.embed.norm, model.certify(x)
    weight, bias = norm.weight, norm.bias
    del norm.weight, norm.bias
    norm.bias, norm.weight = weight, bias  # the same values in the same order, under each other's names
    assert same(model.certify(x), deepcopy(model).certify(x)) and not same(model.certify(x), before)


def test_an_attribute_given_to_a_built_in_class_is_noticed(model, monkeypatch):
    bound, std = model.lipschitz_constant(), model.stem.pixels.std
    del model.stem.pixels.std
    for factor in (1, 2):
        monkeypatch.setattr(PixelNorm, "std", std / factor, raising=False)
        assert model.lipschitz_constant() == pytest.approx(factor * bound)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_one_bit_of_a_large_weight_is_noticed(layout):
    model = small_model("lipshift", embed_dim=24).to(memory_format=layout)
    view = model.frozen_view()
    assert model.frozen_view() is view
    model.stages[1][1].conv.weight.data.view(torch.int32)[-1, -1, -1, -1] ^= 1
    assert model.frozen_view() is not view


@pytest.mark.parametrize("sides", [(8, 8), (5, 12), (1, 1)])
@pytest.mark.parametrize("divisions", [4, 8, 20])
def test_the_view_computes_the_models_own_logits(sides, divisions):
    model, x = small_model("lipshiftv2", shift_divisions=divisions), torch.rand(3, 3, *sides)
    for view in (model.frozen_view(), View(model.frozen_view().parts)):  # with short cuts, and without
        for context in (torch.enable_grad, torch.no_grad):  # without gradients, stand-ins write in place
            with context():
                assert torch.equal(view.certifier((3, *sides)).run(x)[0], model(x))


def test_the_cache_does_not_keep_a_model_alive(x):
    model = small_model("lipshift")
    model.certify(x)
    alive = weakref.ref(model), weakref.ref(model.frozen_view().parts[1][1])
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.uint8, torch.float64), (torch.float32, torch.float64), (torch.float64, torch.float32)],
)
def test_pixels_never_change_device_and_type_in_one_step(source, target):
    steps = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default:
                steps.append((result.device != args[0].device, result.dtype != args[0].dtype))
            return result

    x, like = torch.zeros(1, 3, 2, 2, dtype=source), torch.empty(0, dtype=target, device="meta")
    with Watching():
        as_pixels(x, like)
    move, cast = (True, False), (False, True)
    assert steps == ([cast, move] if source == torch.float64 else [move, cast])
