"""The start, the size and the balance that a user's own images get."""

import numpy as np
import pytest
import torch
from tiny_runs import planned, saved

from lipshift_cli import main
from timm_lipshift.audit.metrics import predict
from timm_lipshift.data import ImageSet, Splits, load_splits
from timm_lipshift.models import open_model
from timm_lipshift.training import defaults, load_config, selection
from timm_lipshift.training.false_alarms import limit_false_alarms
from timm_lipshift.training.plan import Plan, read_splits
from timm_lipshift.training.request import request_for
from timm_lipshift.training.validation import training_warnings
from timm_lipshift.utils.distributed import World


def marked(count, side, every):
    """Surfaces of any brightness and grain. One in `every` has a small dark mark, anywhere."""
    stream, labels = np.random.default_rng(0), (np.arange(count) % every == 0).astype(int)
    images = stream.uniform(90, 200, (count, 1, 1)) + stream.normal(0, 12, (count, side, side))
    for index in np.flatnonzero(labels):
        row, column = stream.integers(6, side - 9, 2)
        images[index, row : row + 3, column : column + 3] = 0
    return images.clip(0, 255).astype(np.uint8)[..., None], labels


def test_rare_small_marks_are_found_at_the_files_size_with_few_false_alarms(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(defaults._LONGEST_SIDE, "cpu", 40)
    monkeypatch.setattr(selection, "_START_IMAGES", 2000)
    images, labels = marked(600, 56, 6)
    np.savez(tmp_path / "train.npz", image=images[:300], label=labels[:300])
    np.savez(tmp_path / "test.npz", image=images[300:], label=labels[300:])
    command = ["train", "--data", str(tmp_path), "--model", "lipshiftv2_pico", "--epochs", "12"]
    assert main([*command, "--output", str(tmp_path / "run")]) == 0
    shown, model = capsys.readouterr(), open_model(tmp_path / "run")
    assert (model.img_size, model.head.pool_type) == ((56, 56), "max") and "backbone" not in shown.err
    assert "mean recall" in shown.err and shown.out.startswith("Recall of each class")
    flagged = model.certify(torch.from_numpy(images[300:]).permute(0, 3, 1, 2)).label.numpy()
    assert flagged[labels[300:] == 1].mean() > 0.8 and flagged[labels[300:] == 0].mean() < 0.1

    more = ["--model", str(tmp_path / "run"), "--output", str(tmp_path / "tuned"), "max_steps=1"]
    assert main(["train", "--data", str(tmp_path), *more]) == 0
    assert open_model(tmp_path / "tuned").head.pool_type == "max"


@pytest.mark.parametrize(
    ("aucs", "has_usual_class", "expected"),
    [
        ((0.9, 0.8, 0.92), False, selection.SCRATCH),
        ((0.9, 0.8, 0.94), False, selection.DETAILS),
        ((0.7, 0.6, 0.68), False, selection.SCRATCH),
        ((0.7, 0.6, 0.68), True, selection.DETAILS),
        ((0.7, 0.6, 0.6), True, selection.SCRATCH),
        ((0.99, 0.9, 0.99), True, selection.SCRATCH),
    ],
)
def test_small_details_must_earn_their_small_radii(aucs, has_usual_class, expected):
    scores = {selection.BACKBONE_START: 0.4, selection.SCRATCH: 0.5, selection.DETAILS: 0.6}
    assert selection.winner(scores, dict(zip(scores, aucs, strict=True)), has_usual_class) == expected


def test_marks_that_point_up_or_down_are_not_turned_over(tmp_path):
    images, labels = marked(200, 40, 2)[0] // 8, np.arange(200) % 2
    for image, label, (row, column) in zip(
        images, labels, np.random.default_rng(0).integers(4, 8, (200, 2)) * 4, strict=True
    ):
        image[row + 2 * label : row + 2 + 2 * label, column : column + 4] = 255
    request = request_for(
        [f"data.source={saved(tmp_path, images, labels)}", "epochs=12", "data.crop_padding=0"]
    )
    plan = defaults._for_details(Plan(request, World(), read_splits(request.config.data)), (40, 40))
    assert plan.config.data.vertical_flip
    chosen = selection.best_of({selection.DETAILS: plan}).config.data
    assert chosen.flip and not chosen.vertical_flip


def test_classes_that_differ_only_in_place_train_from_scratch(tmp_path):
    images, labels = np.random.default_rng(0).integers(96, 160, (80, 48, 48, 1), np.uint8), np.arange(80) % 2
    images[::2, 16:32, 12:24] += 12
    images[1::2, 16:32, 24:36] += 12
    plan = planned(tmp_path, images, labels, "epochs=5")
    assert plan.pretrained is None and plan.config.model.patch_size == 6 and not plan.config.data.flip
    assert [line.split(",")[0].strip() for line in plan.notes if "(chosen)" in line] == [selection.SCRATCH]


@pytest.mark.parametrize(
    ("counts", "given", "balanced", "limited"),
    [
        ((30, 30), [], False, False),
        ((60, 10), [], True, True),
        ((30, 30, 30, 4), [], True, False),
        ((60, 10), ["data.balance=0", "data.false_alarms=null"], False, False),
    ],
)
def test_only_lopsided_classes_are_balanced(tmp_path, counts, given, balanced, limited):
    labels = np.repeat(np.arange(len(counts)), counts)
    images = np.random.default_rng(0).integers(256, size=(len(labels), 8, 8, 1), dtype=np.uint8)
    data = planned(tmp_path, images, labels, "data.flip=false", *given).config.data
    assert (data.balance > 0, data.false_alarms is not None) == (balanced, limited)


def test_false_alarms_are_limited_and_never_raised(model):
    images = ImageSet(
        torch.randint(256, (200, model.in_chans, 8, 8), dtype=torch.uint8),
        torch.full((200,), 2),
        tuple("abcd"),
    )
    splits, bias = Splits(images, images.subset([]), images, "test"), model.get_classifier().bias
    bias.data[2] -= 100
    limit_false_alarms(model, splits, 0.1)
    assert (predict(model, images).argmax(1) != 2).sum() == 20
    before = bias.clone()
    limit_false_alarms(model, splits, 0.5)
    assert torch.equal(bias, before)
    logits = predict(model, images)
    weakest = images.subset((logits[:, 2] - logits[:, [0, 1, 3]].amax(1)).argsort()[:40])
    limit_false_alarms(model, Splits(images, weakest, images, "test"), 0.1)
    assert bias[2] > before[2]


@pytest.mark.parametrize(("recall", "expected"), [(0.6, []), (0.1, ["collapsed"])])
def test_a_balanced_run_is_judged_by_its_mean_recall(recall, expected):
    history = [{"loss": 2.3, "clean": 0.05, "vra": 0.05, "mean_recall": recall}]
    config = load_config("demo", ["data.balance=1"])
    assert list(training_warnings(history, 100, 900, load_splits("digits"), config)) == expected
