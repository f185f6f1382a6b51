"""Which separator, header and columns a table of file names and labels has."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ...errors import InputError
from ..files import is_image

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# In order of preference.
_LABEL_HEADERS = ("label", "labels", "labelname", "class", "classname", "classlabel", "category", "target")
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "phase", "usage")
_FILE_HEADER = re.compile("id|name|file|image|img|path|photo")
_SEPARATORS = ",;\t| "
_SNIFFED_ROWS = 100


class UnclearColumnsError(InputError):
    """The table names images, but may be about something else than their labels."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Layout:
    rows: list[Row]  # Without titles, headers and comments.
    header: list[str]  # Empty if there is none.
    file: int
    label: int | None
    split: int | None

    @property
    def is_for_labels(self) -> bool:
        """Whether the label column says so, or at least nothing says otherwise."""
        return self.label is not None and (not self.header or _names_a_label(self.header))


def read_layout(text: str, tests: Sequence[Callable[[str], bool]], origin: str) -> Layout | None:
    """None if no column names images. `tests` say whether a cell does, from the strictest to the laxest."""
    for is_file in tests:
        if found := _find_files(text, is_file):
            break
    else:
        return None
    separator, file = found
    try:
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise InputError(f"Cannot read {origin} ({error}). Check its quotes.") from error

    rows = [row for row in rows if _names_a_label(row.cells) or not _is_comment(row, file, is_file)]
    first = next(i for i, row in enumerate(rows) if is_image(row.cell(file)) or is_file(row.cell(file)))
    header, start = _find_header(rows, first, file)
    # Bare numbers are also epochs and counts, so they name images only under a fitting header.
    if (
        header
        and not is_image(rows[first].cell(file))
        and not _FILE_HEADER.search(_word(Row(0, header).cell(file)))
    ):
        return None
    rows = [row for row in rows[start:] if row.cells != header]
    return Layout(rows, header, file, *_label_and_split(rows, header, file, origin))


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Rows that hold something, without the spaces round cells or the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if any(cell.strip("-=") for cell in cells):
            yield Row(line, cells)
        line = reader.line_num + 1


def _find_files(text: str, is_file: Callable[[str], bool]) -> tuple[str, int] | None:
    """The separator and column under which the first rows name the most images."""
    best, best_score = None, (0, False, False, False)
    for separator in _SEPARATORS:
        try:
            rows = list(islice(_rows(text, separator), _SNIFFED_ROWS))
        except csv.Error:
            continue
        for column in range(max((len(row.cells) for row in rows), default=0)):
            files = {cell for row in rows if is_file(cell := row.cell(column))}
            is_headed = bool(_FILE_HEADER.search(_word(rows[0].cell(column))))
            divides = separator != " " and len(rows[-1].cells) > 1
            score = (len(files), any(map(is_image, files)), divides, is_headed)
            if files and score > best_score:
                best, best_score = (separator, column), score
    return best


def _find_header(rows: list[Row], first: int, file: int) -> tuple[list[str], int]:
    """The header and where the data starts. That may be above `first`, the first row that names an image."""
    for index in reversed(range(first)):
        if len(rows[index].cells) > 1 and _names_a_label(rows[index].cells):
            return rows[index].cells, index + 1
    below = [row for row in rows[first:] if not first or row.cells != rows[first - 1].cells]
    values = {(c, cell) for row in below for c, cell in enumerate(row.cells) if cell and c != file}
    # A row with a mistyped file name is no header: its label is in use.
    while first and not values.isdisjoint(enumerate(rows[first - 1].cells)):
        first -= 1
    width = min(2, len(below[0].cells))  # Titles have one cell.
    above = [row.cells for row in rows[:first] if row.cell(file) and len(row.cells) >= width]
    return (above[-1] if above else []), first


def _label_and_split(
    rows: list[Row], header: list[str], file: int, origin: str
) -> tuple[int | None, int | None]:
    words = {_word(cell): column for column, cell in reversed(list(enumerate(header))) if column != file}
    label = next((words[word] for word in _LABEL_HEADERS if word in words), None)
    width = max(len(row.cells) for row in rows)
    others = [c for c in range(width) if c not in (file, label) and any(row.cell(c) for row in rows)]
    if header and (wide := next((row for row in rows if len(row.cells) > len(header)), None)):
        raise InputError(
            f"Line {wide.line} of {origin} has more cells than the header. Name every column, and put "
            "quotes round a cell that holds the separator."
        )

    def holds_splits(column: int) -> bool:
        return all(row.cell(column).lower() in SPLIT_WORDS for row in rows)

    # "set" may head something else, while a slip in a column headed "split" must be reported.
    headed = [words[word] for word in _SPLIT_HEADERS if word in words]
    split = next((c for c in headed if any(row.cell(c).lower() in SPLIT_WORDS for row in rows)), None)
    split = words.get("split", split)
    if split is None and (label is not None or len(others) > 1):
        split = next(filter(holds_splits, others), None)
    if label is not None:
        return label, split

    others = [column for column in others if column != split]
    if len(others) > 1 or (header and others and not header[others[0]]):  # As pandas and R number rows.
        others = [column for column in others if not _counts_rows(rows, column)]
    if len(others) > 1:
        names = [repr(header[column]) if header else str(column + 1) for column in others]
        raise UnclearColumnsError(
            f"{origin} could have its labels in the columns {' or '.join(names)}. "
            "Give it a header that names one of them 'label'."
        )
    return (others[0] if others else None), split


def _counts_rows(rows: list[Row], column: int) -> bool:
    cells = [row.cell(column) for row in rows]
    return all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)


def _is_comment(row: Row, file: int, is_file: Callable[[str], bool]) -> bool:
    return row.cells[0].startswith("#") and not is_file(row.cell(file))


def _names_a_label(cells: list[str]) -> bool:
    return any(_word(cell) in _LABEL_HEADERS for cell in cells)


def _word(header: str) -> str:
    return re.sub("[^a-z]", "", unicodedata.normalize("NFKC", header).lower())
