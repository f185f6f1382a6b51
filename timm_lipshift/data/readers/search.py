"""Finding the tables that lie among a folder's images, or the one that the user names."""

import re
from pathlib import Path

from ...errors import InputError
from . import label_files, parquet
from .choice import TABLE_SUFFIXES, Options
from .files import FileTree, RelativePath, wrapping_depth
from .finder import Finder
from .label_files import LabelFile, UnreadError
from .sheets import WORKBOOK_SUFFIXES
from .words import split_in_name

_TELLING_NAME = re.compile("label|annot|truth|metadata|classes|split|partition")
_PREDICTIONS = re.compile("(?!.*(label|truth)).*(pred|result|output|error).*")
_CLASS_LIST = re.compile("class|categor|names|map|(id|idx|index)_?(2|to)")


def search(
    finder: Finder, images: list[RelativePath], options: Options, are_labelled: bool
) -> tuple[list[LabelFile], list[str]]:
    """The tables that name images, and why others that might have were passed over.

    Where `--labels` has settled the labels, a table that cannot be read is no error. Where the images
    `are_labelled` by their folders, one that is named like a model's output is taken for that.
    """
    tree, tables, remarks = finder.tree, [], []
    for path in _candidates(tree, images):
        origin, name = str(tree.locate(path)), path[-1].lower()
        if options.as_written and name.endswith(WORKBOOK_SUFFIXES):
            continue
        if are_labelled and _PREDICTIONS.fullmatch(name) and not options.labels.column:
            remarks.append(f"{origin} seems to hold predictions, so it is passed over.")
            continue
        try:
            with tree.open(path) as file:
                found = label_files.read(file, origin, path, finder, options)
        except InputError as error:
            if not (isinstance(error, UnreadError) or options.labels.folders or options.labels.table):
                raise
            remarks.append(str(error))
            continue
        if not found and _TELLING_NAME.search(name) and not name.endswith((".txt", ".json")):
            remarks.append(f"{origin} labels none of these images: no column holds their names.")
        for table in found:
            if _lists_classes(table, len(images)):
                continue
            if len(table.rows) > len(table.missing) or table.fault:
                tables.append(table)
            else:
                remarks.append(f"{origin} labels none of these images: {next(iter(table.missing.values()))}")
    return tables, remarks


def read_named(finder: Finder, name: str, options: Options) -> list[LabelFile]:
    """A table in the tree, or else anywhere: then its names are relative to the tree."""
    tree, path, outside = finder.tree, Path(name).parts, Path(name).expanduser().absolute()
    if Path(name).is_absolute() or not tree.holds(path):
        if not outside.is_file():
            raise InputError(f"--labels names {name}, which is neither in {tree.root} nor here.")
        root = tree.root.absolute()
        path = outside.relative_to(root).parts if outside.is_relative_to(root) else ()
    origin = str(tree.locate(path) if path else outside)
    with tree.open(path) if path else outside.open("rb") as file:
        found = label_files.read(file, origin, path or (outside.name,), finder, options)
    if not (found := [table for table in found if len(table.rows) > len(table.missing) or table.fault]):
        raise InputError(
            f"{origin} names no image in {tree.root.absolute()} or below it. It needs a column of file "
            "names, relative to that folder, and one of labels. If the images lie elsewhere, pass their "
            "folder as the data, and the table as --labels."
        )
    return found


def _candidates(tree: FileTree, images: list[RelativePath]) -> list[RelativePath]:
    """Tables at the top or one folder down. Text files and deeper ones count if their names tell."""
    paths = [path for path in tree.paths if path[-1].lower().endswith((*TABLE_SUFFIXES, parquet.METADATA))]
    # A text or JSON file that is named after an image describes that image alone.
    stems = (
        {name for image in images for name in (image[-1], image[-1].rpartition(".")[0])} if paths else set()
    )
    paths = [
        path
        for path in paths
        if path[-1].rpartition(".")[0] not in stems or path[-1].lower().endswith((".csv", ".tsv"))
    ]
    proper = {path for path in paths if not path[-1].lower().endswith((".txt", ".lst"))}
    depth = wrapping_depth([images[0], images[-1], *proper])
    return [
        path
        for path in paths
        if (path in proper and len(path) <= depth + 2) or _has_telling_name(path[-1])
        if not _holds_answers(tree, path)
    ]


def _has_telling_name(name: str) -> bool:
    return bool(_TELLING_NAME.search(name.lower()) or split_in_name(name))


def _holds_answers(tree: FileTree, path: RelativePath) -> bool:
    """Whether the table is a competition's sample answer, or the output of `lipshift certify`."""
    with tree.open(path) as file:
        start = file.read(1000)
    header = start.partition(b"\n")[0]
    is_ours = b"timm_lipshift certificate" in start or b'"vra_interval"' in start
    return is_ours or (b"radius" in header and b"certified" in header) or "submission" in path[-1].lower()


def _lists_classes(table: LabelFile, image_count: int) -> bool:
    """Whether the table names the class numbers, and only seems to label 0.png, 1.png and so on."""
    columns = table.columns
    return (
        bool(_CLASS_LIST.search(table.path[-1].lower()))
        and len(columns.rows) < image_count
        and all(row.cell(columns.file).isdigit() for row in columns.rows)
        and any(len(columns.cells[column]) == len(columns.rows) for column in columns.candidates)
    )
