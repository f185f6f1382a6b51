"""CSV and TSV tables of file names and labels, and optionally splits."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import InputError
from ..files import FileTree, RelativePath, is_image, list_folder
from ..listing import UNSPLIT, Listing, Listings, last_word_in
from ..stored_images import ImageFiles
from .file_finder import FileFinder
from .table_layout import SPLIT_WORDS, Layout, Row, read_layout

SUFFIXES = (".csv", ".tsv", ".tab")
MAX_BYTES = 256_000_000

# What Excel's plain "CSV" means in one country or another. The file names on disk tell them apart.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950", "mac_roman", "cp850")
# As pandas, R, databases and spreadsheets write an empty cell or an error.
_NO_VALUE = re.compile(r"|NA|NaN|nan|[Nn]/[Aa]|NULL|null|#N/A|#[A-Z/0]+[!?]")
_FLOAT = re.compile(r"[0-9]+(\.0+|(\.[0-9]+)?[eE]\+0[0-9])")


@dataclass(frozen=True)
class Table:
    """The label of each image by split. Labels are empty in a split that has none."""

    origin: str
    labels: dict[str, dict[RelativePath, str]]
    is_for_labels: bool
    warnings: tuple[str, ...] = ()

    def listings(self, tree: FileTree) -> Listings:
        found = {}
        for split, label_of in self.labels.items():
            paths = sorted(label_of)  # So that sorting the rows moves no image across the held-out cut.
            images = ImageFiles(tree, paths)
            if label_of[paths[0]]:
                listing = Listing.named(images, [label_of[path] for path in paths])
            else:
                why = f"{self.origin} gives no labels to train on. Add a column headed 'label'."
                listing = Listing(images, why_unlabelled=why)
            found[split] = replace(listing, warnings=self.warnings)
        return found


class _MissingImageError(InputError):
    pass


def read_file(path: Path, allow_missing: bool) -> Listings:
    tree = list_folder(path.parent)
    table = read(FileFinder(tree), (path.name,), allow_missing)
    if table is None:
        raise InputError(
            f"{path} names no image in {path.parent.absolute()} or below it. It needs a column of file "
            "names, relative to its own folder, and one of labels."
        )
    return table.listings(tree)


def read(finder: FileFinder, path: RelativePath, allow_missing: bool) -> Table | None:
    """None if the table names none of the tree's images."""
    origin = str(finder.tree.locate(path))
    with finder.tree.open(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is beyond the limit of {MAX_BYTES // 10**6} MB for a table.")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with a BOM or without.
    except UnicodeDecodeError:
        return _read_code_page(content, finder, path, allow_missing)
    return _read_text(text, finder, path, allow_missing)


def split_in_name(path: RelativePath) -> str | None:
    word = last_word_in(path, SPLIT_WORDS)
    return SPLIT_WORDS[word] if word else None


def _read_code_page(
    content: bytes, finder: FileFinder, path: RelativePath, allow_missing: bool
) -> Table | None:
    for name in _CODE_PAGES:
        try:
            if table := _read_text(content.decode(name), finder, path, allow_missing=False):
                break
        except (UnicodeDecodeError, _MissingImageError):
            continue
    else:
        name = _CODE_PAGES[0]
        table = _read_text(content.decode(name, "replace"), finder, path, allow_missing)
        if table is None:
            return None
    labels = sorted(
        {label for part in table.labels.values() for label in part.values() if not label.isascii()}
    )
    if not labels:
        return table
    warning = (
        f"{table.origin} is not Unicode and was read as {name}, which gives class names such as "
        f"{labels[0]!r}. If that is wrong, save it as UTF-8."
    )
    return replace(table, warnings=(warning, *table.warnings))


def _read_text(text: str, finder: FileFinder, path: RelativePath, allow_missing: bool) -> Table | None:
    origin, folder = str(finder.tree.locate(path)), path[:-1]
    tests = (
        lambda cell: bool(finder.exact(cell, folder)),
        lambda cell: is_image(cell) and bool(finder.find(cell, folder)),
        lambda cell: bool(finder.find(cell, folder)),
    )
    layout = read_layout(text, tests, origin)
    if layout is None:
        return None
    labels: dict[str, dict[RelativePath, str]] = defaultdict(dict)
    blank_lines: dict[str, int] = {}
    for row in layout.rows:
        where = f"Line {row.line} of {origin}"
        split, label = _split(row, layout, where), _label(row, layout, where)
        hint = split_in_name(path) if split == UNSPLIT else split
        image = _image(row.cell(layout.file), finder, folder, hint, allow_missing, where)
        if labels[split].setdefault(image, label) != label:
            raise InputError(
                f"{where} labels {row.cell(layout.file)!r} as {label!r}, but an earlier line says "
                f"{labels[split][image]!r}. Give each image one label."
            )
        if not label:
            blank_lines.setdefault(split, row.line)
    for split, line in blank_lines.items():
        if any(labels[split].values()):
            raise InputError(f"Line {line} of {origin} has no label. Add one, or remove the line.")
    table = Table(origin, dict(labels), layout.is_for_labels)
    if layout.label is None or layout.is_for_labels:
        return table
    warning = f"{origin} has no column headed 'label', so {layout.header[layout.label]!r} gives the labels."
    return replace(table, warnings=(warning,))


def _split(row: Row, layout: Layout, where: str) -> str:
    if layout.split is None:
        return UNSPLIT
    if (word := row.cell(layout.split)).lower() not in SPLIT_WORDS:
        raise InputError(f"{where} has the split {word!r}. Write train, val or test.")
    return SPLIT_WORDS[word.lower()]


def _label(row: Row, layout: Layout, where: str) -> str:
    label = "" if layout.label is None else row.cell(layout.label)
    if re.search("[\0-\x1f]", label):
        raise InputError(f"{where} has the label {label[:40]!r}, with a control character. Check its quotes.")
    if _FLOAT.fullmatch(label) and float(label).is_integer():  # As pandas and NumPy write class numbers.
        return str(int(float(label)))
    return "" if _NO_VALUE.fullmatch(label) else label.replace("\N{NO-BREAK SPACE}", " ")


def _image(
    text: str, finder: FileFinder, folder: RelativePath, split: str | None, allow_missing: bool, where: str
) -> RelativePath:
    found = finder.find(text, folder)
    if len(found) > 1:  # Splits often number their files alike.
        found = [path for path in found if split and split_in_name(path[:-1]) == split] or found
    if len(found) > 1:
        raise InputError(
            f"{where} names {text!r}, which could be {'/'.join(found[0])} or {'/'.join(found[1])}. "
            "Give the whole path."
        )
    if found:
        return found[0]
    if allow_missing and text:
        return (*folder, *text.replace("\\", "/").split("/"))
    raise _MissingImageError(
        f"{where} names {text[:200]!r}, which is not an image in {finder.tree.root.absolute()}. "
        "Correct the line, or remove it."
    )
