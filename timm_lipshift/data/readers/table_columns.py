"""Which columns of a table hold the labels, and which the splits."""

import re
from dataclasses import dataclass, replace

from ..labels import composed
from ..listing import SPLIT_WORDS
from ..survey import examples
from .table_text import Row, header_word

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


@dataclass(frozen=True)
class Columns:
    label: tuple[int, ...] = ()  # Several are one-hot.
    split: int | None = None
    is_stated: bool = False  # The user or the header says that `label` holds labels.
    candidates: tuple[int, ...] = ()  # Those that could hold labels, `label` among them.
    doubt: str = ""  # Why there is no `label`, although there are other columns.


def choose(rows: list[Row], header: list[str], file: int, wanted: str, origin: str, unit: str) -> Columns:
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
