"""What only a real GPU can show. Run it with `pytest -m cuda`."""

import copy

import pytest
import timm
import torch
from reference import small_model
from tiny_runs import FAMILIES, assert_same_bits, before_step, losses, results, tiny
from torch.utils._python_dispatch import TorchDispatchMode

from lipshift_cli import main
from timm_lipshift import certifiable
from timm_lipshift.data import Batches, load_splits
from timm_lipshift.training import OrthogonalAdamW, load_config
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.run import prepare

pytestmark = pytest.mark.cuda

AUGMENTED = ["data.jitter=0.1", "data.erase=2", "data.cutmix=0.3", "data.mixup=0.2", "data.mild_finish=0.4"]
LONGER = ["batch_size=120", *AUGMENTED]


@pytest.fixture(params=["allow_tf32", "matmul_precision", "fp32_precision"])
def tf32(request):
    """Each of the ways to ask for it."""
    if request.param == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    elif request.param == "matmul_precision":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.backends.fp32_precision = "tf32"
    assert rounds_coarsely()
    yield
    still_on = rounds_coarsely()
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "none"
    assert still_on


def rounds_coarsely():
    x = torch.full((256, 256), 1 + 2.0**-20, device="cuda")
    return not (x @ torch.eye(256, device="cuda") == x).all()


@pytest.mark.parametrize("name", ["lipshiftv2_nano.cifar10", "lipshift_t_light.cifar10", "dense"])
@pytest.mark.parametrize("path", [None, False])
def test_certificates_agree_with_the_exact_path_under_tf32(name, path, tf32):
    dense = name == "dense"
    model = small_model("lipshift", embed_dim=48) if dense else timm.create_model(name, pretrained=True)
    x = torch.nn.functional.interpolate(torch.rand(64, 3, 4, 4), model.img_size, mode="bilinear")
    exact, on_cpu = model.certify(x, exact=True), model.certify(x, exact=path)
    found = copy.deepcopy(model).cuda().certify(x.cuda(), exact=path)
    assert found.radius.is_cuda and (found.radius > 0).sum() > 32
    assert (found.radius.cpu() <= exact.radius).all()
    assert torch.equal(found.label.cpu()[found.radius.cpu() > 0], exact.label[found.radius.cpu() > 0])
    torch.testing.assert_close(
        found.radius.cpu(), on_cpu.radius, atol=1e-10 if path is None else 2e-5, rtol=0
    )


@pytest.mark.parametrize("wrapped", [False, True])
def test_intervals_and_ranks_agree_with_the_cpus(wrapped):
    model, x, labels = small_model("lipshiftv2"), torch.rand(8, 3, 8, 8), torch.arange(8) % 4
    if wrapped:
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8), torch.nn.Flatten(), torch.nn.LogSoftmax(1))
        model = certifiable(net, (3, 8, 8))
    expected = *model.output_bounds(x), model.rivals(x, labels), model.certify(x).possible
    model, x, labels = model.cuda(), x.cuda(), labels.cuda()
    found = *model.output_bounds(x), model.rivals(x, labels), model.certify(x).possible
    assert all(part.is_cuda for part in found)
    torch.testing.assert_close(found, expected, check_device=False)


def test_a_plain_pass_in_eval_mode_is_true_float32():
    model, x = small_model("lipshift", embed_dim=48), torch.rand(64, 3, 8, 8)
    expected = copy.deepcopy(model).double()(x.double())
    assert (model.cuda()(x.cuda()).cpu() - expected).abs().max() < 2e-5 * expected.abs().max()
    assert torch.backends.cudnn.enabled


class Recorded(TorchDispatchMode):
    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.append(operation.name())
        return operation(*arguments, **(options or {}))


def test_certify_convolves_whole_batches_and_skips_inactive_blocks():
    model, x, products = small_model("lipshift").cuda(), torch.rand(500, 3, 8, 8, device="cuda"), []
    for _ in range(2):
        model.certify(x)
        with Recorded() as recorded:
            model.certify(x)
        assert not any("conv" in name for name in recorded.names)
        products.append(sum("mm" in name for name in recorded.names))
        model.stages[0][1].scale.data.zero_()
    assert products[1] == products[0] - 1


def test_the_retraction_ignores_tf32(tf32):
    weight = torch.nn.Parameter(torch.nn.init.orthogonal_(torch.empty(256, 256)).cuda())
    weight.grad = torch.randn_like(weight)
    OrthogonalAdamW([{"params": [weight], "orthogonal": True}], lr=1e-4).step()
    assert (torch.linalg.svdvals(weight.detach().cpu().double()) - 1).abs().max() < 1e-5


def test_batches_are_the_cpus():
    images = load_splits("digits").train
    settings = {"batch_size": 64, "seed": 1, "crop_padding": 1, "jitter": 0.2, "erase": 2, "cutmix": 0.5}
    here, there = (Batches(images, device=device, **settings).batch(3) for device in ("cpu", "cuda"))
    torch.testing.assert_close(here, there, check_device=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_and_resuming_change_no_bit(tmp_path, monkeypatch, family):
    def run(name, *more):
        return main(tiny(tmp_path / name, *LONGER, "runtime.deterministic=true", *more, family=family))

    def interrupt():
        raise KeyboardInterrupt

    assert run("graph") == 0 and run("eager", "runtime.graph=false") == 0
    assert results(tmp_path / "graph")["runtime"]["graph"]
    assert not results(tmp_path / "eager")["runtime"]["graph"]
    assert_same_bits(tmp_path / "graph", tmp_path / "eager")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(17, interrupt))
        assert run("cut") == 130
    assert run("cut", "--resume") == 0
    assert_same_bits(tmp_path / "graph", tmp_path / "cut")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["runtime.precision=bf16", "runtime.precision=fp16", "runtime.compile=true"])
def test_each_way_learns_what_the_cpu_does(tmp_path, monkeypatch, capsys, family, way):
    settings = [*LONGER, "model.drop_rate=0", "model.drop_path_rate=0", "optimizer.average_decay=0.5"]
    assert main(tiny(tmp_path / "gpu", *settings, way, family=family)) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().err
    assert results(tmp_path / "gpu")["runtime"]["compile"] == ("compile" in way)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert main(tiny(tmp_path / "cpu", *settings, "runtime.kernel=false", family=family)) == 0
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.1)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        ("lipshift_cpu", ["model.embed_dim=12", "model.depths=[2,1]"]),
        ("lipshift_compact", []),
        ("lipshiftv2_pico", []),
    ],
)
def test_no_step_waits_for_the_device(tmp_path, recipe, shape, graph):
    settings = ["data.source=digits", "optimizer.average_decay=0.9", f"runtime.graph={graph}", *AUGMENTED]
    trainer = prepare(load_config(recipe, [*settings, *shape]), tmp_path)
    for step in range(3):
        trainer.step(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_a_step_that_cannot_be_captured_goes_on_eagerly(tmp_path, monkeypatch, capsys):
    settings, update = [*LONGER, "runtime.deterministic=true"], Trainer._update_eagerly
    assert main(tiny(tmp_path / "eager", *settings, "runtime.graph=false")) == 0

    def waiting(*arguments):
        loss = update(*arguments)
        return loss + 0 * loss.item()

    monkeypatch.setattr(Trainer, "_update_eagerly", waiting)
    assert main(tiny(tmp_path / "fallen", *settings)) == 0 and "no CUDA graph" in capsys.readouterr().err
    assert_same_bits(tmp_path / "eager", tmp_path / "fallen")
