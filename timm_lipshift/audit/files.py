"""Write the commands' text files: whole, never over a stranger's file, and with names kept as text."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from ..errors import InputError
from ..utils.atomic import atomic_write

_MARK = "\ufeff"  # without it, Excel misreads names in other scripts


def require_replaceable(path: Path, opening: str) -> None:
    """Only an empty file, or an earlier output of the same kind, is ever replaced."""
    if path.is_dir():
        raise InputError(f"The output, {path}, is a folder and not a file")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(opening.encode())) not in (opening.encode(), b""):
                raise InputError(f"{path} exists, and this command did not write it. Choose another --output")


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The file appears whole or not at all."""
    with (
        atomic_write(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def csv_opening(header: Sequence[str]) -> str:
    """Give what `write_csv` starts a file with, for a header of plain words."""
    return _MARK + ",".join(header)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        file.write(_MARK)
        csv.writer(file).writerows(map(_as_text, row) for row in chain([header], rows))


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running a name as a formula."""
    if isinstance(cell, str) and (cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r")):
        return f"'{cell}"
    return cell
