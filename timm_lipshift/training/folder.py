"""A run's folder: who may write to it, and writes that a kill cannot tear."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..errors import InputError

_CONTENTS = ("config.yaml", "checkpoint", "model", "results.json")


def holds_run(output: Path) -> bool:
    return any((output / name).exists() for name in _CONTENTS)


def check_usable(output: Path, resume: bool) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"The output, {output}, is a file and not a folder")
    if not holds_run(output):
        return
    if not resume:
        raise InputError(
            f"{output} already holds a run. Continue it with --resume, or choose another --output"
        )
    if not (output / "config.yaml").exists() and not (output / "checkpoint").exists():
        raise InputError(f"There is nothing to resume: {output} has no checkpoint. Choose another --output")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run leaves none to clear."""
    output.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another run is using {output} now. Wait for it, stop it, or choose another --output"
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(output: Path, target: Path) -> Iterator[Path]:
    """Give a path to write a file or a folder to. It becomes `target` only once it is whole and on disk."""
    scratch = output / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)  # what a killed run left
    try:
        scratch.mkdir(parents=True)
        draft = scratch / target.name
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        target.parent.mkdir(exist_ok=True)
        if draft.is_dir() and target.is_dir():  # no system call swaps folders everywhere
            for path in list(draft.iterdir()):
                path.replace(target / path.name)
        else:
            draft.replace(target)
        _flush(target.parent)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Could not write {target} ({error}). Any earlier checkpoint is intact: "
            "put that right, then continue with --resume"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(output: Path, name: str, text: str) -> None:
    with replacing(output, output / name) as draft:
        draft.write_text(text, encoding="utf-8")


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
