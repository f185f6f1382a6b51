"""Lists of candidates hold the true class as often as they claim, for each class and under attack."""

import csv
import json
from contextlib import chdir
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model
from reference import small_model

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import Calibration, ImageMap, Predictor, pgd_l2
from timm_lipshift.audit.coverage import conformal_gap, groups_needed
from timm_lipshift.hub import export_model, load_model, store_coverage

EPS = 0.1


def draw(model, count, side=8):
    """Noise whose labels follow the model's logits loosely."""
    images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    pixels = torch.stack(list(map(ImageMap(images.shape[1:], (3, 8, 8)), images))).float()
    logits = model(pixels).detach()
    return images, (logits + 0.7 * logits.std(0).mean() * torch.randn_like(logits)).argmax(1)


def save(path, images, labels):
    np.savez(path, image=images.permute(0, 2, 3, 1).numpy(), label=labels.numpy(), classes=CLASSES)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    torch.manual_seed(0)
    with chdir(home := tmp_path_factory.mktemp("coverage")):
        save("set.npz", *draw(make_model("model"), 900))
        assert main(["calibrate", "model", "set.npz", "--coverage", "90%", "--eps", str(EPS)]) == 0
    return home


@pytest.fixture
def model(home, tmp_path, monkeypatch):
    monkeypatch.chdir(copytree(home, tmp_path / "home"))
    return load_model("model").requires_grad_(False)


def recalls(answers, labels):
    held = torch.tensor([CLASSES[y] in one.candidates for one, y in zip(answers, labels, strict=True)])
    return torch.stack([held[labels == label].double().mean() for label in range(len(CLASSES))])


@pytest.mark.parametrize(("coverage", "count"), [(0.9, 9), (0.9, 14), (0.9, 19), (0.7, 9), (0.99, 99)])
def test_by_simulation_the_gap_is_the_least_that_covers(coverage, count):
    """A uniform draw stays within a gap with a chance of that gap."""
    samples = np.random.default_rng(0).random((4000, count))
    found = np.mean([conformal_gap(sample, coverage) for sample in samples])
    assert coverage - 0.005 < found < coverage + 1 / (count + 1) - 0.005


@pytest.mark.parametrize(("coverage", "needed"), [(0.9, 9), (0.95, 19), (0.99, 99), (0.5, 1), (0.85, 6)])
def test_too_few_groups_set_no_limit(coverage, needed):
    assert groups_needed(coverage) == needed
    assert (
        conformal_gap(np.ones(needed - 1), coverage) is None and conformal_gap(np.ones(needed), coverage) == 1
    )


def test_one_logit_gives_each_of_its_two_classes_a_gap(tmp_path):
    """The second class is often missed, so the first one's gap would not cover it."""
    model = small_model("lipshiftv2", num_classes=1, depths=(0, 0))
    images = torch.randint(256, (200, 3, 8, 8), dtype=torch.uint8)
    model.head.fc.bias.data -= model(images / 255).median().detach()
    labels = model.certify(images).label | (torch.arange(200) % 2)
    np.savez(tmp_path / "set.npz", image=images.permute(0, 2, 3, 1).numpy(), label=labels.numpy())
    export_model(model, tmp_path / "model", ["good", "cracked"])
    command = ["calibrate", str(tmp_path / "model"), str(tmp_path / "set.npz"), "--coverage", "90%"]
    assert main([*command, "--eps", "0"]) == 0
    answers = Predictor(tmp_path / "model")(images[labels == 1])
    assert np.mean(["cracked" in answer.candidates for answer in answers]) >= 0.9


def test_each_class_is_covered_under_attack_and_would_not_be_without_the_bound(model):
    images, labels = draw(model, 1500)
    attacked = pgd_l2(model, images / 255, labels, EPS, steps=8)
    robust = Predictor("model")
    store_coverage("model", Calibration("model", "set.npz", eps=0).coverage_rule(0.9))
    plain, answers = Predictor("model"), robust(attacked)
    assert recalls(answers, labels).min() > 0.87 and recalls(plain(images), labels).min() > 0.85
    assert recalls(plain(attacked), labels).mean() < 0.85
    assert np.mean([len(answer.candidates) for answer in answers]) < 2.7


@pytest.mark.parametrize("side", [8, 4])
def test_no_attack_on_a_file_loses_more_than_the_share_of_held_out_images_allowed(model, side):
    """This holds for every held-out set, and not only on average. Enlarging an image lengthens a change."""
    images, labels = draw(model, 300, side)
    save("own.npz", images, labels)
    store_coverage("model", Calibration("model", "own.npz", eps=0.3).coverage_rule(0.8))
    image_map = ImageMap(images.shape[1:], (3, 8, 8))

    class Resizing(torch.nn.Module):
        def forward(self, x):
            return model(image_map.rows.float() @ x @ image_map.columns.T.float())

    attacked = pgd_l2(Resizing(), images / 255, labels, 0.3 * (1 - 1e-5), steps=8)
    for exact in (True, False):
        assert recalls(Predictor("model", exact=exact)(attacked), labels).min() >= 0.8
    assert image_map.covering_radius(0.3) == pytest.approx(0.3 * 8 / side)


def test_candidates_come_likeliest_first_and_only_with_a_rule(model):
    images, _ = draw(model, 50)
    predictor = Predictor("model")
    assert (predictor.classes, predictor.eps, predictor.abstention) == (tuple(CLASSES), EPS, None)
    answers = predictor(images)
    for answer, logits in zip(answers, model(images / 255), strict=True):
        ranked = [CLASSES[label] for label in logits.argsort(descending=True)]
        assert list(answer.candidates) == [name for name in ranked if name in answer.candidates]
        assert answer.candidates[0] == answer.name
    assert {len(answer.candidates) for answer in answers} == {1, 2, 3}
    assert Predictor(make_model("other"))(images[0]).candidates is None


def test_a_class_with_too_few_distinct_images_is_in_every_list(model, capsys):
    images, labels = draw(model, 150)
    rare = (labels == 2).nonzero()[:8, 0]
    rows = torch.cat([(labels < 2).nonzero()[:, 0], rare, rare])
    save("few.npz", images[rows], labels[rows])
    assert main(["calibrate", "model", "few.npz", "--coverage", "0.9"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "needs 9 held-out groups" in said and f"{CLASSES[2]} has 8" in said
    assert all(CLASSES[2] in answer.candidates for answer in Predictor("model")(images))


def test_the_two_rules_keep_each_other_and_go_with_the_weights(model):
    coverage = Predictor("model").coverage
    assert (
        main(["calibrate", "model", "set.npz", "--threshold", "0.1", "--limit", "9", "--output", "copy"]) == 0
    )
    export_model(load_model("copy"), "again")
    assert Predictor("again").coverage == coverage and Predictor("again").abstention.threshold == 0.1
    model.head.fc.bias.data += 1
    export_model(model, "again", CLASSES)
    assert Predictor("again").coverage is None
    store_coverage("again", coverage)
    store_coverage("model", coverage.model_copy(update={"gaps": [0.0]}))
    for folder in ("again", "model"):
        with pytest.raises(InputError, match="rule for candidates .* other weights"):
            Predictor(folder)
    with pytest.raises(InputError, match="between 0 and 1"):
        Calibration("copy", "set.npz", limit=2).coverage_rule(90)


def test_the_commands_and_the_report_give_the_predictors_lists(model, capsys):
    images, labels = draw(model, 12)
    save("new.npz", images, labels)
    lists = [list(answer.candidates) for answer in Predictor("model")(images)]
    held = sum(CLASSES[label] in names for label, names in zip(labels, lists, strict=True))
    command = ["certify", "model", "new.npz", "--output"]
    assert main([*command, "c.csv", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [image["candidates"] for image in found["results"]] == lists
    assert found["candidates"]["mean_length"] == np.mean(list(map(len, lists)))
    with Path("c.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["candidates"].lstrip("'").split("; ") for row in csv.DictReader(file)] == lists
    assert main([*command, "c.json"]) == main(["verify", "c.json"]) == main(["report", "c.json"]) == 0
    out, page = capsys.readouterr().out, Path("report.html").read_text(encoding="utf-8")
    assert f"candidates: {', '.join(lists[0])}\n" in out and "may be" in page and "<b>" not in page
    assert all(f"hold the true one for {held} of 12" in text for text in (out, page))
