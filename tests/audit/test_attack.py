"""`lipshift attack`, with the real AutoAttack on a budget of few steps."""

import json
import sys

import numpy as np
import pyautoattack
import pytest
import timm
import torch
from photos import CLASSES, make_model, make_photos
from safetensors.torch import load_file
from timm.models._hub import save_for_hf
from torch import nn
from torch.overrides import TorchFunctionMode

from lipshift_cli import main
from timm_lipshift import certifiable
from timm_lipshift.audit import Baseline, Inputs, attack, autoattack_l2, minimum_norm_l2, pgd_l2
from timm_lipshift.hub import load_model
from timm_lipshift.layers import conv
from timm_lipshift.proof.devices import converted
from timm_lipshift.utils.device import best_device


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    class Brief(pyautoattack.AutoAttack):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            assert (self.version, self.norm, self.square.n_queries) == ("standard", "L2", 5000)
            self.square.n_queries = self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = 5

    monkeypatch.setattr(pyautoattack, "AutoAttack", Brief)
    monkeypatch.chdir(tmp_path)
    model = make_model(tmp_path / "model")
    make_photos(tmp_path / "photos", model)
    return model


def figures(capsys, *arguments, status=0):
    assert main(["attack", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("classes", [2, 3, 4, 12])
def test_any_number_of_classes(tmp_path, capsys, classes):
    model = make_model(tmp_path / "other", [str(index) for index in range(classes)])
    images = torch.randint(256, (30, 3, 8, 8), dtype=torch.uint8)
    label, radius, _ = model.certify(images)
    np.savez("set.npz", image=images.permute(0, 2, 3, 1).numpy(), label=label.numpy())
    found = figures(capsys, "other", "set.npz", "--eps", str(float(radius.quantile(0.8))))
    assert 0 < found["vra"] <= found["robust"] < found["clean"] == 1
    assert found["broken_certificates"] == 0 and ("apgd-t" in found["attacks"]) == (classes >= 4)
    assert all(row["radius"] <= row["upper_limit"] for row in found["results"])
    assert 0.2 < found["tightness"]["median"] < 1


def test_the_alarm_rings_for_a_bound_that_is_too_small(model, monkeypatch, tmp_path, capsys):
    honest = conv.matrix_norm
    monkeypatch.setattr(conv, "matrix_norm", lambda matrix: honest(matrix) / 2)
    found = figures(capsys, "model", "photos", status=1)
    broken = [row for row in found["results"] if row["broken"]]
    assert len(broken) == found["broken_certificates"] > 0 and found["robust"] < found["vra"]
    saved = load_file(broken[0]["broken"])
    assert (saved["adversarial"] - saved["image"]).norm() < broken[0]["radius"]
    assert model(saved["adversarial"][None]).argmax() != model(saved["image"][None]).argmax()


def test_an_interrupted_attack_resumes_and_other_settings_start_anew(monkeypatch, capsys):
    attacked = []

    def counted(model, x, labels, eps):
        attacked.append(len(x))
        if len(attacked) == 2:
            raise KeyboardInterrupt
        return autoattack_l2(model, x, labels, eps)

    monkeypatch.setattr(attack, "_CHUNK", 4)
    unbroken = figures(capsys, "model", "photos", "--output", "unbroken")
    monkeypatch.setattr(attack, "autoattack_l2", counted)
    assert main(["attack", "model", "photos"]) == 130
    assert figures(capsys, "model", "photos") == unbroken and len(attacked) == 4
    assert sum(attacked) - attacked[1] == 11  # every correct image, certified or not
    attacked[:] = [0, 0]
    spared = figures(capsys, "model", "photos", "--eps", "0.03", "--skip-certified")
    assert len(attacked) == 5 and sum(attacked) == round(12 * (spared["clean"] - spared["vra"])) < 11


def test_it_leaves_the_global_generator_alone_and_takes_channels_last(model):
    x = torch.rand(4, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    state = torch.get_rng_state()
    found = autoattack_l2(model, x, model(x).argmax(1), 1.0)
    assert torch.equal(state, torch.get_rng_state())
    assert 0 < (found - x).flatten(1).norm(dim=1).max() <= 1 + 1e-6


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    assert main(["attack", "model", "photos"]) == 2 and "pip install pyautoattack" in capsys.readouterr().err


@pytest.mark.parametrize("is_loaded_inside", [False, True])
def test_attacks_work_under_inference_mode(model, is_loaded_inside):
    def attacks(model, x):
        labels = model(x).argmax(1)
        return [
            pgd_l2(model, x, labels, 1.0, 3),
            minimum_norm_l2(model, x, labels, 5),
            autoattack_l2(model, x, labels, 1.0),
        ]

    x = torch.rand(3, 3, 8, 8)
    with torch.inference_mode():
        found = attacks(load_model("model") if is_loaded_inside else model, x.clone())
    torch.testing.assert_close(found, attacks(model, x))
    assert not any(torch.equal(copy, x) for copy in found)


def test_a_damaged_chunk_is_attacked_again(tmp_path, capsys):
    first = figures(capsys, "model", "photos")
    (chunk,) = tmp_path.glob("runs/attack/chunk-*")
    chunk.write_bytes(chunk.read_bytes()[:-2000] + bytes(2000))
    assert figures(capsys, "model", "photos") == first


def test_a_run_is_attacked_at_its_own_radius_on_its_held_out_images(tmp_path, capsys):
    results = {"data": "photos", "eps": 0.05, "split": "held-out", "images": 3, "history": []}
    results |= {"model": "made-up", "lipschitz": 1.0, "clean": 1.0, "vra": 1.0, "training_seconds": 1.0}
    (tmp_path / "results.json").write_text(json.dumps(results))
    found = figures(capsys, ".", "photos")
    assert (found["eps"], found["split"]) == (0.05, "held-out") and found["images"] < 12


def save_baseline(folder, names):
    network = timm.create_model("test_resnet", num_classes=len(names)).eval()
    network.pretrained_cfg["input_size"] = (3, 16, 16)
    network.pretrained_cfg.pop("test_input_size", None)
    save_for_hf(network, str(folder), model_config={"label_names": names}, safe_serialization=True)
    return network


@pytest.mark.parametrize("classes", [2, 3])
def test_a_baseline_is_fitted_to_the_training_images_and_attacked(tmp_path, capsys, classes):
    save_baseline("ordinary", list("abcde"))
    (tmp_path / "set").mkdir()
    for name, count in (("train", 60), ("test", 12)):
        label = np.arange(count) % classes
        image = torch.randint(100, (count, 8, 8, 3)).numpy() + 150 * np.eye(3)[label][:, None, None]
        np.savez(f"set/{name}.npz", image=image.astype(np.uint8), label=label, classes=CLASSES)
    near, far = (
        figures(capsys, "model", "set", "--baseline", "ordinary", "--eps", eps)["baseline"]
        for eps in ("0", "8")
    )
    assert near["fitted_to"] == 60 and near["robust"] == near["clean"] == far["clean"] == 1
    assert far["robust"] == 0 and 0 < far["median_distance"] < 8
    assert main(["attack", "model", "set/test.npz", "--baseline", "ordinary"]) == 2
    assert "no training images" in capsys.readouterr().err


def test_a_baseline_with_the_classes_is_matched_by_name(model, capsys):
    network, x = save_baseline("ordinary", CLASSES[::-1]), torch.rand(2, 3, 16, 16)
    baseline, cfg = (
        Baseline("ordinary", CLASSES, Inputs(load_model("model"), "photos")),
        network.pretrained_cfg,
    )
    normalised = (x - torch.tensor(cfg["mean"])[:, None, None]) / torch.tensor(cfg["std"])[:, None, None]
    torch.testing.assert_close(baseline(x), network(normalised).flip(1))
    assert main(["attack", "model", "photos", "--baseline", "ordinary"]) == 0
    assert "baseline ordinary: nothing certified" in capsys.readouterr().out
    assert main(["attack", "model", "photos", "--baseline", "absent"]) == 2


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_network_that_ends_in_one_logit_or_a_softmax_is_attacked_by_its_classes(outputs):
    end = [nn.Linear(192, outputs), *[nn.Softmax(1)] * (outputs > 1)]
    model, x = (
        certifiable(nn.Sequential(nn.Flatten(), *end).eval(), (3, 8, 8)),
        torch.rand(20, 3, 8, 8) / 2 + 0.25,
    )
    label, radius, _ = model.certify(x)
    found = minimum_norm_l2(model, x, label)
    assert (model.certify(found).label != label).all()
    assert ((found - x).flatten(1).norm(dim=1) / radius).median() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("present", "use_cpu", "chosen"),
    [("", "", "cpu"), ("mps", "", "mps"), ("cuda mps", "", "cuda"), ("cuda mps", "true", "cpu")],
)
def test_the_best_device_is_chosen(monkeypatch, present, use_cpu, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in present)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in present)
    monkeypatch.setenv("ACCELERATE_USE_CPU", use_cpu)
    assert best_device().type == chosen


def test_the_searches_run_on_the_models_device(tmp_path, monkeypatch):
    seen = []

    def search(model, x, label):
        seen.append((x.device.type, label.device.type))
        raise KeyboardInterrupt  # the meta device holds no values to go on with

    monkeypatch.setattr(attack, "minimum_norm_l2", search)
    x, label = torch.rand(2, 3, 8, 8), torch.zeros(2, dtype=torch.long)
    with pytest.raises(KeyboardInterrupt):
        attack.find_examples(torch.nn.Linear(1, 1, device="meta"), "", 0.1, tmp_path, x, label, label == 0)
    assert seen == [("meta", "meta")]


@pytest.mark.parametrize(
    ("source", "target"), [(torch.float64, torch.float32), (torch.float32, torch.float64)]
)
def test_no_one_step_both_moves_and_casts(source, target):
    """MPS has no float64, and such a step can leave zeros."""
    steps = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.to:
                steps.append((result.device.type, result.dtype))
            return result

    x, like = torch.zeros(1, dtype=source), torch.zeros(1, dtype=target, device="meta")
    with Watch():
        converted(x, like)
    assert steps == [("cpu" if source == torch.float64 else "meta", torch.float32), ("meta", target)]
