"""The tables that lie among a tree's images, or the one that the user names, as one set of splits.

Lists of classes, the output of `lipshift certify`, and files with `submission` in their name are ignored.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from ...errors import InputError
from . import image_folder, parquet
from .files import FileTree, ImageFiles, RelativePath, wrapping_depth
from .listing import TABLE_SUFFIXES, UNSPLIT, LabelChoice, Listing, Listings, examples, split_in_name
from .table import FileFinder, Table, UnreadTableError
from .table import read as read_one
from .table_layout import JSON_SUFFIXES, titles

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
                found = read_one(file, origin, path, finder, column)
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
        found = read_one(file, origin, path or (outside.name,), FileFinder(tree), choice.column)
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


# Several tables as one set of splits.


@dataclass(frozen=True)
class Part:
    """What one table says about one split."""

    table: Table
    split: str
    label_of: dict[RelativePath, str]

    @property
    def has_labels(self) -> bool:
        return any(self.label_of.values())


def folder_split(path: RelativePath, depth: int) -> str | None:
    """The split that a folder of the image is named after, below the `depth` folders that wrap them all."""
    return next(filter(None, (split_in_name((name,)) for name in path[depth:-1])), None)


def parts_of(tables: list[Table], depth: int, root: Path) -> tuple[list[Part], list[str]]:
    """Parts that do not contradict each other, and why others were passed over."""
    remarks, kept = [], []
    for table in tables:
        better = next((other for other in tables if _supersedes(other, table)), None)
        if better is None:
            kept.append(table)
        elif better.label_of != table.label_of:
            remarks.append(f"{table.origin} is passed over for {better.origin}. --labels TABLE chooses.")
    parts = [part for table in kept for part in _divide(table, depth, is_alone=len(kept) == 1)]
    for first, second in combinations(parts, 2):
        may_clash = first.split == second.split or UNSPLIT in (first.split, second.split)
        if may_clash and not first.label_of.keys().isdisjoint(second.label_of):
            names = " and ".join("/".join(part.table.path) for part in (first, second))
            raise InputError(
                f"Several tables in {root} name the same images: {names}. "
                "Choose one with --labels TABLE, or name each after its split, as in train.csv and test.csv."
            )
    labelled = {part.split for part in parts if part.has_labels}
    parts = [part for part in parts if part.has_labels or part.split not in (*labelled, UNSPLIT)] or parts
    splits = {part.split for part in parts}
    if UNSPLIT in splits and "train" in labelled:
        remarks += [
            f"{p.table.origin} belongs to no split, so it is passed over."
            for p in parts
            if p.split == UNSPLIT
        ]
        parts = [part for part in parts if part.split != UNSPLIT]
    elif UNSPLIT in splits and len(splits) > 1:
        parts = [replace(p, split="train") if p.split == UNSPLIT else p for p in parts if p.split != "train"]
    return parts, remarks


def listings(parts: list[Part], tree: FileTree) -> Listings:
    by_split = defaultdict(list)
    for part in parts:
        by_split[part.split].append(part)
    found = {}
    for split, members in by_split.items():
        label_of = {path: label for part in members for path, label in part.label_of.items()}
        paths = sorted(label_of)  # So that sorting the rows moves no image across the held-out cut.
        images, tables = ImageFiles(tree, paths), [part.table for part in members]
        if members[0].has_labels:
            origin = examples([table.description for table in tables], most=2)
            listing = Listing.named(images, [label_of[path] for path in paths], origin)
        else:
            why = f"{tables[0].origin} gives no labels to train on. Add a column headed 'label'."
            listing = Listing(images, why_unlabelled=why)
        warnings = tuple(warning for table in tables for warning in table.warnings)
        found[split] = replace(listing, warnings=warnings, is_from_table=True)
    return found


def _divide(table: Table, depth: int, is_alone: bool) -> list[Part]:
    """Splits come from a column, else from the names of the table and of its images' folders."""
    if UNSPLIT not in table.labels:
        return [Part(table, split, label_of) for split, label_of in table.labels.items()]
    named = split_in_name(table.path[depth:] or table.path[-1:])
    by_folder = {path: folder_split(path, depth) for path in table.rows}
    if (named and not is_alone) or not by_folder or None in by_folder.values():
        return [Part(table, named or UNSPLIT, table.labels[UNSPLIT])]
    any_split = min(map(str, by_folder.values()))  # For missing images, which are only reported.
    divided: dict[str, dict[RelativePath, str]] = defaultdict(dict)
    for path, label in table.labels[UNSPLIT].items():
        divided[folder_split(path, depth) or any_split][path] = label
    return [Part(table, split, label_of) for split, label_of in divided.items()]


def _supersedes(better: Table, table: Table) -> bool:
    """Whether `table` only adds notes about the same images, or repeats `better` in another format."""
    if better is table or better.rows.keys().isdisjoint(table.rows):
        return False
    if _rank(better) != _rank(table):
        return _rank(better) > _rank(table)
    is_copy = table.origin.lower().endswith(JSON_SUFFIXES) and not better.origin.lower().endswith(
        JSON_SUFFIXES
    )
    return is_copy and better.label_of == table.label_of


def _rank(table: Table) -> int:
    return table.has_labels * (1 + table.columns.is_stated)
