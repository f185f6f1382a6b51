"""ONNX files that take a user's own uint8 images."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from photos import CLASSES, make_model
from reference import small_model
from test_hub_onnx import pass_through

from lipshift_cli import main
from timm_lipshift.audit import ImageMap, Predictor, minimum_norm_l2
from timm_lipshift.errors import CheckFailedError, InputError
from timm_lipshift.hub import export_onnx, onnx_export
from timm_lipshift.models import open_model


def blocky(count, channels, factor):
    coarse = torch.randint(256, (count, channels, 8, 8), dtype=torch.uint8)
    return coarse.repeat_interleave(factor[0], 2).repeat_interleave(factor[1], 3)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    torch.manual_seed(0)
    folder, images = tmp_path_factory.mktemp("onnx"), blocky(300, 3, (2, 3))
    make_model(folder / "model")
    np.savez(data := folder / "set.npz", image=images.numpy(), label=np.arange(300) % 3, classes=CLASSES)
    np.savez(like := folder / "like.npz", image=blocky(300, 3, (2, 3)).numpy())
    assert (
        main(
            [
                "calibrate",
                str(folder / "model"),
                str(data),
                "--like",
                str(like),
                "--threshold",
                ".03",
                "--coverage",
                "50%",
                "--eps",
                ".01",
            ]
        )
        == 0
    )
    assert main(["export", str(folder / "model"), str(folder / "model.onnx"), "--size", "16x24"]) == 0
    return Predictor(folder / "model"), folder / "model.onnx", images[:60]


@pytest.fixture(scope="module")
def first_family(tmp_path_factory):
    """A grey model of measured values, for colour images, that abstains by the original's radius."""
    torch.manual_seed(0)
    model, images = small_model("lipshift", in_chans=1), blocky(60, 3, (2, 1))
    model.stem.filter.damping.abs_()  # as when it is fitted. One that amplifies leaves the radii loose
    model.head.fc.bias.data -= model(torch.rand(100, 1, 8, 8)).mean(0).detach()
    model.value_range = (0.0, 255.0)
    eps = float(np.median([answer.original_radius for answer in Predictor(model)(images)]))
    predictor, file = Predictor(model, eps, original_pixels=True), tmp_path_factory.mktemp("onnx") / "m.onnx"
    export_onnx(predictor, file, size=(16, 8, 3))
    return predictor, file, images


@pytest.fixture(params=["calibrated", "first_family"])
def either(request):
    return request.getfixturevalue(request.param)


def run(file, images):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {"image": images.permute(0, 2, 3, 1).contiguous().numpy()})
    return {
        port.name: torch.from_numpy(out) for port, out in zip(session.get_outputs(), outputs, strict=True)
    }


def test_it_answers_as_the_predictor_and_never_claims_more(either):
    predictor, file, images = either
    images = torch.cat([images, torch.zeros_like(images[:1])])
    found, answers = run(file, images), predictor(images)
    for key in ("label", "abstained", "unfamiliar"):
        assert found[key].tolist() == [getattr(answer, key) for answer in answers]
    for key in ("radius", "original_radius"):
        exact = torch.tensor([getattr(answer, key) for answer in answers], dtype=torch.float64)
        assert (found[key] <= exact).all() and (found[key] > exact - 1e-6).all()
    assert 5 < found["abstained"].sum() < 55 and found["unfamiliar"][-1] == bool(predictor.abstention)


def test_no_attack_on_the_original_gets_inside_its_radius(either):
    predictor, file, images = either
    image_map, before = ImageMap(images.shape[1:], predictor.size), run(file, images)

    class Resizing(torch.nn.Module):
        def forward(self, x):
            planes = image_map.rows.float() @ x @ image_map.columns.T.float()
            return predictor.model(torch.einsum("oc,nchw->nohw", image_map.channels.float(), planes))

    x = images / 255
    change, ratios = minimum_norm_l2(Resizing(), x, before["label"]) - x, []
    for stretch in (0.9, 1, 1.1, 1.5):
        attacked = ((x + stretch * change).clamp(0, 1) * 255).round().byte()
        distance = (attacked.double() - images).flatten(1).norm(dim=1) / 255
        ratios += (before["original_radius"] / distance)[run(file, attacked)["label"] != before["label"]]
    assert len(ratios) > 30 and 0.1 < max(ratios) <= 1


@pytest.fixture(scope="module")
def any_size(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("onnx")
    make_model(folder / "model")
    sizes = ["--size", "4x4x1", "--size", "30x20"]
    assert main(["export", str(folder / "model"), str(folder / "m.onnx"), *sizes, "--eps", "0.03"]) == 0
    return Predictor(folder / "model", 0.03), folder / "m.onnx"


@pytest.mark.parametrize(
    "size", [(1, 4, 4), (3, 8, 8), (1, 8, 8), (3, 37, 101), (1, 480, 640), (3, 1, 1), (1, 5, 90)]
)
def test_one_file_takes_any_size_in_grey_or_colour(any_size, size):
    predictor, file = any_size
    images = torch.randint(256, (6, size[0], 8, 8), dtype=torch.uint8)
    images = torch.nn.functional.interpolate(images, size[1:])
    found, answers = run(file, images), predictor(images)
    assert found["label"].tolist() == [answer.label for answer in answers] and "candidates" not in found
    for key, least in (("radius", 1 - 1e-5), ("original_radius", 0.99)):
        exact = torch.tensor([getattr(answer, key) for answer in answers], dtype=torch.float64)
        assert (found[key] <= exact).all() and (found[key] > least * exact).all()


def test_by_default_it_answers_only_where_both_radii_exceed_eps(any_size):
    found = run(any_size[1], torch.randint(256, (60, 1, 4, 4), dtype=torch.uint8))
    assert found["abstained"].equal(found["original_radius"] <= 0.03)
    assert (found["abstained"] & (found["radius"] > 0.03)).any() and not found["abstained"].all()


@pytest.mark.parametrize("channels", [2, 4])
def test_a_wrong_image_gets_an_error_that_says_what_is_needed(any_size, calibrated, channels):
    images = torch.zeros(1, channels, 16, 24, dtype=torch.uint8)
    with pytest.raises(Exception, match=r"must have 1 \(grey\) or 3 \(RGB\) channels"):
        run(any_size[1], images)
    with pytest.raises(Exception, match=f"Got: {channels} Expected: 3"):
        run(calibrated[1], images)


def test_it_lists_the_predictors_candidates(calibrated):
    predictor, file, images = calibrated
    expected = [[name in answer.candidates for name in CLASSES] for answer in predictor(images)]
    assert run(file, images)["candidates"].tolist() == expected and len(set(map(sum, expected))) > 1


def test_a_rule_for_abstaining_is_never_dropped(calibrated, tmp_path, capsys):
    folder = calibrated[1].parent / "model"
    assert (
        main(["export", str(folder), str(tmp_path / "out.onnx")]) == 2 and "--size" in capsys.readouterr().err
    )
    with pytest.raises(InputError, match="rule for abstaining"):
        export_onnx(open_model(folder), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_the_file_says_what_it_takes(calibrated):
    proto = onnx.load(calibrated[1])
    onnx.checker.check_model(proto, full_check=True)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["original_size"]) == [3, 16, 24] and "[batch, 16, 24, 3]" in metadata["takes"]
    assert json.loads(metadata["coverage"])["coverage"] == 0.5
    assert json.loads(metadata["abstention"])["threshold"] == 0.03


@pytest.mark.parametrize(
    ("output", "operation", "constant", "message"),
    [
        ("radius", "Mul", 1.001, "radii differ"),
        ("original_radius", "Mul", 1 + 1e-9, "original radii differ"),
        ("candidates", "Or", True, "candidates differ"),
        ("abstained", "And", False, "abstentions differ"),
        ("unfamiliar", "And", False, "unfamiliar images differ"),
    ],
)
def test_a_graph_that_disagrees_leaves_no_file(
    calibrated, monkeypatch, tmp_path, output, operation, constant, message
):
    pass_through(graph := onnx.load(calibrated[1]), output, operation, constant)
    monkeypatch.setattr(onnx_export, "build_original_graph", lambda *_: graph)
    with pytest.raises(CheckFailedError, match=message):
        export_onnx(calibrated[0], tmp_path / "out.onnx", size=(16, 24))
    assert not list(tmp_path.iterdir())


def test_bad_input_is_named(calibrated, tmp_path, capsys):
    model, file = small_model("lipshiftv2"), tmp_path / "out.onnx"
    for size, message in [
        ((0, 8), "must be"),
        ("64x64", "must be"),
        ((8, 8, 2), "do not convert"),
        ((70_000, 1), "limit"),
    ]:
        with pytest.raises(InputError, match=message):
            export_onnx(model, file, size=size)
    model.value_range = (0.0, 4095.0)
    with pytest.raises(InputError, match="uint8 cannot hold"):
        export_onnx(model, file, size=(8, 8))
    command = ["export", str(calibrated[1].parent / "model"), str(file), "--eps", "1"]
    assert main(command) == 2 and "takes --size" in capsys.readouterr().err
    assert main([*command, "--size", "8x8"]) == 2 and "stored rule" in capsys.readouterr().err
