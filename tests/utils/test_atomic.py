"""What writes leave behind, and who may read them."""

import multiprocessing
import os
import signal
import stat

import pytest
from tiny_runs import tiny

from lipshift_cli import main
from timm_lipshift.hub import export_model, load_model
from timm_lipshift.utils import atomic
from timm_lipshift.utils.atomic import atomic_write


def write(target):
    with atomic_write(target) as draft:
        draft.write_text("whole")


def die_while_writing(target):
    with atomic_write(target) as draft:
        draft.write_text("torn")
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_write_clears_a_killed_writers_draft_and_spares_a_live_ones(tmp_path):
    with atomic_write(tmp_path / "slow") as draft:
        draft.write_text("slow")
        process = multiprocessing.get_context("fork").Process(
            target=die_while_writing, args=[tmp_path / "torn"]
        )
        process.start()
        process.join()
        assert len(list(tmp_path.glob(".partial-*"))) == 2
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        write(tmp_path / "next")
        assert len(list(tmp_path.glob(".partial-*"))) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["next", "slow"]


def test_a_draft_that_holds_no_lock_here_is_cleared_only_after_a_day(tmp_path):
    draft, users = tmp_path / ".partial-k3_9x0ab/c.json", tmp_path / ".partial-notes/c.json"
    for path in (draft, users):
        path.parent.mkdir()
        path.touch()
        os.utime(path.parent, (0, 0))
    write(tmp_path / "next")
    assert draft.exists()
    for path in (draft, users):
        os.utime(path, (0, 0))
    write(tmp_path / "next")
    assert users.exists() and not draft.parent.exists()


def test_a_file_system_without_locks_can_be_written_to(tmp_path, monkeypatch):
    def refuse(self):
        raise OSError("No locks available")

    monkeypatch.setattr(atomic.FileLock, "acquire", refuse)
    with atomic_write(tmp_path / "slow") as draft:
        draft.touch()
        write(tmp_path / "next")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["next", "slow"]


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_all_that_is_written_follows_the_umask(tmp_path, monkeypatch, umask):
    monkeypatch.chdir(tmp_path)
    before = os.umask(umask)
    try:
        assert main(tiny("run", "max_steps=1")) == 0
        assert main(["certify", "run", "digits", "--limit", "2", "--output", "c.json"]) == 0
        export_model(load_model("run/model"), ".")
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}
    assert sum(path.suffix == ".safetensors" for path in modes) == 3
