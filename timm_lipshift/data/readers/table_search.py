"""The tables that lie among a tree's images, or the one that the user names.

Lists of classes, the output of `lipshift certify`, and files with `submission` in their name are ignored.
"""

import re
from pathlib import Path

from ...errors import InputError
from ..files import FileTree, RelativePath, wrapping_depth
from ..label_choice import TABLE_SUFFIXES, LabelChoice
from ..listing import split_in_name
from . import image_folder, parquet, table
from .file_finder import FileFinder
from .table import Table, UnreadTableError
from .table_columns import titles

_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_TELLING_NAME = re.compile("label|annot|truth|metadata|classes")
_CLASS_LIST = re.compile("class|categor|names|map|(id|idx|index)_?(2|to)")


def search(tree: FileTree, images: list[RelativePath], column: str) -> tuple[list[Table], list[str]]:
    """The tables that name images, and why others that might have were passed over."""
    finder, tables, remarks = FileFinder(tree), [], []
    for path in _candidates(tree, images):
        origin = str(tree.locate(path))
        if path[-1].lower().endswith(_SPREADSHEETS):
            remarks.append(f"{origin} is not read. If it holds the labels, save it as CSV.")
            continue
        try:
            with tree.open(path) as file:
                found = table.read(file, origin, path, finder, column)
        except UnreadTableError as error:
            remarks.append(str(error))
            continue
        if found and _lists_classes(found, len(images)):
            continue
        if found and (found.rows or found.fault):
            tables.append(found)
        elif found:
            remarks.append(f"{origin} labels none of these images: {found.missing}")
        elif _TELLING_NAME.search(path[-1].lower()) and path[-1].lower().endswith((".csv", ".tsv", ".jsonl")):
            remarks.append(f"{origin} labels none of these images: no column holds their names.")
    if column:
        _check_column(tables, column, tree)
    return tables, remarks


def read_named(tree: FileTree, choice: LabelChoice) -> Table:
    """A table in the tree, or else anywhere: then its names are relative to the tree."""
    path, outside = Path(choice.table).parts, Path(choice.table).expanduser().absolute()
    if Path(choice.table).is_absolute() or not tree.holds(path):
        if not outside.is_file():
            raise InputError(f"--labels names {choice.table}, which is neither in {tree.root} nor here.")
        root = tree.root.absolute()
        path = outside.relative_to(root).parts if outside.is_relative_to(root) else ()
    origin = str(tree.locate(path) if path else outside)
    with tree.open(path) if path else outside.open("rb") as file:
        found = table.read(file, origin, path or (outside.name,), FileFinder(tree), choice.column)
    if found is None or not (found.rows or found.fault):
        raise InputError(
            f"{origin} names no image in {tree.root.absolute()} or below it. It needs a column of file "
            "names, relative to that folder, and one of labels."
        )
    if choice.column:
        _check_column([found], choice.column, tree)
    if found.columns.doubt:
        raise InputError(found.columns.doubt)
    return found


def _check_column(tables: list[Table], column: str, tree: FileTree) -> None:
    if not tables:
        raise InputError(
            f"--labels names the column {column!r}, but no table in {tree.root} names its images."
        )
    if not any(found.columns.label for found in tables):
        layout = tables[0].layout
        width = len(layout.header or layout.rows[0].cells)
        others = titles(layout.header, tuple(c for c in range(width) if c != layout.file))
        raise InputError(
            f"--labels names the column {column!r}, but {tables[0].origin} has {others or 'none'} beside "
            "its file names."
        )


def _candidates(tree: FileTree, images: list[RelativePath]) -> list[RelativePath]:
    """Tables at the top or one folder down. Text files and deeper ones count if their names tell."""
    suffixes = (*TABLE_SUFFIXES, *_SPREADSHEETS, parquet.METADATA)
    paths = [path for path in tree.paths if path[-1].lower().endswith(suffixes)]
    if not paths:
        return []
    # A file named after an image describes that image alone.
    stems = {name for image in images for name in (image[-1], image[-1].rpartition(".")[0])}
    paths = [
        path
        for path in paths
        if path[-1].rpartition(".")[0] not in stems or path[-1].lower().endswith((".csv", ".tsv", ".tab"))
    ]
    depth = wrapping_depth([images[0], images[-1], *(path for path in paths if not _is_text(path))])
    return [
        path
        for path in paths
        if (len(path) <= depth + 2 and not _is_text(path)) or _has_telling_name(path)
        if path[-1] != image_folder.ANNOTATIONS and not _holds_predictions(tree, path)
    ]


def _lists_classes(found: Table, image_count: int) -> bool:
    """Whether the table names the class numbers, and only seems to label 0.png, 1.png and so on."""
    rows, columns = found.layout.rows, found.columns.candidates
    return (
        bool(_CLASS_LIST.search(found.path[-1].lower()))
        and len(rows) < image_count
        and all(row.cell(found.layout.file).isdigit() for row in rows)
        and any(len({row.cell(column) for row in rows}) == len(rows) for column in columns)
    )


def _is_text(path: RelativePath) -> bool:
    return path[-1].lower().endswith(".txt")


def _has_telling_name(path: RelativePath) -> bool:
    return bool(_TELLING_NAME.search(path[-1].lower()) or split_in_name(path[-1:]))


def _holds_predictions(tree: FileTree, path: RelativePath) -> bool:
    """Whether the table is a competition's sample answer, or the output of `lipshift certify`."""
    if "submission" in path[-1].lower():
        return True
    with tree.open(path) as file:
        start = file.read(1000)
    header = start.partition(b"\n")[0]
    is_ours = b"timm_lipshift certificate" in start or b'"vra_interval"' in start
    return is_ours or (b"radius" in header and b"certified" in header)
