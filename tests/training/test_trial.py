"""Trial runs, and the flips and crops that they decide on."""

import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image
from sklearn.metrics import roc_auc_score
from tiny_runs import assert_same_bits, before_step, in_processes, planned, results, saved

from lipshift_cli import main
from timm_lipshift.data import ImageSet, Splits
from timm_lipshift.errors import InputError
from timm_lipshift.training import defaults, load_config
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.trial import Trial, divided, is_clearly_worse, mean_auc

PICO = load_config("lipshiftv2_pico")


def stripes(count, side=16):
    """They lean left or right. Their phases vary, so both classes have the same mean."""
    stream, (rows, columns), labels = np.random.default_rng(1), np.mgrid[:side, :side], np.arange(count) % 2
    pace, phase = stream.uniform(0.6, 1.2, (count, 1, 1)), stream.uniform(0, 6.28, (count, 1, 1))
    waves = np.sin((columns + (1 - 2 * labels[:, None, None]) * rows) * pace + phase)
    return (127 + 100 * waves[..., None]).astype(np.uint8), labels


def photos(count, side=16):
    """Patches of two real photos."""
    stream, labels = np.random.default_rng(0), np.arange(count) % 2
    both = [load_sample_image(name)[::2, ::2] for name in ("china.jpg", "flower.jpg")]
    corners = zip(labels, stream.integers(190, size=count), stream.integers(300, size=count), strict=True)
    return np.stack([both[label][y : y + side, x : x + side] for label, y, x in corners]), labels


def lines(count):
    """One lies a pixel below the other."""
    images, labels = np.random.default_rng(0).integers(40, size=(count, 16, 16, 1)), np.arange(count) % 2
    images[np.arange(count), 7 + labels] = 255
    return images.astype(np.uint8), labels


@pytest.mark.parametrize(
    ("make", "count", "flip", "padding"),
    [(stripes, 400, False, 1), (stripes, 40, False, 1), (photos, 500, True, 1), (lines, 400, True, 0)],
)
def test_only_what_changes_the_class_is_turned_off(tmp_path, make, count, flip, padding):
    plan = planned(tmp_path, *make(count))
    assert (plan.config.data.flip, plan.config.data.crop_padding) == (flip, padding)
    assert len(plan.splits.validation) == pytest.approx(count / 10, abs=1)  # copies stay together
    assert ("data.flip=false" in plan.notes[1]) != flip
    assert ("may change the class" in " ".join(plan.notes)) == (make is not photos)


def test_a_set_of_cifars_size_is_tried_too(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_MANY_IMAGES", 100)
    images, labels = stripes(300, 32)
    config = planned(tmp_path, images.repeat(3, 3), labels, "batch_size=32").config
    assert config.epochs == PICO.epochs and not config.data.flip


def test_no_trial_is_run_for_given_settings_or_for_a_run_that_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(Trial, "__init__")
    assert planned(tmp_path, *stripes(40), "data.flip=true", "data.crop_padding=1").config.data.flip
    monkeypatch.setattr("timm_lipshift.training.limits.host_memory", lambda: 1000)
    with pytest.raises(InputError, match="takes at least"):
        planned(tmp_path, *stripes(40))


def test_a_trial_that_diverges_decides_nothing(tmp_path):
    assert planned(tmp_path, *stripes(40), "optimizer.lr=1e38").config.data.flip


def test_a_trial_is_judged_on_images_that_it_did_not_learn_and_never_on_test_images():
    numbered = ImageSet(torch.arange(200).byte().view(-1, 1, 1, 1), torch.arange(200) % 2, ("a", "b"))
    splits = Splits(*map(numbered.subset, (range(100), range(100, 110), range(110, 200))), "test")
    rows, held = divided(splits)
    learnt, judged = (set(part.images.flatten().tolist()) for part in (splits.train.subset(rows), held))
    assert not learnt & judged and learnt | judged == set(range(110)) and len(judged) == 34


def test_chance_is_not_taken_for_harm_and_a_rare_class_is_not_overlooked():
    labels = (torch.arange(400) < 12).long()
    judged = ImageSet(torch.zeros(400, 1, 1, 1, dtype=torch.uint8), labels, ("common", "rare"))
    assert sum(is_clearly_worse(*(torch.rand(2, 400) < 0.6), judged) for _ in range(400)) <= 4
    before, after = torch.arange(400) % 2 == 0, torch.arange(400) % 2 == 1
    before[:12], after[:12] = True, False
    assert is_clearly_worse(after, before, judged) and not is_clearly_worse(before, after, judged)
    assert not is_clearly_worse(after, before, replace(judged, groups=torch.arange(400) // 6))


def test_a_trial_borrows_whole_groups():
    numbered = torch.arange(120).byte().view(-1, 1, 1, 1)
    train = ImageSet(numbered, torch.arange(120) // 60, ("a", "b"), torch.arange(120) // 6)
    rows, judged = divided(Splits(train, train.subset([]), train, "test"))
    assert len(judged) and not set((rows // 6).tolist()) & set((judged.images.flatten() // 6).tolist())


def test_the_auc_is_scikit_learns():
    logits, labels = torch.randn(90, 4).round(), torch.arange(90) % 7 % 3
    leads = [logits[:, label] - np.delete(logits, label, 1).amax(1) for label in range(3)]
    each = [roc_auc_score(labels == label, leads[label]) for label in range(3)]
    expected = np.average(each, weights=labels.bincount())
    assert mean_auc(logits, labels) == pytest.approx(expected)


def test_a_trial_is_never_longer_than_its_run(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(Trainer, "step", lambda _, step: steps.append(step))
    planned(tmp_path, *stripes(40), "max_steps=3", "data.crop_padding=0")
    assert steps == [0, 1, 2]


def command(data, output, *more):
    return ["train", "--data", data, "--epochs", "6", "--output", str(output), *more]


def test_stripes_are_learnt_and_neither_the_trial_nor_a_stop_changes_a_bit(tmp_path, monkeypatch):
    data = saved(tmp_path, *stripes(300))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(7, partial(signal.raise_signal, signal.SIGTERM)))
        assert main(command(data, tmp_path / "tried")) == 143
    monkeypatch.delattr(Trial, "__init__")
    assert main(command(data, tmp_path / "tried", "--resume")) == 0
    assert main(command(data, tmp_path / "told", "data.flip=false")) == 0
    assert_same_bits(tmp_path / "tried", tmp_path / "told")
    assert results(tmp_path / "tried")["clean"] > 0.95


def only_the_first_tries(rank):
    if rank:
        del Trial.__init__


def the_trial_fails(rank):
    def run(*_):
        raise InputError("no trial today")

    Trial.__init__ = run


def test_the_first_process_decides_for_all(tmp_path):
    commands = [command(saved(tmp_path, *stripes(100)), tmp_path / "run")] * 2
    statuses, shown = in_processes(commands, tmp_path, only_the_first_tries)
    assert statuses == [0, 0], shown
    assert not load_config(tmp_path / "run/config.yaml").data.flip


@pytest.mark.parametrize(
    ("second", "setup", "message"),
    [
        ([], the_trial_fails, "no trial today"),
        (["data.flip=true"], None, "disagree"),
        (["--labels", "absent.csv"], None, "--labels"),
    ],
)
def test_no_process_is_left_waiting_for_a_trial(tmp_path, second, setup, message):
    first = command(saved(tmp_path, *stripes(100)), tmp_path / "run")
    statuses, shown = in_processes([first, [*first, *second]], tmp_path, setup)
    assert statuses == [2, 2] and message in shown[0] and "Traceback" not in "".join(shown), shown
