"""Writes that an error or a kill cannot tear."""

import hashlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".partial-"
# Some shared file systems keep each machine's locks to itself, so drafts say which machine made them.
_MACHINE = f"on-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:16]}"
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60


@contextmanager
def atomic_write(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Give a path to write a file or a folder to. It becomes `target` only once it is whole and on disk.

    The draft lies in a new hidden folder beside the target, and those of killed processes are cleared. A
    caller that is alone in a folder on the same file system can name it as `scratch` instead.
    """
    with _shared_scratch(target.parent) if scratch is None else _own_scratch(scratch) as folder:
        draft = folder / target.name
        yield draft
        # safetensors makes its files private. A new folder shows what the umask allows.
        mode = folder.stat().st_mode & 0o666
        for path in (*draft.rglob("*"), draft):
            if path.is_file():
                with suppress(OSError):  # some file systems have no modes
                    path.chmod(mode)
            _flush(path)
        target.parent.mkdir(exist_ok=True)
        if draft.is_dir() and target.is_dir():  # no system call swaps folders everywhere
            for path in list(draft.iterdir()):
                path.replace(target / path.name)
        else:
            draft.replace(target)
        _flush(target.parent)


@contextmanager
def _own_scratch(scratch: Path) -> Iterator[Path]:
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _shared_scratch(parent: Path) -> Iterator[Path]:
    """Its writer holds a lock, which the system frees when the writer dies."""
    parent.mkdir(parents=True, exist_ok=True)
    for leftover in parent.glob(_PREFIX + "[a-z0-9_]" * 8):
        with suppress(OSError, NotImplementedError):  # in use, another user's, or cleared just now
            _clear_if_abandoned(leftover)
    scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    lock = FileLock(scratch / ".lock", timeout=0)
    try:
        with suppress(OSError, NotImplementedError):  # where nobody can lock, nobody clears
            lock.acquire()
        (scratch / _MACHINE).mkdir()  # only now, so that a free lock beside it means a dead writer
        yield scratch / _MACHINE
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def _clear_if_abandoned(scratch: Path) -> None:
    if scratch.is_symlink() or not scratch.is_dir():
        return
    if not (scratch / _MACHINE).is_dir():  # another machine's, or from a release that took no lock
        touched = max(path.lstat().st_mtime for path in (scratch, *scratch.rglob("*")))
        if time.time() - touched < _ABANDONED_AFTER_SECONDS:
            return
    with FileLock(scratch / ".lock", timeout=0):
        pass  # Windows cannot remove a lock that is held
    shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not is_folder:  # Windows and some network file systems cannot flush a folder
            raise
