"""Writes that an error or a kill cannot tear."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafting(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Give a path to write a file or a folder to. It becomes `target` only once it is whole and on disk.

    The draft lies in a new hidden folder beside the target. A caller that is alone in a folder on the same
    file system can name it as `scratch`, which clears what a killed process left there.
    """
    if scratch is None:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    else:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
    try:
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
    finally:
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
