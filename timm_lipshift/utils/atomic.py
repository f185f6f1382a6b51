"""Writes that an error or a kill cannot tear, and locks that a kill cannot leave held."""

import ctypes
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

_PREFIX = ".partial-"
# Some shared file systems keep each machine's locks to itself, so drafts say which machine made them.
_MACHINE = f"on-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:16]}"
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60
_UNFINISHED = ".unfinished"
_LEASE_SECONDS = 30.0


@contextmanager
def atomic_write(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Give a path to write a file to. It becomes `target` only once it is whole and on disk.

    The draft lies in a new hidden folder beside the target, and those of killed processes are cleared. A
    caller that is alone in a folder on the same file system can name it as `scratch` instead.
    """
    with _shared_scratch(target.parent) if scratch is None else _own_scratch(scratch) as folder:
        draft = folder / target.name
        yield draft
        _settle(draft, folder)
        target.parent.mkdir(exist_ok=True)
        draft.replace(target)
        _flush(target.parent)


@contextmanager
def atomic_folder(target: Path, key: str, replaced: Collection[str]) -> Iterator[Path]:
    """Give a folder to fill. Its files then take the place of those `replaced` in `target`; others stay.

    After a kill, `target` holds all of the old files or all of the new. Where folders cannot be swapped, it
    may instead be `is_unfinished`, and lack the file `key` that readers open first.
    """
    target = target.resolve()
    is_movable = not target.exists() or (
        os.access(target.parent, os.W_OK) and not os.path.ismount(target) and target != Path.cwd()
    )
    with _shared_scratch(target.parent if is_movable else target) as folder:
        (draft := folder / "draft").mkdir()
        yield draft
        for path in draft.iterdir():
            _settle(path, folder)
        _flush(draft)
        names = [path.name for path in draft.iterdir()]
        if not target.exists():
            draft.replace(target)
        elif not (is_movable and _swap(draft, target, {*replaced, *names, _UNFINISHED})):
            (target / _UNFINISHED).touch()
            for name in (key, *replaced):
                (target / name).unlink(missing_ok=True)
            _flush(target)
            for name in sorted(names, key=lambda name: name == key):
                shutil.move(draft / name, target / name)
                _flush(target / name)
            (target / _UNFINISHED).unlink()
        _flush(target)
        _flush(target.parent)


def is_unfinished(folder: Path) -> bool:
    """Say whether a folder holds nothing yet, or what a killed `atomic_folder` left."""
    return (folder / _UNFINISHED).exists() or all(path.name.startswith(_PREFIX) for path in folder.glob("*"))


def _swap(draft: Path, target: Path, replaced: Collection[str]) -> bool:
    """Exchange two folders in one step, which Python has no call for. Say whether that could be done."""
    kept = [path for path in target.iterdir() if path.name not in replaced]
    if sys.platform != "linux" or any(path.is_dir() for path in kept):
        return False
    try:
        os.chown(draft, target.stat().st_uid, target.stat().st_gid)
        shutil.copystat(target, draft)
        for path in kept:
            os.link(path, draft / path.name, follow_symlinks=False)
        here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
        return not ctypes.CDLL(None).renameat2(here, bytes(draft), here, bytes(target), exchange)
    except (OSError, AttributeError):
        return False


def _settle(file: Path, new_folder: Path) -> None:
    """safetensors makes its files private. A new folder shows what the umask allows."""
    with suppress(OSError):  # some file systems have no modes
        file.chmod(new_folder.stat().st_mode & 0o666)
    _flush(file)


@contextmanager
def exclusive(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that ends with its process. Unless told to `wait` for a living holder, raise `Timeout`."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise
    except OSError:
        # Without flock, a plain marker would outlive a holder on another machine. A lease runs out.
        lock = SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=-1 if wait else 1.5 * _LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()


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
