"""JSON and JSON Lines, as data set hubs and labelling tools export them, in the shape of a table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import InputError
from .table_text import Row

SUFFIXES = (".json", ".jsonl", ".ndjson")
# Label Studio stores these beside the answers of its users.
_NOT_ANSWERS = ("predictions", "prediction", "drafts")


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
