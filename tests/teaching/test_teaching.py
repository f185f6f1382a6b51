"""`lipshift train --teacher` and `--unlabelled`, with a tiny random teacher."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from teachers import COLOURS, pictures, save_pictures, save_timm
from tiny_runs import FAMILIES, assert_same_bits, before_step, in_processes, results

from lipshift_cli import main
from timm_lipshift.data import ImageSet, Splits
from timm_lipshift.hub.records import with_run
from timm_lipshift.teaching import Teacher, labelling
from timm_lipshift.training import load_config
from timm_lipshift.training.defaults import fit_to_extra_images
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.plan import Plan
from timm_lipshift.training.request import Request
from timm_lipshift.training.run import prepare
from timm_lipshift.utils.distributed import World

SMALL = "--data photos data.img_size=8 epochs=2 batch_size=48 data.crop_padding=1 runtime.precision=fp32"


def command(output, *more):
    return [
        "train",
        "--output",
        output,
        *FAMILIES["lipshiftv2"],
        "--teacher",
        "teacher",
        *SMALL.split(),
        *more,
    ]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """`more` holds 20 new images of each class, 5 foreign ones, 6 copies and a torn file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))
    monkeypatch.setitem(labelling._CHUNK, "cpu", 16)
    save_timm(tmp_path / "teacher")
    for name, colour in COLOURS.items():
        train, test, more = pictures(colour, 40).split([15, 5, 20])
        save_pictures(tmp_path / "photos/train" / name, train)
        save_pictures(tmp_path / "photos/test" / name, test)
        save_pictures(tmp_path / "more/misleading", more, name)
        save_pictures(
            tmp_path / "more", test[:2].repeat_interleave(2, 2).repeat_interleave(2, 3), name, ".jpg"
        )
    save_pictures(tmp_path / "more", pictures((220, 220, 40), 5), "yellow")
    (tmp_path / "more/torn.png").write_bytes(b"torn")


def test_a_run_keeps_the_right_images_and_says_so(capsys):
    assert main(command("run", "--unlabelled", "more")) == 0
    record, printed, file = (
        results(Path("run"))["teacher"],
        capsys.readouterr().err,
        np.load("run/model-labelled.npz"),
    )
    dropped = record["dropped"]
    assert (record["images"], dropped["held_out_copies"], dropped["unreadable"]) == (72, 6, 1)
    assert dropped["foreign"] >= 5 and 40 < record["kept"] == 72 - sum(dropped.values()) == len(file["label"])
    colours = np.array(list(COLOURS.values()))[file["label"]]
    assert np.abs(file["image"].mean((1, 2)) - colours).max() < 20
    assert f"Kept {record['kept']} of the 72" in printed and "held-out accuracy is 100.0%" in printed
    # The file is a generated set, which a teacher without other images labels afresh.
    np.savez("wrong.npz", image=file["image"], label=(file["label"] + 1) % 3)
    assert main(command("again", "--generated", "wrong.npz", "data.drop_foreign=false")) == 0
    again = np.load("again/model-labelled.npz")
    assert np.abs(again["image"].mean((1, 2)) - np.array(list(COLOURS.values()))[again["label"]]).max() < 20
    Path("wrong.npz").unlink()
    assert main(["train", "--output", "again", "--resume"]) == 0


def test_the_card_names_a_public_teacher_and_hides_a_local_one():
    from timm_lipshift.hub import render_card
    from timm_lipshift.hub.records import CardRecord

    assert main(command("run", "--unlabelled", "more")) == 0
    shipped = CardRecord.read(Path(__file__).parents[2] / "hub_cards/lipshift_t.cifar10.json")
    record = shipped.replace(weights_sha256=results(Path("run"))["weights_sha256"])
    card = render_card(with_run(record, Path("run/model")))
    assert "model-labelled by a local teacher" in card and "data.unlabelled: PATH" in card
    text = Path("run/results.json").read_text().replace('"is_local": true', '"is_local": false')
    Path("run/results.json").write_text(text.replace('"name": "teacher"', '"name": "some/<b>model"'))
    assert "by the teacher some/&#60;b&#62;model" in render_card(with_run(record, Path("run/model")))


def test_the_teacher_sees_only_training_labels_and_the_files_own_pixels(monkeypatch):
    sides, features = set(), Teacher.features
    monkeypatch.setattr(Teacher, "features", lambda self, x: sides.add(x.shape[2]) or features(self, x))
    keys = ["data.source=photos", "data.teacher=teacher", "data.unlabelled=more", "data.img_size=8"]
    config = load_config("lipshiftv2_pico", [*keys, "data.validation_fraction=0.2"])
    trainer = prepare(config, Path("run"))
    assert (
        max(sides) == 24 and trainer.progress.teacher["fitted_images"] == len(trainer.plan.splits.train) == 36
    )
    for old, new in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        Path("photos/test", old).rename(Path("photos/test", new))
    assert prepare(config, Path("run")).progress.data_digest == trainer.progress.data_digest
    assert not Path("run").exists()


def test_stopped_labelling_loses_one_chunk_and_resuming_needs_no_teacher(monkeypatch, capsys):
    def stop():
        raise KeyboardInterrupt

    calls, features = [], Teacher.features

    def counted(self, images):
        calls.append(len(images))
        return stop() if len(calls) == 6 else features(self, images)

    monkeypatch.setattr(Teacher, "features", counted)
    np.savez("generated.npz", image=pictures((9, 9, 9), 6, 8), label=np.arange(6) % 3)
    more = ("--unlabelled", "more", "--generated", "generated.npz", "data.teacher_side=32")
    assert main(command("whole", *more)) == 130 and not Path("whole").exists()
    assert main(command("whole", *more)) == 0 and sum(calls) == 42 + 71 + calls[5]
    with monkeypatch.context() as patch:
        patch.setenv("LIPSHIFT_MEMORY_MB", "0")
        patch.setattr(Trainer, "step", before_step(5, stop))
        assert main(command("run", *more)) == 130
    for name in ("teacher", "more", "cache"):
        shutil.rmtree(name)
    Path("run/model-labelled.npz").rename("away.npz")
    assert main(["train", "--output", "run", "--resume"]) == 2 and "Put it back" in capsys.readouterr().err
    Path("away.npz").rename("run/model-labelled.npz")
    assert main(["train", "--output", "run", "--resume", "--teacher", "other"]) == 2
    assert main(["train", "--output", "run", "--resume"]) == 0
    assert_same_bits(Path("run"), Path("whole"))
    assert results(Path("run"))["teacher"] == results(Path("whole"))["teacher"]


def in_workspace(cache, rank):
    os.environ["LIPSHIFT_DATA"] = str(cache)
    labelling._CHUNK["cpu"] = 16


def test_processes_share_the_labelling_and_its_errors(tmp_path):
    def absolute(output, pool):
        places = [
            f"data.{key}={tmp_path / name}"
            for key, name in (("source", "photos"), ("teacher", "teacher"), ("unlabelled", pool))
        ]
        return command(str(tmp_path / output), *places)

    setup = partial(in_workspace, tmp_path / "shared-cache")
    statuses, logs = in_processes([absolute("two", "more")] * 2, tmp_path, setup)
    assert statuses == [0, 0] and "Kept" in logs[0] and "Kept" not in logs[1], logs
    assert main(absolute("one", "more")) == 0
    one, two = (np.load(f"{name}/model-labelled.npz") for name in ("one", "two"))
    assert np.array_equal(one["image"], two["image"]) and np.array_equal(one["label"], two["label"])
    statuses, logs = in_processes([absolute("bad", "more"), absolute("bad", "absent")], tmp_path, setup)
    assert statuses == [2, 2] and "absent" in logs[0]


def test_a_teacher_without_images_reports_its_accuracy_and_says_what_it_needs(capsys):
    assert main(command("run")) == 0 and "--unlabelled PATH" in capsys.readouterr().err
    assert results(Path("run"))["teacher"]["held_out_accuracy"] == 1
    assert main(["train", "--output", "run", "--resume"]) == 0


def test_a_failed_download_and_useless_images_are_one_message_and_leave_nothing(monkeypatch, capsys):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert main(command("run", "--unlabelled", "more", "data.teacher=null")) == 2
    assert "Cannot load the teacher facebook/dinov2-small: no route" in capsys.readouterr().err
    assert main(command("run", "--unlabelled", "photos/test")) == 2
    assert "15 copies of validation or test images" in capsys.readouterr().err and not Path("run").exists()


def test_open_settings_are_chosen_again_for_the_extra_images(capsys):
    def fitted(extra, *given):
        images = ImageSet(torch.zeros(450, 3, 32, 32, dtype=torch.uint8), torch.arange(450) % 2, ("a", "b"))
        request = Request(config, Path("run"), given=frozenset(given))
        plan = Plan(request, World(), Splits(images, images, images, "test"), generated=range(extra))
        return fit_to_extra_images(plan).config

    config = load_config("lipshiftv2_pico", ["epochs=30", "batch_size=32"])
    chosen = fitted(8000)
    assert (chosen.data.generated_ratio, chosen.batch_size) == (7, 128)
    assert 150_000 < chosen.epochs * 450 * 8 <= 200_000
    kept = fitted(3, "epochs", "batch_size")
    assert (kept.epochs, kept.batch_size, kept.data.generated_ratio) == (30, 32, 0.04)
    words = [
        "train",
        "--data",
        "photos",
        "--unlabelled",
        "more",
        "--teacher",
        "teacher",
        "--output",
        "run",
        "max_steps=2",
    ]
    assert main(words) == 0 and " data.generated_ratio=" in capsys.readouterr().err
    assert load_config("run/config.yaml").data.generated_ratio < 2 and main([*words, "--resume"]) == 0
