"""From the text of a table to its rows, its header, and the columns of file names, labels and splits."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from ...errors import InputError
from .files import is_image
from .listing import SPLIT_WORDS, composed, examples

FILE_HEADER = re.compile("id|name|file|image|img|path|photo")
SNIFFED_ROWS = 100
_SEPARATORS = ",;\t| "

NamesImage = Callable[[str], bool]

_PLAIN_FILE_HEADER = re.compile("(image|img|file|photo)?(id|name|path|file|filename)?")

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Label Studio stores these beside the answers of its users.
_NOT_ANSWERS = ("predictions", "prediction", "drafts")

# In order of preference.
_LABEL_HEADERS = (
    *("label", "labels", "labelname", "class", "classname", "classlabel", "category", "target"),
    *("categoryname", "classid", "classindex", "labelid", "categoryid", "groundtruth", "choice", "choices"),
    *("diagnosis", "dx"),
)
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "phase", "usage")
_NOT_LABELS = re.compile(
    "(image|img|file)?(width|height|bytes|caption|text|prompt|description|notes?|comments?|url|md|sha|hash"
    "|date|time|timestamp|licen[cs]e|[xy](min|max)|roi[xy])|filesize"
)
_ZERO, _ONE = (
    re.compile(rf"{digit}(\.0*)?(e\+0+)?|{word}", re.I) for digit, word in (("0", "false|"), ("1", "true"))
)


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
    heading = Row(0, layout.header).cell(layout.file)
    return layout if FILE_HEADER.search(header_word(heading)) and not is_label_header(heading) else None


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


# The rows of a CSV or TSV table, under the separator with which it names images.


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


# JSON and JSON Lines, as data set hubs and labelling tools export them, in the shape of a table.


def read_json(text: str, origin: str) -> tuple[list[Row], str]:
    """A header and the rows below it, and the word for what the rows' numbers count."""
    try:
        try:
            whole = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and origin.lower().endswith(".json"):
                raise InputError(
                    f"Line {error.lineno} of {origin} is not JSON ({error.msg}). Correct it."
                ) from None
            return as_rows(_lines(text, origin)), "Line"
        return as_rows(enumerate(_records(whole), 1)), "Entry"
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to be a table of labels.") from None


def as_rows(records: Iterable[tuple[int, Any]]) -> list[Row]:
    """Nested keys become columns such as `data.image`. A cell with several values is a JSON list."""
    columns: dict[str, int] = {}
    rows = []
    for number, record in records:
        values = defaultdict(list)
        for key, value in _leaves(_fields(record), ""):
            values[columns.setdefault(key, len(columns))].append(value)
        if values:
            rows.append(Row(number, [_cell(values[column]) for column in range(max(values) + 1)]))
    return [Row(0, list(columns)), *rows]


def _lines(text: str, origin: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"Line {number} of {origin} is not JSON ({error.msg}). Correct it."
                ) from None


def _records(whole: Any) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else []
    if coco := _coco(whole):
        return coco
    lists = {
        key: value
        for key, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
    }
    if len(lists) == 1:
        return next(iter(lists.values()))
    if lists:  # Such as one for each split.
        return [{"set": key, **_fields(item)} for key, items in lists.items() for item in items]
    if len(whole) == 1 and isinstance(inner := next(iter(whole.values())), dict):
        return _records(inner)
    return [
        {"file": key, **value} if isinstance(value, dict) else [key, value] for key, value in whole.items()
    ]


def _fields(item: Any) -> dict[str, Any]:
    if isinstance(item, list) and len(item) == 2:
        return {"file": item[0], "label": item[1]}
    return item if isinstance(item, dict) else {}


def _coco(whole: dict[str, Any]) -> list[Any]:
    try:
        files = {image["id"]: image["file_name"] for image in whole["images"]}
        names = {category["id"]: category["name"] for category in whole["categories"]}
        return [[files[note["image_id"]], names[note["category_id"]]] for note in whole["annotations"]]
    except (KeyError, TypeError):
        return []


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _NOT_ANSWERS:
                yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, "" if value is None else str(value).strip()


def _cell(values: list[str]) -> str:
    return json.dumps(values, ensure_ascii=False) if len(set(values)) > 1 else "".join(values[:1])


# Which columns hold the labels, and which the splits.


@dataclass(frozen=True)
class Columns:
    label: tuple[int, ...] = ()  # Several are one-hot.
    split: int | None = None
    is_stated: bool = False  # The user or the header says that `label` holds labels.
    candidates: tuple[int, ...] = ()  # Those that could hold labels, `label` among them.
    doubt: str = ""  # Why there is no `label`, although there are other columns.


def choose_columns(
    rows: list[Row], header: list[str], file: int, wanted: str, origin: str, unit: str
) -> Columns:
    """`wanted` is the user's choice. If the table lacks it, there is no label."""
    width = max(len(header), *(len(row.cells) for row in rows))
    others = [c for c in range(width) if c != file and any(row.cell(c) for row in rows)]
    stated = _wanted(header, width, file, wanted) if wanted else _headed(header, file)
    split = _split(rows, header, [c for c in range(width) if c not in (file, *stated)], others, bool(stated))
    if wanted:
        return Columns(stated, split, bool(stated), stated)

    others = [column for column in others if column != split]
    bits = tuple(c for c in others if header and all(map(_is_bit, {row.cell(c) for row in rows})))
    marks = [len(marked(row, bits)) for row in rows] if len(bits) > 1 else []
    # A class may be called "target", like a column of labels.
    if len(stated) == 1 and not (len(bits) > 2 and stated[0] in bits and set(marks) == {1}):
        return Columns(stated, split, True, stated)

    candidates = stated if stated and not set(stated) <= set(bits) else _candidates(rows, header, others)
    found = Columns(split=split, candidates=candidates)
    if marks and set(candidates) <= set(bits) and 1 in marks:
        if max(marks) == 1:
            return replace(found, label=bits, is_stated=True)
        line = next(row.line for row, count in zip(rows, marks, strict=True) if count > 1)
        doubt = (
            f"{unit} {line} of {origin} marks several of {titles(header, bits)}, but an image has one class. "
            "Correct it, or name the columns to use with --labels COLUMN or --labels A,B,C."
        )
        return replace(found, doubt=doubt, is_stated=2 * marks.count(1) > len(marks))
    if len(candidates) == 1:
        return replace(found, label=candidates, is_stated=not header)
    if candidates:
        names = examples([titles(header, (column,)) for column in candidates], most=12, between=" or ")
        option = "--labels COLUMN" + ", or one-hot columns with --labels A,B,C" * bool(marks)
        doubt = f"{origin} could have its labels in the columns {names}. Choose with {option}."
        return replace(found, doubt=doubt, is_stated=bool(stated))
    if header and others:
        names = titles(header, tuple(others))
        doubt = f"{origin} seems to have no labels, only {names}. --labels COLUMN takes one."
        return replace(found, doubt=doubt)
    return found


def marked(row: Row, columns: tuple[int, ...]) -> list[int]:
    return [column for column in columns if _ONE.fullmatch(row.cell(column))]


def holds_bits(row: Row, columns: tuple[int, ...]) -> bool:
    return all(_is_bit(row.cell(column)) for column in columns)


def _is_bit(cell: str) -> bool:
    return bool(_ZERO.fullmatch(cell) or _ONE.fullmatch(cell))


def title(header: list[str], column: int) -> str:
    """A column without a header goes by its number."""
    return Row(0, header).cell(column) or str(column + 1)


def titles(header: list[str], columns: tuple[int, ...]) -> str:
    return examples([repr(title(header, column)) for column in columns], most=12)


def is_label_header(cell: str) -> bool:
    return _key(cell) in _LABEL_HEADERS


def _key(cell: str) -> str:
    """Of a nested key such as `value.choices`, the last part says what it holds."""
    last = header_word(cell.rpartition(".")[2])
    return last if last in _LABEL_HEADERS and header_word(cell) not in _LABEL_HEADERS else header_word(cell)


def _wanted(header: list[str], width: int, file: int, wanted: str) -> tuple[int, ...]:
    names = {column: composed(title(header, column)) for column in range(width) if column != file}

    def find(name: str) -> int | None:
        exact = [column for column in names if names[column] == name]
        alike = [column for column in names if names[column].casefold() == name.casefold()]
        numbered = [column for column in names if str(column + 1) == name]
        return next(iter(exact or alike or numbered), None)

    for parts in ([wanted], wanted.split(",")):
        found = [column for part in parts if (column := find(composed(part.strip()))) is not None]
        if len(found) == len(parts):
            return tuple(dict.fromkeys(found))
    return ()


def _headed(header: list[str], file: int) -> tuple[int, ...]:
    """The columns under the best header for labels. `class1` and `class2` are equally good."""
    for word in _LABEL_HEADERS:
        if found := [column for column, cell in enumerate(header) if column != file and _key(cell) == word]:
            return tuple([column for column in found if not re.search(r"\d", header[column])] or found)
    return ()


def _split(
    rows: list[Row], header: list[str], free: list[int], filled: list[int], has_label: bool
) -> int | None:
    words = {header_word(header[column]): column for column in reversed(free) if column < len(header)}
    if "split" in words:  # "set" may head something else, while a slip under "split" must be reported.
        return words["split"]
    for column in (words[word] for word in _SPLIT_HEADERS if word in words):
        if any(row.cell(column).lower() in SPLIT_WORDS for row in rows):
            return column
    others = [column for column in filled if column in free]
    if not has_label and len(others) < 2:
        return None
    return next((c for c in others if all(row.cell(c).lower() in SPLIT_WORDS for row in rows)), None)


def _candidates(rows: list[Row], header: list[str], others: list[int]) -> tuple[int, ...]:
    names = Row(0, header)
    if len(others) > 1 or (header and others and not names.cell(others[0])):  # As pandas and R number rows.
        others = [column for column in others if not _counts_rows(rows, column)]
    return tuple(column for column in others if not _NOT_LABELS.fullmatch(header_word(names.cell(column))))


def _counts_rows(rows: list[Row], column: int) -> bool:
    cells = [row.cell(column) for row in rows]
    return all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)
