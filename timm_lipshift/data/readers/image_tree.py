"""A folder or zip of image files, labelled by its class folders or by the tables that lie in it."""

import os
from dataclasses import replace

from ...errors import InputError
from ..files import FileTree, RelativePath, is_image
from ..listing import UNSPLIT, Listings
from . import image_folder, table
from .file_finder import FileFinder
from .table import Table
from .table_layout import UnclearColumnsError


def read(tree: FileTree, allow_missing: bool) -> Listings:
    images = [path for path in tree.paths if is_image(path[-1])]
    if not images:
        raise InputError(
            f"{tree.root} holds no images, train.npz, parquet or CIFAR files. {image_folder.LAYOUT}"
        )
    try:
        by_folder = image_folder.read(tree, images)
    except InputError:
        if merged := _read_tables(tree, images, allow_missing):
            return _from_table(merged, tree, images)
        raise
    if all(len(listing.classes) < 2 for listing in by_folder.values()):
        try:
            merged = _read_tables(tree, images, allow_missing)
        except UnclearColumnsError as error:
            return _with_warning(by_folder, str(error))
        if merged and _has_labels(merged):
            return _from_table(merged, tree, images)
        for path in _table_paths(tree, images):
            by_folder = _with_warning(by_folder, f"{tree.locate(path)} labels none of these images.")
        return by_folder

    try:
        merged = _read_tables(tree, images, allow_missing=True)
    except InputError as error:
        return _with_warning(by_folder, f"Labels come from the folder names, and not from a table: {error}")
    if merged is None or not _has_labels(merged):
        return by_folder
    if merged.is_for_labels and _cuts_across_folders(merged, images):
        warning = f"Labels come from {merged.origin}, which does not follow the folder names."
        return _with_warning(
            _from_table(_read_tables(tree, images, allow_missing) or merged, tree, images), warning
        )
    return _with_warning(
        by_folder,
        f"Labels come from the folder names. To use {merged.origin}, pass it in place of the folder.",
    )


def _table_paths(tree: FileTree, images: list[RelativePath]) -> list[RelativePath]:
    """The tables at the top of the tree or one folder down."""
    paths = [path for path in tree.paths if path[-1].lower().endswith(table.SUFFIXES)]
    depth = _wrapping_depth([images[0], images[-1], *paths])
    return [path for path in paths if len(path) <= depth + 2 and not _holds_predictions(tree, path)]


def _wrapping_depth(paths: list[RelativePath]) -> int:
    return len(os.path.commonprefix([path[:-1] for path in paths]))


def _read_tables(tree: FileTree, images: list[RelativePath], allow_missing: bool) -> Table | None:
    """The tables that name images, as one."""
    finder, paths = FileFinder(tree), _table_paths(tree, images)
    tables = {path: found for path in paths if (found := table.read(finder, path, allow_missing))}
    if len(tables) < 2:
        return next(iter(tables.values()), None)

    labels, depth = {}, _wrapping_depth(list(tables))
    for path, found in tables.items():
        for split, label_of in found.labels.items():
            split = (table.split_in_name(path[depth:]) or split) if split == UNSPLIT else split
            if split == UNSPLIT or split in labels:
                names = " and ".join("/".join(path) for path in list(tables)[:3])
                raise InputError(
                    f"Several tables in {tree.root} name its images: {names}. Pass the one to use, or name "
                    "each after its split, as in train.csv and test.csv."
                )
            labels[split] = label_of
    return Table(
        " with ".join(found.origin for found in tables.values()),
        labels,
        any(found.is_for_labels for found in tables.values()),
        tuple(warning for found in tables.values() for warning in found.warnings),
    )


def _holds_predictions(tree: FileTree, path: RelativePath) -> bool:
    """Whether the table is a competition's sample answer, or the output of `lipshift certify`."""
    if "submission" in path[-1].lower():
        return True
    with tree.open(path) as file:
        header = file.readline(1000)
    return b"radius" in header and b"certified" in header


def _has_labels(merged: Table) -> bool:
    return any(any(label_of.values()) for label_of in merged.labels.values())


def _cuts_across_folders(merged: Table, images: list[RelativePath]) -> bool:
    """Whether the table labels all of some folder, with several labels: then folders are not classes."""
    label_of = {path: label for part in merged.labels.values() for path, label in part.items()}
    unlisted = {path[:-1] for path in images if path not in label_of}
    pairs = {(path[:-1], label) for path, label in label_of.items() if path[:-1] not in unlisted}
    return len(pairs) > len({folder for folder, _ in pairs})


def _from_table(merged: Table, tree: FileTree, images: list[RelativePath]) -> Listings:
    found = merged.listings(tree)
    listed = {path for label_of in merged.labels.values() for path in label_of}
    if unlisted := [path for path in images if path not in listed]:
        return _with_warning(
            found,
            f"{merged.origin} has no line for {len(unlisted):,} of the {len(images):,} images, such as "
            f"{'/'.join(unlisted[0])}, so they are left out.",
        )
    return found


def _with_warning(found: Listings, warning: str) -> Listings:
    return {name: replace(listing, warnings=(*listing.warnings, warning)) for name, listing in found.items()}
