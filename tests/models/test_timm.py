"""What timm users rely on. `make test-timm` runs timm's own suite as well."""

import json
import subprocess
import sys

import pytest
import timm
import torch
from PIL import Image
from reference import SMALL, small_model

from timm_lipshift import InputError, LipShiFT, LipShiFTv2
from timm_lipshift.hub import export_model, load_model
from timm_lipshift.layers import MaxMin


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("lipshift_t_light", 20_991_274),
        ("lipshift_49m", 49_221_034),
        ("lipshift_t", 60_518_698),
        ("lipshift_s", 109_351_210),
        ("lipshift_b", 194_339_210),
    ],
)
def test_the_papers_parameter_counts(name, count):
    assert sum(weight.numel() for weight in timm.create_model(name, device="meta").parameters()) == count


def test_maps_are_not_padded():
    model = timm.create_model("lipshift_t_light", features_only=True, device="meta")
    assert [level.shape[-1] for level in model(torch.empty(1, 3, 32, 32, device="meta"))] == [16, 8, 4, 2]


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize(
    ("channels", "sides", "classes"), [(1, (28, 28), 2), (3, (64, 64), 200), (3, (17, 40), 3)]
)
def test_shapes_and_that_every_pixel_counts(family, channels, sides, classes):
    model = small_model(family, in_chans=channels, img_size=sides, num_classes=classes)
    x = torch.rand(2, channels, *sides, requires_grad=True)
    logits = model(x)
    assert logits.shape == (2, classes) and model.margin_lipschitz().shape == (classes, classes)
    assert (torch.autograd.grad(logits[:, 0].sum(), x)[0] != 0).all()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("lipshift_t", {"num_classes": -1}, "num_classes"),
        ("lipshift_t", {"global_pool": "max"}, "global_pool"),
        ("lipshift_t", {"embed_dim": 13}, "even"),
        ("lipshift_t", {"depths": (1, -1)}, "depths"),
        ("lipshift_t", {"drop_rate": 1.0}, "drop_rate"),
        ("lipshift_t", {"img_size": (3, 32, 32)}, "img_size"),
        ("lipshiftv2_small", {"pretrained": True}, "lipshift train --config lipshiftv2_small"),
        ("lipshift_s", {"pretrained": True, "pretrained_cfg": {"num_classes": 10}}, "No pretrained weights"),
        ("lipshiftv2_pico", {"depths": (1, 1)}, "one number a stage"),
        ("lipshiftv2_pico", {"drop_path_rate": 0.1}, "residual"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        timm.create_model(name, device="meta", **arguments)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_torchscript_and_fx(model):
    x = torch.rand(2, 3, 8, 8)
    if hasattr(torch.jit, "script"):  # PyTorch 2.16 has no TorchScript
        torch.testing.assert_close(torch.jit.script(model)(x), model(x))
    torch.testing.assert_close(
        timm.models.create_feature_extractor(model, {"head": "logits"})(x)["logits"], model(x)
    )


def test_gradient_checkpointing_gives_the_same_gradients(model):
    x, results = torch.rand(4, 3, 8, 8), []
    start = {key: value.clone() for key, value in model.state_dict().items()}
    for enable in (False, True):
        model.load_state_dict(start)
        model.train().set_grad_checkpointing(enable)
        torch.manual_seed(0)
        results.append(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


def test_a_pruned_model_takes_a_new_head_and_certifies(model):
    model.prune_intermediate_layers([0])
    model.reset_classifier(3, "avg")
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(model.certify(x).label, model(x).argmax(1))


@pytest.mark.parametrize("family", SMALL)
def test_an_export_loads_with_the_same_certificates_names_and_pixels(family, tmp_path):
    model, names = small_model(family, in_chans=1, img_size=(6, 10)), ['<b>&"', "ü", "c", "d"]
    export_model(model.to(memory_format=torch.channels_last), tmp_path, names)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    loaded, pixels = load_model(tmp_path), torch.randint(256, (1, 6, 10), dtype=torch.uint8)
    assert loaded.lipschitz_constant() == pytest.approx(model.lipschitz_constant(), rel=1e-12)
    torch.testing.assert_close(loaded.certify(pixels), model.certify(pixels), atol=1e-6, rtol=0)
    assert loaded.pretrained_cfg["label_names"] == names
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    assert torch.equal(transform(Image.fromarray(pixels[0].numpy())), pixels / 255)


def test_an_export_from_a_later_release_is_refused(model, tmp_path):
    export_model(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_args"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="upgrade"):
        load_model(tmp_path)


def test_importing_the_package_loads_nothing_that_only_training_needs():
    code = "import sys, timm_lipshift; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("timm_lipshift.")}
    assert parts == {"utils", "errors", "bounds", "proof", "layers", "shortcuts", "models", "networks"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lipshift_t", SMALL["lipshift"][1]),
        ("lipshiftv2_pico", {"features_only": True}),
        ("lipshiftv2_nano.cifar10_v1", {"pretrained": True}),
    ],
)
def test_timms_transform_fits_a_changed_input(name, options):
    model = timm.create_model(name, in_chans=1, img_size=(20, 45), **options).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = transform(Image.new("L", (64, 64), 51))
    assert torch.equal(x, torch.full((1, 20, 45), 0.2))
    if "features_only" not in options:
        assert model.forward_features(x[None]).shape[2:] == model.pretrained_cfg["pool_size"]
    assert timm.get_pretrained_cfg_value(name, "input_size") == (3, 32, 32)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        (LipShiFT, {"embed_dim": 12, "depths": (2, 1), "shift_divisions": 6}),
        (LipShiFTv2, {"widths": (16, 24), "depths": (1, 1), "patch_size": 3, "activation": "maxmin"}),
    ],
)
def test_a_model_built_by_hand_exports(tmp_path, family, shape):
    model, x = family(in_chans=1, num_classes=3, img_size=(6, 10), **shape).eval(), torch.rand(2, 1, 6, 10)
    export_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.img_size == (6, 10) and not hasattr(model, "pretrained_cfg")
    torch.testing.assert_close(loaded(x), model(x))


def test_what_would_load_as_another_network_is_not_exported(tmp_path):
    class Mine(LipShiFTv2):
        pass

    model = small_model("lipshiftv2")
    export_model(model, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.stages[0][1].act = MaxMin()
    for changed, message in [(model, "stages.0.1.act"), (Mine(device="meta"), "cannot build a Mine")]:
        with pytest.raises(InputError, match=message):
            export_model(changed, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
