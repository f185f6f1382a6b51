"""`lipshift calibrate`: the table, its guarantee, the check for unfamiliar images, and the stored rule."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model
from tiny_runs import tiny

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import Calibration, Predictor
from timm_lipshift.audit.thresholds import row_for, threshold_table
from timm_lipshift.errors import CheckFailedError
from timm_lipshift.hub import export_model

WHITE = torch.ones(3, 8, 8)


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Noise, labelled as the model answers, except for the fifth of the smallest radii."""
    monkeypatch.chdir(tmp_path)
    model, images = make_model(tmp_path / "model"), torch.randint(256, (1000, 3, 8, 8), dtype=torch.uint8)
    label, radius, _ = model.certify(images)
    label = (label + (radius < radius.quantile(0.2))) % 3
    Path("set").mkdir()
    for name, rows in (("train", slice(600)), ("test", slice(600, None))):
        np.savez(f"set/{name}.npz", image=images[rows].numpy(), label=label[rows].numpy(), classes=CLASSES)
    return images[600:], label[600:]


def calibrate(capsys, *arguments):
    assert main(["calibrate", "model", "set", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_table_counts_what_lies_above_each_threshold():
    table = threshold_table([0.0, 0.1, 0.2, 0.2, 0.5], [True, False, True, False, True], 0.15)
    assert table == [(0.0, 5, 4, 2), (0.1, 5, 3, 2), (0.15, 5, 3, 2), (0.2, 5, 1, 1)]
    assert table[-1].accuracy_interval == pytest.approx([0.025, 1])
    assert table[-1].guaranteed == pytest.approx(0.05 / 13)


def test_the_guarantee_holds_where_the_measured_accuracy_does_not():
    """At radius r an answer is right with a chance of 0.7 + 0.3 r, so above t with 0.85 + 0.15 t."""
    random, broken, naive = np.random.default_rng(0), 0, 0
    for _ in range(300):
        radii = random.random(2000)
        table = threshold_table(radii.tolist(), (random.random(2000) < 0.7 + 0.3 * radii).tolist(), 0.14)
        broken += any(row.guaranteed > 0.85 + 0.15 * row.threshold for row in table)
        naive += any(row.accuracy_interval[0] > 0.85 + 0.15 * row.threshold for row in table)
        assert row_for(0.88, table).share >= 0.2
    assert 0 < broken <= 15 < naive


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ([True] * 553, "too few images: that takes 554 answers"),
        ([False] * 5 + [True] * 600, "too few images to be sure"),
        ([False, True] * 400, "a better model"),
    ],
)
def test_a_target_out_of_reach_says_why(right, message):
    with pytest.raises(CheckFailedError, match=message):
        row_for(0.99, threshold_table([1.0] * len(right), right, 0.1))
    assert row_for(0.99, threshold_table([1.0] * 554, [True] * 554, 0.1)).share == 1


def test_a_stored_rule_is_what_every_answer_follows(images, capsys):
    found = calibrate(capsys, "--target", "95%")
    rule, answers = found["rule"], Predictor("model")(images[0])
    right = [
        answer.label == label
        for answer, label in zip(answers, images[1], strict=True)
        if not answer.abstained
    ]
    assert (len(right), sum(right)) == (rule["answered"], rule["right"])
    assert 0.65 < len(right) / 400 < 0.85 and sum(right) / len(right) > rule["guaranteed_accuracy"] >= 0.95
    alarms = sum(answer.unfamiliar for answer in answers)
    assert found["novelty"]["false_alarms"] == {"flagged": alarms, "images": 400} and alarms < 16
    assert found["novelty"]["hits"]["flagged"] > 190

    odd = Predictor("model", 0)(WHITE)
    assert odd.certified and odd.unfamiliar and odd.abstained
    assert main(["certify", "model", "set", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["abstained"] == 400 - len(right)
    np.savez(
        "white.npz", image=np.full((5, 20, 20), 255, np.uint8), label=np.arange(5), classes=list("abcde")
    )
    assert calibrate(capsys, "--unlike", "white.npz")["novelty"]["hits"] == {"flagged": 5, "images": 5}
    assert calibrate(capsys, "--like", "white.npz")["novelty"] is None


def test_only_a_choice_that_is_met_is_stored(images, capsys):
    before = Path("model/config.json").read_bytes()
    assert main(["calibrate", "model", "set"]) == 0
    out = capsys.readouterr().out
    assert "Nothing was stored" in out and "a statistic, not a proof" in out
    assert main(["calibrate", "model", "set", "--target", "0.999"]) == 1
    assert main(["calibrate", "model", "set", "--threshold", "0.05", "--output", "copy"]) == 0
    assert main(["calibrate", "model", "set", "--threshold", "0.05", "--output", "set"]) == 2
    assert main(["calibrate", "lipshiftv2_nano", "set", "--threshold", "0"]) == 2
    assert Path("model/config.json").read_bytes() == before
    copy = Predictor("copy")
    assert (copy.abstention.threshold, copy.abstention.guaranteed_accuracy) == (0.05, None)
    assert copy.classes == tuple(CLASSES)


def test_without_training_images_there_is_no_check_and_without_labels_no_table(images):
    calibration = Calibration("model", "set/test.npz")
    assert calibration.rule(0.9).novelty is None and "--like" in calibration.why_no_check
    np.savez("bare.npz", image=images[0].numpy())
    with pytest.raises(InputError, match="no labels"):
        Calibration("model", "bare.npz")


def test_no_held_out_image_may_have_served_the_model_or_the_check(images):
    assert Calibration("model", "set", like="set").novelty == Calibration("model", "set").novelty
    with pytest.raises(InputError, match="Split 'train' holds training images"):
        Calibration("model", "set", split="train")
    shutil.copy("set/train.npz", "set/test.npz")
    with pytest.raises(InputError, match="600 of these images are training images"):
        Calibration("model", "set")


def test_a_stale_or_damaged_rule_is_refused_and_stops_no_certificate(images, capsys):
    calibrate(capsys, "--threshold", "0")
    config = json.loads(Path("model/config.json").read_text())
    for change, message in [({"format_version": 2}, "upgrade"), ({"threshold": -1}, "damaged at threshold")]:
        Path("model/config.json").write_text(
            json.dumps(config | {"abstention": config["abstention"] | change})
        )
        with pytest.raises(InputError, match=message):
            Predictor("model")
    scaled = config | {"model_args": config["model_args"] | {"value_range": [0, 100]}}
    Path("model/config.json").write_text(json.dumps(scaled))
    with pytest.raises(InputError, match="other weights, classes or settings"):
        Predictor("model")
    Path("model/config.json").write_text(json.dumps(config))
    export_model(make_model("other"), "other")
    shutil.copy("other/model.safetensors", "model")
    with pytest.raises(InputError, match="other weights"):
        Predictor("model")
    assert main(["certify", "model", "set"]) == 0 and "other weights" in capsys.readouterr().err


def test_a_run_refuses_its_training_images_and_keeps_its_rule(tmp_path, capsys):
    run = tmp_path / "run"
    assert main(tiny(run, "eps=0.3")) == 0 and Predictor(run).eps == 0.3
    command = ["calibrate", str(run), "digits", "--threshold", "0.1"]
    assert main([*command, "--split", "train"]) == 2 and "training images" in capsys.readouterr().err
    assert main(command) == 0
    rule = Predictor(run).abstention
    assert main(tiny(run, "eps=0.3", "--resume")) == 0
    assert Predictor(run).abstention == rule and rule.novelty
    assert Predictor(shutil.copytree(run / "model", tmp_path / "elsewhere")).eps == 0.3
