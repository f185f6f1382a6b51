"""A folder or zip of image files, labelled by its class folders or by the tables that lie in it."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ..files import FileTree, RelativePath, is_image, list_folder, wrapping_depth
from ..label_choice import LabelChoice
from ..labels import plain_number
from ..listing import UNSPLIT, Listings
from . import image_folder, table_merge, table_search
from .class_folders import ClassFolders
from .table import Table
from .table_merge import Part, folder_split


def read_table(path: Path, allow_missing: bool, column: str) -> Listings:
    """A table that is passed in place of a folder. It is read alone, and only a column gives splits."""
    tree = list_folder(path.parent)
    table = table_search.read_named(tree, LabelChoice(table=path.name, column=column))
    table.check(allow_missing)
    return table_merge.listings([Part(table, *item) for item in table.labels.items()], tree)


def read(tree: FileTree, allow_missing: bool, choice: LabelChoice) -> Listings:
    images = [path for path in tree.paths if is_image(path[-1])]
    if not images:
        raise InputError(
            f"{tree.root} holds no images, .npz, idx, parquet or CIFAR files. {image_folder.LAYOUT}"
        )
    if choice.folders:
        return image_folder.read(tree, images)
    if choice.table:
        return _from_tables([table_search.read_named(tree, choice)], tree, images, allow_missing)
    if choice.column:
        return _from_tables(table_search.search(tree, images, choice.column)[0], tree, images, allow_missing)

    try:
        by_folder, no_folders = image_folder.read(tree, images), ""
    except InputError as error:
        by_folder, no_folders = {}, str(error)
    try:
        tables, remarks = table_search.search(tree, images, "")
        deciding, reasons = ClassFolders(by_folder).weigh(tables)
        found = _from_tables(deciding, tree, images, allow_missing) if deciding else by_folder
    except InputError as error:
        if no_folders:
            raise
        raise InputError(f"{error} To ignore tables, pass --labels folders.") from error
    if not found:
        raise InputError(" ".join((no_folders, *remarks, *reasons)))
    return _with_warnings(found, *remarks, *reasons)


def _from_tables(
    tables: list[Table], tree: FileTree, images: list[RelativePath], allow_missing: bool
) -> Listings:
    depth = wrapping_depth([images[0], images[-1]])
    parts, remarks = table_merge.parts_of(tables, depth, tree.root)
    used = list({id(part.table): part.table for part in parts}.values()) or tables
    for table in used:
        table.check(allow_missing)
    found = table_merge.listings(parts, tree)
    listed = {path for part in parts for path in part.label_of}
    unlisted = [path for path in images if path not in listed]
    if UNSPLIT not in found:
        unlisted = _add_class_folders(found, tree, unlisted, depth)
    if len(used) == 1 and used[0].columns.split is None and (len(found) == 1 or "train" not in found):
        # Names of splits that divide nothing.
        found = table_merge.listings([replace(part, split=UNSPLIT) for part in parts], tree)
        unlisted = [path for path in images if path not in listed]
    if unlisted:
        remarks.append(
            f"{' with '.join(table.origin for table in used[:3])} has no line for {len(unlisted):,} of the "
            f"{len(images):,} images, such as {'/'.join(unlisted[0])}, so they are left out."
        )
    return _with_warnings(found, *remarks)


def _add_class_folders(
    found: Listings, tree: FileTree, images: list[RelativePath], depth: int
) -> list[RelativePath]:
    """Add the splits that have class folders and no table, and give the images that are still left."""
    members = defaultdict(list)
    for path in images:
        members[folder_split(path, depth)].append(path)
    for split in ("train", "val", "test"):
        if split in found or not (paths := members[split]):
            continue
        with suppress(InputError):  # Its images are reported as left out.
            listing = image_folder.read_split(tree, paths, _class_depth(paths, depth))
            known = set(map(plain_number, found["train"].classes)) if "train" in found else set()
            fits = not known.isdisjoint(map(plain_number, listing.classes))
            if fits or (split == "train" and len(listing.classes) > 1):
                found[split] = listing
                del members[split]
    return sorted(path for paths in members.values() for path in paths)


def _class_depth(paths: list[RelativePath], depth: int) -> int:
    """Below the split's folder and its wrappers, also where it has a single class."""
    return max(depth + 1, min(wrapping_depth(paths), len(paths[0]) - 2))


def _with_warnings(found: Listings, *warnings: str) -> Listings:
    return {
        name: replace(listing, warnings=(*listing.warnings, *warnings)) for name, listing in found.items()
    }
