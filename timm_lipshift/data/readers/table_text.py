"""The rows of a CSV or TSV table, under the separator with which it names images."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ...errors import InputError
from ..files import is_image

FILE_HEADER = re.compile("id|name|file|image|img|path|photo")
SNIFFED_ROWS = 100
_SEPARATORS = ",;\t| "

NamesImage = Callable[[str], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(text: str, is_file: NamesImage, origin: str) -> tuple[list[Row], int] | None:
    """The rows that hold something, and the column that names images. None if no column does."""
    lines = io.StringIO(text, newline="").readlines()
    best, best_score = None, (0, False, False, False)
    for separator in _SEPARATORS:
        # A stray quote near the top hides every name from a reader that heeds quotes.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if '"' in text else (csv.QUOTE_MINIMAL,):
            try:
                starts = (line[: csv.field_size_limit()] for line in lines)
                rows = list(islice(_rows(starts, separator, quoting), SNIFFED_ROWS))
            except csv.Error:
                continue
            divides = separator != " " and bool(rows) and len(rows[-1].cells) > 1
            for column, (count, has_suffixes, is_headed) in file_columns(rows, is_file):
                if (score := (count, has_suffixes, divides, is_headed)) > best_score:
                    best, best_score = (separator, column), score
    if best is None:
        return None
    return list(_checked_rows(lines, *best, is_file, origin)), best[1]


def file_columns(rows: list[Row], is_file: NamesImage) -> Iterator[tuple[int, tuple[int, bool, bool]]]:
    """Each column that names images, with a score of how surely it is meant to."""
    for column in range(max((len(row.cells) for row in rows), default=0)):
        if files := set(filter(is_file, {row.cell(column) for row in rows})):
            is_headed = bool(FILE_HEADER.search(header_word(rows[0].cell(column))))
            yield column, (len(files), any(map(is_image, files)), is_headed)


def header_word(header: str) -> str:
    return re.sub("[^a-z]", "", unicodedata.normalize("NFKC", header).lower())


def _checked_rows(
    lines: list[str], separator: str, file: int, is_file: NamesImage, origin: str
) -> Iterator[Row]:
    """A cell in quotes may span lines, but not lines that are rows themselves."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            row, spanned = Row(start + 1, _tidy(cells)), lines[start : reader.line_num]
            if len(spanned) > 1 and (lost := _lost_name(spanned, separator, file, row, is_file)):
                raise InputError(
                    f"Line {row.line} of {origin} opens a quote that it does not close, which hides the "
                    f"line for {lost[:200]!r}. Check its quotes."
                )
            if _holds_something(row.cells):
                yield row
            start = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Line {start + 1} of {origin} cannot be read ({error}). Check its quotes."
        ) from error


def _lost_name(lines: list[str], separator: str, file: int, whole: Row, is_file: NamesImage) -> str | None:
    for line in lines:
        for row in (*_rows([line], separator, csv.QUOTE_MINIMAL), *_rows([line], separator, csv.QUOTE_NONE)):
            name = row.cell(file)
            is_row = len(row.cells) >= min(2, len(whole.cells)) and name != whole.cell(file)
            if is_row and (is_image(name) or is_file(name)):
                return name
    return None


def _rows(lines: Iterable[str], separator: str, quoting: int) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]
    for cells in reader:
        cells = _tidy(cell.strip('"') if quoting == csv.QUOTE_NONE else cell for cell in cells)
        if _holds_something(cells):
            yield Row(reader.line_num, cells)


def _tidy(cells: Iterable[str]) -> list[str]:
    """Without the spaces round cells, or the empty cells at the end."""
    tidy = [cell.strip().strip("\ufeff\u200b") for cell in cells]
    while tidy and not tidy[-1]:
        tidy.pop()
    return tidy


def _holds_something(cells: list[str]) -> bool:
    return any(cell.strip("-=") for cell in cells)
