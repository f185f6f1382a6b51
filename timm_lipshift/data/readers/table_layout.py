"""Where the header and the data of a table are, and which column names images."""

import re
from dataclasses import dataclass

from ..files import is_image
from .table_columns import is_label_header
from .table_text import FILE_HEADER, SNIFFED_ROWS, NamesImage, Row, file_columns, header_word, read_rows

_PLAIN_FILE_HEADER = re.compile("(image|img|file|photo)?(id|name|path|file|filename)?")


@dataclass(frozen=True)
class Layout:
    rows: list[Row]  # Without titles, headers and comments.
    header: list[str]  # Empty if there is none.
    file: int


def text_layout(text: str, is_file: NamesImage, origin: str) -> Layout | None:
    """None if no column names images."""
    if not (found := read_rows(text, is_file, origin)):
        return None
    rows, file = found
    rows = [row for row in rows if _names_a_label(row.cells) or not _is_comment(row, file, is_file)]
    names = (row.cell(file) for row in rows)
    first = next((index for index, name in enumerate(names) if is_image(name) or is_file(name)), None)
    if first is None:
        return None
    header, start = _find_header(rows, first, file)
    return _checked(Layout([row for row in rows[start:] if row.cells != header], header, file))


def record_layout(rows: list[Row], is_file: NamesImage) -> Layout | None:
    """The same for rows of which the first is known to be the header."""
    scores = dict(file_columns(rows[:SNIFFED_ROWS], is_file))
    if not scores or len(rows) < 2:
        return None
    return _checked(Layout(rows[1:], rows[0].cells, max(scores, key=scores.__getitem__)))


def _checked(layout: Layout) -> Layout | None:
    """Bare numbers are also epochs, counts and classes, so they name images only under a fitting header."""
    if not layout.header or any(is_image(row.cell(layout.file)) for row in layout.rows[:SNIFFED_ROWS]):
        return layout
    title = Row(0, layout.header).cell(layout.file)
    return layout if FILE_HEADER.search(header_word(title)) and not is_label_header(title) else None


def _find_header(rows: list[Row], first: int, file: int) -> tuple[list[str], int]:
    """The header and where the data starts. That may be above `first`, the first row that names an image."""
    for index in reversed(range(first)):
        if len(rows[index].cells) > 1 and _names_a_label(rows[index].cells):
            return rows[index].cells, index + 1
    below = [row for row in rows[first:] if not first or row.cells != rows[first - 1].cells]
    values = {(c, cell) for row in below for c, cell in enumerate(row.cells) if cell and c != file}
    # A row with a mistyped file name is no header: its label is in use.
    while first and not _heads_files(rows[first - 1].cell(file)):
        if values.isdisjoint(enumerate(rows[first - 1].cells)):
            break
        first -= 1
    width = min(2, len(below[0].cells))  # Titles have one cell.
    above = [row.cells for row in rows[:first] if row.cell(file) and len(row.cells) >= width]
    return (above[-1] if above else []), first


def _heads_files(cell: str) -> bool:
    word = header_word(cell)
    return bool(word and _PLAIN_FILE_HEADER.fullmatch(word)) and not re.search(r"\d", cell)


def _is_comment(row: Row, file: int, is_file: NamesImage) -> bool:
    return row.cells[0].startswith("#") and not is_file(row.cell(file))


def _names_a_label(cells: list[str]) -> bool:
    return any(map(is_label_header, cells))
