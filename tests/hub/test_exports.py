"""An export loses nothing: not what its model has, and not what its folder held."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import sys
from contextlib import chdir
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import timm
from accelerate import tracking
from filelock import Timeout
from reference import small_model
from safetensors import SafetensorError
from tiny_runs import tiny

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import Predictor
from timm_lipshift.hub import export, export_model
from timm_lipshift.models import class_names, open_model, weights_digest
from timm_lipshift.utils import atomic

OLD, NEW = tuple("abcd"), tuple("wxyz")
CALIBRATE = ["calibrate", "one", "set.npz", "--threshold", "0.01"]


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_model(model := small_model("lipshiftv2"), "one", OLD)
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    np.savez("set.npz", image=images, label=np.arange(8) % 4)
    return model


def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return process.exitcode


def killed_at(step, work):
    """Die just before the work's n-th flush, rename or deletion. Say whether it had that many."""

    def dying():
        steps = count()

        def guard(function):
            return lambda *args, **options: os._exit(9) if next(steps) == step else function(*args, **options)

        for name in ("fsync", "rename", "replace", "unlink"):
            setattr(os, name, guard(getattr(os, name)))
        work()

    status = in_a_process(dying)
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_never_mixes_two_exports(old, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_swap", lambda *_: False)
    elif sys.platform != "linux":
        pytest.skip("only Linux swaps folders")
    new, states = small_model("lipshiftv2"), set()
    Path("one/notes.txt").write_text("mine")
    for step in count():
        was_killed = killed_at(step, lambda: export_model(new, "one", NEW))
        model = open_model("one") if Path("one/config.json").exists() else None
        states.add(model and (weights_digest(model), class_names(model)))
        assert Path("one/notes.txt").read_text() == "mine"
        export_model(old, "one", OLD)
        if not was_killed:
            break
    whole = {(weights_digest(old), OLD), (weights_digest(new), NEW)}
    assert states == whole | (set() if can_swap else {None}) and len(whole) == 2
    assert sorted(path.name for path in Path("one").iterdir()) == [
        "config.json",
        "model.safetensors",
        "notes.txt",
    ]


def test_a_killed_calibration_leaves_no_model_without_its_rule_and_runs_again():
    for step in count():
        was_killed = killed_at(step, lambda: main([*CALIBRATE, "--output", "copy"]))
        assert not Path("copy").exists() or Predictor("copy").abstention
        assert main([*CALIBRATE, "--output", "copy"]) == 0
        if not was_killed:
            break
        shutil.rmtree("copy")
    export_model(small_model("lipshiftv2"), "copy", OLD)
    assert step > 2 and main([*CALIBRATE, "--output", "copy"]) == 2


def test_a_full_disk_is_one_message_and_leaves_nothing(monkeypatch, capsys):
    def fail(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(export, "save_for_hf", fail)
    assert main([*CALIBRATE, "--output", "copy"]) == 2 and "No space left" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["one", "set.npz"]


def test_names_and_rule_last_as_long_as_the_weights(caplog):
    assert main(CALIBRATE) == 0
    model, rule = timm.create_model("local-dir:one", pretrained=True), Predictor("one").abstention
    for folder in ("two", "one"):
        export_model(model, folder)
        assert (Predictor(folder).classes, Predictor(folder).abstention) == (OLD, rule)
    export_model(model, "two", NEW)
    assert (Predictor("two").classes, Predictor("two").abstention) == (NEW, None)
    model.head.fc.bias.data += 1
    export_model(model, "one")
    assert (Predictor("one").classes, Predictor("one").abstention) == (tuple("0123"), None)
    assert "no class names" in caplog.text
    export_model(open_model("lipshiftv2_nano.cifar10"), "one")
    assert class_names(open_model("one"))[0] == "airplane"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"model_type": "bert"}'),
        ("config.json", '{"architecture": "resnet18"}'),
        ("config.json", "[]"),
        ("model.safetensors", "weights"),
    ],
)
def test_another_kind_of_model_is_never_replaced(old, name, content):
    Path("other").mkdir()
    Path("other", name).write_text(content)
    with pytest.raises(InputError, match="another kind of model"):
        export_model(old, "other")
    assert {path.name: path.read_text() for path in Path("other").iterdir()} == {name: content}


def test_the_working_directory_and_a_link_stay_what_they_are(old):
    Path("link").symlink_to("one")
    export_model(old, "link", NEW)
    assert Path("link").is_symlink() and class_names(open_model("one")) == NEW
    with chdir("one"):
        export_model(old, ".", OLD)
        assert class_names(open_model(".")) == OLD


def test_without_flock_a_living_holder_blocks_and_one_killed_on_another_machine_does_not(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def die_holding():
        with atomic.exclusive(Path("run/.lock"), wait=False):
            os._exit(9)

    def try_to_enter():
        with pytest.raises(Timeout), atomic.exclusive(Path("run/.lock"), wait=False):
            pass

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(atomic, "_LEASE_SECONDS", 1.5)
    Path("run").mkdir()
    with atomic.exclusive(Path("run/.lock"), wait=False):
        assert in_a_process(try_to_enter) == 0
    assert in_a_process(die_holding) == 9
    marker, host = Path("run/.lock.lease"), os.uname().nodename
    assert host in marker.read_text()
    marker.write_text(marker.read_text().replace(host, "another-node"))
    assert main(tiny("run", "max_steps=1", "--resume")) == 0


def test_a_tracker_is_finished_once(monkeypatch):
    finished, finish = [], tracking.TensorBoardTracker.finish
    monkeypatch.setattr(tracking.TensorBoardTracker, "finish", lambda self: finished.append(finish(self)))
    assert main(tiny("run", "max_steps=1", "log_with=[tensorboard]")) == 0
    assert len(finished) == 1
