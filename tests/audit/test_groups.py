"""Intervals and guarantees count groups, and summaries of lopsided data lead with each class's recall."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model
from PIL import Image
from tiny_runs import tiny

from lipshift_cli import main
from timm_lipshift.audit import Calibration, Certification, measure, read_certificate
from timm_lipshift.audit.intervals import confidence_interval, grouped_interval, one_from_each
from timm_lipshift.audit.seen import Seen
from timm_lipshift.audit.summary import run_lines
from timm_lipshift.data import EARLIER_CUT, ImageSet
from timm_lipshift.data.fingerprints import fingerprint, pixel_digest
from timm_lipshift.hub import export_model


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """Four photos each of 12 parts. Ten parts are of one class, and the model always names that."""
    monkeypatch.chdir(tmp_path)
    model, images = make_model("model"), torch.randint(256, (48, 3, 8, 8), dtype=torch.uint8)
    model.head.fc.bias.data[0] += 9
    export_model(model, "model", CLASSES)
    groups = torch.arange(48) // 4
    labels = (groups - 9).clamp_min(0)
    with Path("parts.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "label", "part_id", "shift"])
        for index, image in enumerate(images):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"{index:02}.png")
            table.writerow([f"{index:02}.png", CLASSES[labels[index]], f"secret-{index // 4}", index // 8])
    return model, ImageSet(images, labels, tuple(CLASSES), groups)


@pytest.mark.parametrize("chances", [(0.8, 0.8), (0.5, 0.98)])
def test_by_simulation_only_an_interval_that_counts_groups_holds_the_truth(chances):
    """All photos of a part agree. A quarter of the parts have 12 photos, and a chance of their own."""
    random, held, naive = np.random.default_rng(0), 0, 0
    truth = np.average(chances, weights=(12 / 4, 2 * 3 / 4))
    for _ in range(400):
        is_large = random.random(80) < 0.25
        groups = np.repeat(np.arange(80), np.where(is_large, 12, 2))
        hits = (random.random(80) < np.where(is_large, *chances))[groups]
        low, high = grouped_interval(hits, groups)
        held += low <= truth <= high
        low, high = confidence_interval(hits.sum(), len(hits))
        naive += low <= truth <= high
    assert held >= 380 and naive < 280


def test_the_image_that_stands_for_a_group_is_seeded_and_not_its_first():
    groups = np.arange(400) // 4
    chosen = one_from_each(groups)
    assert groups[chosen].tolist() == list(range(100)) and np.bincount(chosen % 4).min() > 15
    assert one_from_each(groups).tolist() == chosen.tolist()


@pytest.mark.parametrize(
    ("flags", "count"), [([], 12), (["--groups", "shift"], 6), (["--groups", "none"], None)]
)
def test_a_certificate_counts_the_groups_that_it_was_given(parts, flags, count):
    assert main(["certify", "model", "parts.csv", "--output", "c.json", *flags]) == 0
    summary, trials = read_certificate("c.json").summary, count or 48
    assert summary.group_count == count and "secret" not in Path("c.json").read_text()
    assert summary.clean_interval == pytest.approx(confidence_interval(trials * 10 / 12, trials))
    assert main(["verify", "c.json"]) == 0


def test_a_certificate_cannot_part_a_group_or_flatter_a_class(parts, capsys):
    assert main(["certify", "model", "parts.csv", "--output", "c.json"]) == 0
    honest = Path("c.json").read_text()
    parted, flattered = json.loads(honest), json.loads(honest)
    parted["results"][1]["group"] = None
    flattered["summary"]["recall"]["classes"][1]["clean"] = 0.5
    for content, cause in [(parted, "group of image"), (flattered, "recall classes clean")]:
        Path("c.json").write_text(json.dumps(content))
        assert main(["verify", "c.json"]) == 1 and cause in capsys.readouterr().err


def test_a_guarantee_counts_one_image_of_each_part(parts):
    calibration = Calibration("model", "parts.csv")
    rule = calibration.rule(0.3)
    assert (rule.images, rule.right, rule.one_per_group) == (12, 10, True)
    assert calibration.coverage_rule(0.9).group_counts == [10, 1, 1]
    assert Calibration("model", "parts.csv", limit=12).rule(threshold=0).images == 3
    assert Calibration("model", "parts.csv", groups="none").rule(0.3).guaranteed_accuracy > 0.6
    assert rule.guaranteed_accuracy < 0.45


def test_another_photo_of_a_part_that_was_trained_on_is_not_held_out(parts):
    model, images = parts
    seen = Seen(np.array([fingerprint(pixel_digest(images.images[5]))], dtype=np.uint64), whole=True)
    export_model(model, "model", CLASSES, seen=seen)
    certification = Certification("model", "parts.csv")
    assert {image.name for image in certification} == {f"{i:02}.png" for i in range(48) if i // 4 != 1}
    assert (
        "Left out 4 image(s)" in certification.inputs.caveat()
        and "share a group" in certification.inputs.caveat()
    )
    assert main(["certify", "model", "parts.csv", "--output", "c.json"]) == main(["verify", "c.json"]) == 0
    assert main(["certify", "model", "parts.csv", "--output", "c.json", "--split", "all"]) == 0
    assert main(["report", "c.json", "--output", "t.csv"]) == 0
    assert Path("t-thresholds.csv").read_text(encoding="utf-8").splitlines()[1].startswith("c,0.0,11,11,9,")

    header, *rows = Path("parts.csv").read_text("utf-8").splitlines()
    rows = [f"{row},{'train' if index in (5, 9) else 'test'}" for index, row in enumerate(rows)]
    Path("parts.csv").write_text("\n".join([f"{header},split", *rows]), "utf-8-sig")
    calibration = Calibration("model", "parts.csv")
    assert (calibration.rule(0.1).images, calibration.certification.inputs.left_out) == (11, 3)


def test_an_earlier_releases_cut_still_verifies_and_guarantees_nothing_if_it_parts_groups(parts, capsys):
    options = ["model", "parts.csv", "--split", "held-out", "--groups", EARLIER_CUT]
    assert main(["certify", *options, "--output", "c.json"]) == 0
    stored = json.loads(Path("c.json").read_text())
    del stored["data"]["groups"], stored["summary"]["recall"]
    Path("c.json").write_text(json.dumps(stored))
    assert main(["verify", "c.json"]) == 0 and "10 of these images share a group" in capsys.readouterr().out
    assert main(["report", "c.json"]) == 0 and "share a group" in Path("report.html").read_text("utf-8")
    assert main(["calibrate", *options, "--coverage", "50%"]) == 2
    said = capsys.readouterr()
    assert "No coverage can be guaranteed" in said.err and "Guarantees hold" not in said.out
    assert main(["calibrate", *options, "--json"]) == 0
    assert {row["guaranteed"] for row in json.loads(capsys.readouterr().out)["table"]} == {None}
    assert main(["certify", *options, "--limit", "5", "--output", "sample.json"]) == 0
    for name in "c.json", "sample.json":
        assert main(["report", name]) == 0 and "Guaranteed" not in Path("report.html").read_text("utf-8")


def guaranteed_images(source):
    assert main(["report", source, "--output", "t.csv"]) == 0
    with Path("t-thresholds.csv").open(encoding="utf-8-sig") as file:
        return {int(row["images"]) for row in csv.DictReader(file)}


def test_an_earlier_run_counts_the_parts_of_its_own_test_split(parts, capsys):
    """It has no fingerprints, and its train split holds photos of two of the test split's parts."""
    header, *rows = Path("parts.csv").read_text("utf-8").splitlines()
    rows = [f"{row},{'train' if index in (5, 9) else 'test'}" for index, row in enumerate(rows)]
    Path("parts.csv").write_text("\n".join([f"{header},split", *rows]), "utf-8")
    figures = dict.fromkeys(("images", "eps", "lipschitz", "clean", "vra", "training_seconds"), 1)
    Path("results.json").write_text(
        json.dumps(figures | {"model": "m", "data": "parts.csv", "split": "test"})
    )
    calibration = Calibration(".", "parts.csv")
    assert calibration.rule(0.1).images == 10 and calibration.coverage_rule(0.5).group_counts == [8, 1, 1]
    assert main(["certify", ".", "parts.csv", "--output", "c.json"]) == main(["verify", "c.json"]) == 0
    assert read_certificate("c.json").summary.group_count == 12

    assert main(["certify", ".", "parts.csv", "--groups", "none", "--output", "earlier.json"]) == 0
    stored = json.loads(Path("earlier.json").read_text())
    del stored["data"]["groups"]
    Path("earlier.json").write_text(json.dumps(stored))
    assert main(["verify", "earlier.json"]) == 0 and "too narrow" in capsys.readouterr().out
    assert all(guaranteed_images(source) == {10} for source in (".", "c.json", "earlier.json"))


def test_a_reports_guarantee_counts_copies_once(parts):
    for index in range(1, 20):
        Path(f"{index:02}.png").write_bytes(Path("00.png").read_bytes())
    assert main(["certify", "model", "parts.csv", "--groups", "none", "--output", "c.json"]) == 0
    assert guaranteed_images("c.json") == {29}


def test_a_run_with_the_earlier_cut_says_that_it_parts_groups(parts, capsys):
    assert main(tiny("run", "--data", "parts.csv", "--groups", EARLIER_CUT, "epochs=1", "batch_size=16")) == 0
    assert "10 of these images share a group" in capsys.readouterr().out


def test_every_summary_of_lopsided_data_leads_with_recall(parts, capsys):
    model, images = parts
    results = {**measure(model, images), "split": "test"}
    assert [row["clean"] for row in results["recall"]["classes"]] == [1, 0, 0]
    assert (results["recall"]["vra"], results["vra"], results["group_count"]) == (1 / 3, 10 / 12, 12)
    texts = ["\n".join(run_lines(results))]
    for command in (
        ["certify", "model", "parts.csv", "--output", "c.json"],
        ["verify", "c.json"],
        ["calibrate", "model", "parts.csv"],
    ):
        assert main(command) == 0
        texts.append(capsys.readouterr().out)
    assert main(["report", "c.json"]) == 0
    for text in (*texts, Path("report.html").read_text(encoding="utf-8")):
        assert text.index("33.3%") < text.index("83.3%") and "0.0% to 97.5%" in text
    balanced = {**measure(model, images.subset(range(36, 48))), "split": "test"}
    assert run_lines(balanced)[0].startswith("On 12 test images") and "3 groups" in run_lines(balanced)[1]
