"""From the bytes of a CSV, JSON, workbook or parquet file to rows of text cells."""

import csv
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from ...errors import InputError
from . import parquet
from .words import split_of_word

MAX_BYTES = 256_000_000
SEPARATORS = ",;\t| "
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

# With more to choose from, short files are misread.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_CELLS = 50_000_000
# Label Studio stores these beside the answers of its users.
_NOT_ANSWERS = ("predictions", "prediction", "drafts")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    unit: str  # What the rows' numbers count.
    header: list[str] | None = None  # None where it would be among the rows, if there is one.
    name: str = ""


def decode_text(content: bytes, origin: str) -> tuple[str, bool]:
    """The text, and whether it was Unicode."""
    # Other encodings are hardly ever valid UTF-8, but for UTF-16 and UTF-32, which hold zeros.
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig"), True
    if (match := from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()) is None:
        raise InputError(f"{origin} is not text in a known encoding. Save it as UTF-8.")
    return str(match), match.encoding != "cp1252"


def _filled(rows: Iterable[tuple[int, Iterable[str]]]) -> list[Row]:
    """Without the spaces round cells, the empty cells at the end, and the rows that are blank or a rule."""
    found = []
    for line, cells in rows:
        tidy = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        while tidy and not tidy[-1]:
            tidy.pop()
        if any(cell.strip("-=") for cell in tidy):
            found.append(Row(line, tidy))
    return found


def split_lines(lines: Iterable[str], separator: str) -> list[Row]:
    """Each line by itself, so that a stray quote hides no other."""
    starts = (line[: csv.field_size_limit()] for line in lines)
    return _filled(
        (0, next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for line in starts
    )


def read_csv(lines: list[str], separator: str, origin: str) -> Sheet:
    reader, rows, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} of {origin} cannot be read ({error}). Check its quotes.") from error
    return Sheet(_filled(rows), "Line")


def read_workbook(content: bytes, origin: str) -> list[Sheet]:
    import openpyxl

    sheets, count = [], 0
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 10**6} MB")
        for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True):
            sheet.reset_dimensions()  # Some programs store wrong ones.
            rows = []
            for line, values in enumerate(sheet.values, 1):
                if (count := count + len(values) + 1) > _MOST_CELLS:
                    raise ValueError(f"it has more than {_MOST_CELLS:,} cells")
                rows += _filled([(line, ("" if value is None else str(value) for value in values))])
            sheets.append(Sheet(rows, "Row", name=sheet.title))
    except Exception as error:  # A damaged workbook can raise any type.
        raise InputError(
            f"{origin} cannot be read as a workbook ({error}). Save it as .xlsx or CSV."
        ) from error
    return sheets or [Sheet([], "Row")]


def read_parquet(content: bytes, origin: str) -> Sheet:
    return _from_records(enumerate(parquet.read_records(content, origin)), "Row")


def read_json(text: str, origin: str) -> Sheet:
    """JSON and JSON Lines, as data set hubs and labelling tools export them."""
    line, records = 0, []
    try:
        try:
            return _from_records(enumerate(_records(json.loads(text)), 1), "Entry")
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and origin.lower().endswith(".json"):
                raise
        for line, entry in enumerate(io.StringIO(text, newline=None), 1):
            if entry := entry.lstrip("\ufeff").strip():
                records.append((line, json.loads(entry)))
        return _from_records(records, "Line")
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {line or error.lineno} of {origin} is not JSON ({error.msg}). Correct it."
        ) from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to be a table of labels.") from None


def _records(value: Any) -> list[Any]:
    """A list of records, a list or map under a key such as `train`, a map of names, or COCO."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else []
    if coco := _coco(value):
        return coco
    # A class may be called "train", and is then one of many lists.
    keys = [key for key, inner in value.items() if isinstance(inner, dict | list)]
    if (splits := list(filter(split_of_word, keys))) and (len(splits) > 1 or splits == keys):
        return [{**_fields(item), "split": key} for key in splits for item in _records(value[key])]
    lists = [
        inner
        for inner in value.values()
        if inner and isinstance(inner, list) and isinstance(inner[0], dict | list)
    ]
    if lists:
        return [item for inner in lists for item in inner]
    if len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
        return _records(inner)
    return [
        {"file": key, **item} if isinstance(item, dict) else [key, item]
        for key, inner in value.items()
        for item in (inner if isinstance(inner, list) else [inner])
    ]


def _coco(whole: dict[str, Any]) -> list[Any]:
    try:
        images = {image["id"]: image for image in whole["images"]}
        names = {category["id"]: category["name"] for category in whole["categories"]}
        return [
            {**images[note["image_id"]], "id": None, "label": names[note["category_id"]]}
            for note in whole["annotations"]
        ]
    except (KeyError, TypeError):
        return []


def _fields(item: Any) -> dict[Any, Any]:
    """Columns without a heading go by a number."""
    return item if isinstance(item, dict) else dict(enumerate(item if isinstance(item, list) else [item]))


def _from_records(records: Iterable[tuple[int, Any]], unit: str) -> Sheet:
    """Nested keys become columns such as `data.image`. A cell with several values is a JSON list."""
    columns: dict[Any, int] = {}
    rows = []
    for number, record in records:
        values = defaultdict(list)
        for key, value in _leaves(_fields(record), ""):
            values[columns.setdefault(key, len(columns))].append(value)
        rows.append((number, [_cell(values[column]) for column in range(max(values, default=-1) + 1)]))
    return Sheet(_filled(rows), unit, [key if isinstance(key, str) else "" for key in columns])


def _leaves(value: Any, key: Any) -> Iterator[tuple[Any, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _NOT_ANSWERS:
                yield from _leaves(inner, name if key == "" else f"{key}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, "" if value is None else str(value).strip()


def _cell(values: list[str]) -> str:
    return json.dumps(values, ensure_ascii=False) if len(set(values)) > 1 else "".join(values[:1])
