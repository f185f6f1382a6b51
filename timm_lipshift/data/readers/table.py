"""One table of file names and labels, and optionally splits."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import unquote

from ...errors import InputError
from ...terminal import command_line
from . import parquet
from .files import FileTree, RelativePath, is_image
from .listing import SPLIT_WORDS, UNSPLIT, composed, split_in_name
from .table_layout import (
    JSON_SUFFIXES,
    Columns,
    Layout,
    NamesImage,
    Row,
    as_rows,
    choose_columns,
    holds_bits,
    marked,
    read_json,
    record_layout,
    text_layout,
    title,
    titles,
)

MAX_BYTES = 256_000_000

# What Excel's plain "CSV" means in one country or another. The file names on disk tell them apart.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950", "mac_roman", "cp850")
# As pandas, R, databases and spreadsheets write an empty cell or an error.
_NO_VALUE = re.compile(r"|NA|NaN|nan|[Nn]/[Aa]|NULL|null|#N/A|#[A-Z/0]+[!?]")
_FLOAT = re.compile(r"[0-9]+(\.0+|(\.[0-9]+)?[eE]\+0[0-9])")
_SEVERAL_LABELS = re.compile(r'\[".*", ?".*"\]|\{"choices":.*')

_ROOTED = re.compile(r"[\\/~]|[a-z][a-z0-9+]*:[\\/]", re.IGNORECASE)
_UPLOADED = re.compile(r"(^|[\\/])uploads?[\\/]", re.IGNORECASE)
# Label Studio puts this before the name of each file that it is sent.
_UPLOAD_TAG = re.compile("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[-_]|^[0-9a-f]{8}-")


class UnreadTableError(InputError):
    """Nothing shows that the file names images at all."""


@dataclass
class Table:
    """Faults are noted and not raised, since they matter only if the table is used."""

    origin: str
    path: RelativePath
    layout: Layout
    columns: Columns
    labels: dict[str, dict[RelativePath, str]] = field(default_factory=dict)  # By split. Empty for none.
    rows: dict[RelativePath, Row] = field(default_factory=dict)  # Of the images that exist.
    fault: str = ""
    missing: str = ""  # The message for the first name that fits no image.
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def label_of(self) -> dict[RelativePath, str]:
        return {path: label for part in self.labels.values() for path, label in part.items()}

    @property
    def has_labels(self) -> bool:
        return any(self.label_of.values())

    @property
    def description(self) -> str:
        kind = "one-hot columns" if len(self.columns.label) > 1 else "column"
        return f"the {kind} {titles(self.layout.header, self.columns.label)} of {self.origin}"

    def check(self, allow_missing: bool) -> None:
        if problem := ("" if allow_missing else self.missing) or self.fault:
            raise InputError(problem)


class FileFinder:
    """From a file name as a table spells it to the image that it means."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree

    def exact(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """The image at this very path, from the table's `folder`. Needs no list of the tree."""
        if not is_image(text):
            return []
        spelled = PurePosixPath(text.replace("\\", "/"))
        path = (*folder, *spelled.parts)
        if spelled.is_absolute():
            root = self.tree.root.absolute().as_posix()
            path = (spelled.relative_to(root) if spelled.is_relative_to(root) else spelled).parts
        while ".." in path[1:] and path[0] != ".." and len(folder) >= path.index(".."):
            index = path.index("..")  # Out of the table's folder, but still inside the tree.
            path = path[: index - 1] + path[index + 1 :]
        return [path] if self.tree.holds(path) else []

    def find(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """Every image that fits, also with other letter case, without its suffix, or by a path's end."""
        if found := self.exact(text, folder):
            return found
        return self._by_path(_key(text), folder) or self._from_elsewhere(text, folder)

    def _by_path(self, key: RelativePath, folder: RelativePath) -> list[RelativePath]:
        if found := self._by_end.get(key, []):
            nearest = [path for path in found if path[: -len(key)] == folder]
            return nearest or [path for path in found if path[: len(folder)] == folder] or found
        # A path from another machine, or from above the tree, ends with a whole path of the tree.
        for start in range(1, len(key)):
            ends = self._by_end.get(key[start:], [])
            if found := [path for path in ends if path[: -len(key[start:])] in ((), folder)]:
                return found
        return []

    def _from_elsewhere(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """By the end of a path or address whose folders are those of a labelling tool or another machine."""
        is_upload = bool(_UPLOADED.search(text))
        if not (is_upload or _ROOTED.match(text) or _UPLOAD_TAG.match(text)):
            return []
        address = text.partition("?d=")[2] or text.partition("?")[0]
        for key in dict.fromkeys((_key(text), _key(unquote(address)))):
            if not key or not is_image(key[-1]):
                continue
            for name in dict.fromkeys((key[-1], _UPLOAD_TAG.sub("", key[-1]))):
                for start in range(len(key)):
                    # A folder that tells images apart here must not be dropped: the image is missing.
                    above = key[start - 1 : start] if start else ()
                    if above and not is_upload and (above[0] in self._folders or split_in_name(above)):
                        break
                    if found := self._by_path((*key[start:-1], name), folder):
                        return found
                if is_upload and (found := self._by_uploaded_name.get(name, [])):
                    return found
        return []

    @cached_property
    def _folders(self) -> set[str]:
        return {_fold(name) for name in {name for path in self.tree.paths for name in path[:-1]}}

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[RelativePath]]:
        """Under the names that web frameworks give to uploads."""
        index = defaultdict(list)
        for path in self.tree.paths:
            if is_image(path[-1]):
                index[re.sub(r"[^-\w.]", "", _fold(path[-1]).replace(" ", "_"))].append(path)
        return index

    @cached_property
    def _by_end(self) -> dict[RelativePath, list[RelativePath]]:
        index = defaultdict(list)
        for path in self.tree.paths:
            if is_image(path[-1]):
                *folders, name = map(_fold, path)
                for start in range(len(path)):
                    index[(*folders[start:], name)].append(path)
                    index[(*folders[start:], name.rpartition(".")[0])].append(path)
        return index


def _key(text: str) -> RelativePath:
    return tuple(part for part in re.split(r"[\\/]", _fold(text)) if part not in ("", "."))


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", composed(text)).casefold()


def read(file: IO[bytes], origin: str, path: RelativePath, finder: FileFinder, column: str) -> Table | None:
    """None if no column looks like names of images. Names are relative to the folder of `path`."""
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UnreadTableError(f"{origin} is beyond the limit of {MAX_BYTES // 10**6} MB for a table.")
    reader = _Reader(origin, path, finder, column)
    if origin.lower().endswith(".parquet"):
        rows = as_rows(enumerate(parquet.read_records(content, origin)))
        return reader.read(partial(record_layout, rows), "Row")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with a BOM or without.
    except UnicodeDecodeError:
        return _read_code_page(content, reader)
    return reader.read_text(text)


def _read_code_page(content: bytes, reader: "_Reader") -> Table | None:
    """Take the first under which all the files exist, and warn if a class name is not ASCII."""
    for name in _CODE_PAGES:
        try:
            if (table := reader.read_text(content.decode(name))) and not table.missing:
                break
        except UnicodeDecodeError:
            continue
    else:
        name = _CODE_PAGES[0]
        if (table := reader.read_text(content.decode(name, "replace"))) is None:
            return None
    if labels := [label for label in table.label_of.values() if not label.isascii()]:
        table.warnings.insert(
            0,
            f"{table.origin} is not Unicode and was read as {name}, which gives class names such as "
            f"{min(labels)!r}. If that is wrong, save it as UTF-8.",
        )
    return table


@dataclass(frozen=True)
class _Reader:
    origin: str
    path: RelativePath
    finder: FileFinder
    column: str

    def read_text(self, text: str) -> Table | None:
        if not self.origin.lower().endswith(JSON_SUFFIXES):
            return self.read(lambda is_file: text_layout(text, is_file, self.origin), "Line")
        try:
            rows, unit = read_json(text, self.origin)
        except InputError as error:
            words = re.findall(r'"([^"\n]+)"', text[:100_000])
            if any(is_image(word) and self.finder.find(word, self.path[:-1]) for word in words):
                raise
            raise UnreadTableError(str(error)) from None
        return self.read(partial(record_layout, rows), unit)

    def read(self, find_layout: Callable[[NamesImage], Layout | None], unit: str) -> Table | None:
        finder, folder = self.finder, self.path[:-1]
        tests: tuple[NamesImage, ...] = (  # From the strictest to the laxest.
            lambda cell: bool(finder.exact(cell, folder)),
            lambda cell: is_image(cell) and bool(finder.find(cell, folder)),
            lambda cell: bool(finder.find(cell, folder)),
            is_image,
        )
        if (layout := next(filter(None, map(find_layout, tests)), None)) is None:
            return None
        columns = choose_columns(layout.rows, layout.header, layout.file, self.column, self.origin, unit)
        table = Table(self.origin, self.path, layout, columns)
        self._fill(table, unit)
        if columns.label and not columns.is_stated:
            table.warnings.append(
                f"{self.origin} has no column headed 'label', so {titles(layout.header, columns.label)} "
                "gives the labels."
            )
        return table

    def _fill(self, table: Table, unit: str) -> None:
        labels: dict[str, dict[RelativePath, str]] = defaultdict(dict)
        blank_lines: dict[str, int] = {}
        for row in table.layout.rows:
            where, name = f"{unit} {row.line} of {self.origin}", row.cell(table.layout.file)
            try:
                split = _split(row, table.columns, where)
                image = self._image(table, row, split, where)
                label = _label(row, table, where, is_chosen=bool(self.column))
                if labels[split].setdefault(image, label) != label:
                    raise InputError(
                        f"{where} labels {name!r} as {label!r}, but an earlier line says "
                        f"{labels[split][image]!r}. Give each image one label."
                    )
            except InputError as error:
                table.fault = table.fault or str(error)
            else:
                if not label:
                    blank_lines.setdefault(split, row.line)
        table.labels = dict(labels)
        for split, line in blank_lines.items():
            if any(labels[split].values()) and not table.fault:
                table.fault = f"{unit} {line} of {self.origin} has no label. Add one, or remove the line."

    def _image(self, table: Table, row: Row, split: str, where: str) -> RelativePath:
        name, folder = row.cell(table.layout.file), self.path[:-1]
        found = self.finder.find(name, folder)
        if len(found) > 1:  # Splits often number their files alike.
            hint = split_in_name(self.path) if split == UNSPLIT else split
            found = [path for path in found if hint and split_in_name(path[:-1]) == hint] or found
        if len(found) > 1:  # Another cell may name the folder. A number could do so by chance.
            words = {cell for cell in row.cells if not cell.isdigit()}
            found = [path for path in found if words.intersection(path[-2:-1])] or found
        if len(found) > 1:
            raise InputError(
                f"{where} names {name!r}, which could be {'/'.join(found[0])} or {'/'.join(found[1])}. "
                "Give the whole path."
            )
        if found:
            table.rows[found[0]] = row
            return found[0]
        message = (
            f"{where} names {name[:200]!r}, which is not an image in {self.finder.tree.root.absolute()}. "
            "Correct the line, or remove it."
        )
        if not name:
            raise InputError(message)
        table.missing = table.missing or message
        return (*folder, *name.replace("\\", "/").split("/"))


def _split(row: Row, columns: Columns, where: str) -> str:
    if columns.split is None:
        return UNSPLIT
    if (word := row.cell(columns.split)).lower() not in SPLIT_WORDS:
        raise InputError(f"{where} has the split {word!r}. Write train, val or test.")
    return SPLIT_WORDS[word.lower()]


def _label(row: Row, table: Table, where: str, is_chosen: bool) -> str:
    header, columns = table.layout.header, table.columns.label
    if header and len(row.cells) > len(header):
        raise InputError(
            f"{where} has more cells than the header. Name every column, and put quotes round a cell that "
            "holds the separator."
        )
    if len(columns) > 1:
        ones = marked(row, columns)
        if len(ones) > 1 or not holds_bits(row, columns):
            raise InputError(f"{where} must have a 1 in one of {titles(header, columns)}, and 0 in the rest.")
        return title(header, ones[0]) if ones else ""
    label = row.cell(columns[0]) if columns else ""
    if re.search("[\0-\x1f]", label):
        raise InputError(f"{where} has the label {label[:40]!r}, with a control character. Check its quotes.")
    if _SEVERAL_LABELS.fullmatch(label) and not is_chosen:
        raise InputError(
            f"{where} has several labels, {label[:80]}. Give each image one, or make each such list a class "
            f"with --labels {command_line([title(header, columns[0])])}."
        )
    if _FLOAT.fullmatch(label) and float(label).is_integer():  # As pandas and NumPy write class numbers.
        return str(int(float(label)))
    return "" if _NO_VALUE.fullmatch(label) else label.replace("\N{NO-BREAK SPACE}", " ")
