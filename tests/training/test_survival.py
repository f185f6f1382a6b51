"""Kills, signals, full disks and rivals for the folder."""

import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_runs import assert_same_bits, before_step, in_processes, losses, results, tiny, weights

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.data import load_splits
from timm_lipshift.training import checkpoint, starting
from timm_lipshift.training.loop import Trainer
from timm_lipshift.utils import atomic


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert main(tiny(output)) == 0
    return output


def saved_step(output):
    return checkpoint.read_progress(output).step


def die_while_writing(name, nth, rank):
    """Tear the draft, as a kill in the middle of its write would."""
    flush, seen = atomic._flush, count()

    def dying(path):
        if path.name == name and next(seen) == nth:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        flush(path)

    atomic._flush = dying


@pytest.mark.parametrize(
    ("name", "nth"),
    [
        ("config.yaml", 0),
        ("state.safetensors", 0),
        ("state.safetensors", 1),
        ("state.safetensors", 5),
        ("model.safetensors", 0),
        ("results.json", 0),
    ],
)
def test_a_kill_inside_each_kind_of_write_loses_nothing(tmp_path, unbroken, name, nth):
    output = tmp_path / "run"
    command = tiny(output, "checkpoint_seconds=0", f"runtime.threads={torch.get_num_threads()}")
    assert in_processes([command], tmp_path, partial(die_while_writing, name, nth))[0] == [-signal.SIGKILL]
    if nth:
        assert saved_step(output) == nth - 1
    else:
        assert all(path.relative_to(output).parts[0].startswith(".partial") for path in output.rglob(name))
    assert main([*command, "--resume"]) == 0
    assert_same_bits(output, unbroken)
    assert losses(output) == losses(unbroken) and not list(output.glob(".partial*"))


def test_kills_at_random_moments_lose_nothing():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    shown = subprocess.run([sys.executable, script, "--kills", "2"], capture_output=True, text=True)
    assert shown.returncode == 0 and shown.stdout.startswith("2 of 2"), shown.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_a_command_that_resumes(tmp_path, unbroken, monkeypatch, capsys, number):
    output, handler = tmp_path / "my run", signal.getsignal(number)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(3, partial(signal.raise_signal, number)))
        assert main(tiny(output)) == 128 + number
    assert saved_step(output) == 4 and signal.getsignal(number) == handler
    assert main(shlex.split(capsys.readouterr().err.rpartition("Continue with: ")[2])[1:]) == 0
    assert_same_bits(output, unbroken)
    assert losses(output) == losses(unbroken)


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 5)])
def test_only_a_second_ctrl_c_skips_the_save(tmp_path, monkeypatch, number, step):
    twice = before_step(4, lambda: (signal.raise_signal(number), signal.raise_signal(number)))
    monkeypatch.setattr(Trainer, "step", twice)
    assert main(tiny(tmp_path)) == 128 + number and saved_step(tmp_path) == step


def limit_files_at_step_4(rank):
    Trainer.step = before_step(4, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10_000, 10_000)))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, unbroken):
    output = tmp_path / "run"
    command = tiny(output, f"runtime.threads={torch.get_num_threads()}")
    statuses, (shown,) = in_processes([command], tmp_path, limit_files_at_step_4)
    assert statuses == [2] and "Could not write" in shown and "Traceback" not in shown
    assert saved_step(output) == 3 and not (output / ".partial").exists()
    assert main([*command, "--resume"]) == 0
    assert_same_bits(output, unbroken)


def test_nan_weights_are_not_saved_in_the_middle_of_an_epoch(tmp_path, monkeypatch, capsys):
    step = Trainer.step

    def poisoned(self, number):
        loss = step(self, number)
        if number == 4:
            self.model.get_classifier().bias.data[0] = torch.nan
        return loss

    monkeypatch.setattr(Trainer, "step", poisoned)
    assert main(tiny(tmp_path, "checkpoint_seconds=0")) == 1
    assert saved_step(tmp_path) == 4 and "optimizer.lr=0.00075" in capsys.readouterr().err


def test_a_second_run_cannot_enter_a_folder_in_use(tmp_path, unbroken, monkeypatch):
    output, seen = tmp_path / "run", []
    rival = before_step(1, lambda: seen.extend(in_processes([tiny(output, "--resume")], tmp_path)))
    monkeypatch.setattr(Trainer, "step", rival)
    assert main(tiny(output)) == 0
    assert seen[0] == [2] and "Another run is using" in seen[1][0]
    assert_same_bits(output, unbroken)


def test_a_run_that_began_while_this_one_loaded_is_not_overwritten(tmp_path, monkeypatch, capsys):
    init = Trainer.__init__

    def overtaken(self, *arguments, **options):
        (tmp_path / "config.yaml").write_text("theirs")
        init(self, *arguments, **options)

    monkeypatch.setattr(Trainer, "__init__", overtaken)
    assert main(tiny(tmp_path)) == 2 and "already holds a run" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "theirs"


def test_resuming_with_other_images_names_the_difference(tmp_path, capsys):
    digits, path = load_splits("digits").train, tmp_path / "set.npz"
    images, labels = digits.images.numpy(), digits.labels.numpy()
    command = tiny(tmp_path / "run", "--data", str(path), "max_steps=1")
    np.savez(path, image=images, label=labels)
    assert main(command) == 0
    for changed, message in [
        ((255 - images, labels), "pixels, labels or order differ"),
        ((images[labels < 9], labels[labels < 9]), "and is now 0"),
    ]:
        np.savez(path, image=changed[0], label=changed[1])
        assert main([*command, "--resume"]) == 2
        assert message in capsys.readouterr().err


def test_a_finished_run_keeps_the_export_that_another_release_wrote(tmp_path, monkeypatch):
    shape = "model.embed_dim=32 model.depths=[2,2] model.compact_widths=[8,16] model.compact_depths=[1,1]"
    command = ["train", "--config", "lipshift_compact", "--data", "digits", "--output", str(tmp_path)]
    command += [*shape.split(), "max_steps=1"]
    empty_model = starting.empty_model
    with monkeypatch.context() as patch:
        patch.setattr(
            starting, "empty_model", lambda name, **more: empty_model(name, **more | {"skip_gains": False})
        )
        assert main(command) == 0
    assert not any("skip_gain" in key for key in weights(tmp_path))
    assert main(["calibrate", str(tmp_path), "digits", "--threshold", "0.1"]) == 0
    before, digest = (
        {path: path.read_bytes() for path in tmp_path.glob("model/*")},
        results(tmp_path)["weights_sha256"],
    )
    assert main([*command, "--resume"]) == 0 and results(tmp_path)["weights_sha256"] == digest
    assert {path: path.read_bytes() for path in tmp_path.glob("model/*")} == before
    shutil.rmtree(tmp_path / "model")
    assert main([*command, "--resume"]) == 0 and any("skip_gain" in key for key in weights(tmp_path))


def test_resume_alone_needs_a_run(tmp_path, capsys):
    assert main(["train", "--output", str(tmp_path / "typo"), "--resume"]) == 2
    assert "nothing to resume" in capsys.readouterr().err and not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    "deleted", [["checkpoint"], ["checkpoint/*"], ["checkpoint", "model"], ["checkpoint", "results.json"]]
)
def test_a_finished_run_without_its_checkpoint_is_not_trained_over(tmp_path, unbroken, capsys, deleted):
    output = shutil.copytree(unbroken, tmp_path / "run")
    for path in [path for pattern in deleted for path in output.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def files():
        return {path: path.read_bytes() for path in output.rglob("[!.]*") if path.is_file()}

    before = files()
    for command in (tiny(output, "--resume", "seed=1"), ["train", "--output", str(output), "--resume"]):
        assert main(command) == 2 and "would overwrite" in capsys.readouterr().err
    assert files() == before


def test_a_checkpoint_with_any_changed_byte_is_refused(tmp_path, unbroken, capsys):
    output = shutil.copytree(unbroken, tmp_path / "run")
    path = checkpoint.checkpoint_path(output)
    whole = path.read_bytes()
    marked = [whole.index(mark) + len(mark) - 1 for mark in (b"sha256", rb'"step\": 6', b"modules.", b"F32")]
    for place in (*marked, *range(0, len(whole), len(whole) // 40), len(whole) - 1):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match="damaged|has format"):
            checkpoint.read_progress(output)
    assert main(tiny(output, "--resume")) == 2 and "bytes have changed" in capsys.readouterr().err
