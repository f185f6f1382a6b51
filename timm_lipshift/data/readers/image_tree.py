"""A folder or zip of image files, labelled by its class folders or by the tables that lie in it."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...terminal import command_line
from . import image_folder, table_search
from .files import FileTree, ImageFiles, RelativePath, is_image, list_folder, wrapping_depth
from .listing import (
    UNSPLIT,
    LabelChoice,
    Listings,
    composed,
    look_like_identifiers,
    plain_number,
    split_in_name,
)
from .table import Table
from .table_layout import title
from .table_search import Part, folder_split, listings, parts_of

# Folders that hold images of any class.
_CONTAINER = re.compile(
    r"(.*[\W_])?(shard|part|batch|chunk|fold|folder|images?|imgs?)[\W_]*\d+|images|imgs|masks|(un)?labell?ed"
)
_LABEL_FILE = re.compile("label|truth")
_PREDICTION_FILE = re.compile("pred|result|output")


def read_table(path: Path, allow_missing: bool, column: str) -> Listings:
    """A table that is passed in place of a folder. It is read alone, and only a column gives splits."""
    tree = list_folder(path.parent)
    table = table_search.read_named(tree, LabelChoice(table=path.name, column=column))
    table.check(allow_missing)
    return listings([Part(table, *item) for item in table.labels.items()], tree)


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
    parts, remarks = parts_of(tables, depth, tree.root)
    used = list({id(part.table): part.table for part in parts}.values()) or tables
    for table in used:
        table.check(allow_missing)
    found = listings(parts, tree)
    listed = {path for part in parts for path in part.label_of}
    unlisted = [path for path in images if path not in listed]
    if UNSPLIT not in found:
        unlisted = _add_class_folders(found, tree, unlisted, depth)
    if len(used) == 1 and used[0].columns.split is None and (len(found) == 1 or "train" not in found):
        # Names of splits that divide nothing.
        found = listings([replace(part, split=UNSPLIT) for part in parts], tree)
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


# Whether tables or folder names give the labels, where a tree has both.


class ClassFolders:
    """`by_folder` is what the folders alone give, which is nothing if they make no sense."""

    def __init__(self, by_folder: Listings) -> None:
        names = {name for listing in by_folder.values() for name in listing.classes}
        are_containers = all(_CONTAINER.fullmatch(name.lower()) or split_in_name((name,)) for name in names)
        self._by_folder = by_folder
        self._is_flat = bool(by_folder) and len(names) < 2
        self._splits: list[dict[RelativePath, str]] = []
        if len(names) > 1 and not are_containers:
            for listing in by_folder.values():
                if listing.labels is not None and isinstance(listing.images, ImageFiles):
                    classes = [plain_number(name) for name in listing.classes]
                    labels = map(classes.__getitem__, listing.labels.tolist())
                    self._splits.append(dict(zip(listing.images.paths, labels, strict=True)))
        self._class_of = {path: name for split in self._splits for path, name in split.items()}

    def weigh(self, tables: list[Table]) -> tuple[list[Table], list[str]]:
        """The tables that decide, and why others do not. Where either could be meant, it is an error."""
        remarks: list[str] = []
        kept = [table for table in tables if self._may_decide(table, tables, remarks)]
        labelling = [table for table in kept if table.has_labels or (table.fault and table.columns.label)]
        if not self._class_of:
            return (kept if labelling or not self._by_folder else []), remarks

        rivals = [table for table in labelling if not self._repeats_folders(table)]
        if not rivals:
            splits = {split for table in labelling for split in self._splits_of(table)} - {UNSPLIT}
            if len(splits) > 1 and UNSPLIT in self._by_folder:
                return [table for table in kept if UNSPLIT not in self._splits_of(table)], remarks
            return [], [*remarks, *self._about_unused(kept)]
        label_of = {path: label for table in labelling for path, label in table.label_of.items()}
        rival = next(filter(self._contradicts_folders, rivals), None)
        if rival is None:  # The tables only add labels, for images that have no class folders.
            return [
                table
                for table in kept
                if not table.rows.keys() <= self._class_of.keys() or self._covers(table.label_of)
                if table.has_labels or self._class_of.keys().isdisjoint(table.rows)
            ], remarks
        option = f"--labels {command_line(['/'.join(rival.path)])}"
        if len(set(label_of.values())) < 2 and not rival.fault and not self._covers(label_of):
            return [], [
                *remarks,
                f"{rival.origin} has one label only. To use it, pass {option}.",
            ]
        if not (rival.fault or self._covers(label_of) or self._divides_a_folder(label_of)):
            raise InputError(
                f"{rival.origin} does not follow the folder names, but labels only {len(rival.rows):,} of "
                f"the {len(self._class_of):,} images. To use just those, pass {option}."
            )
        note = f"{rival.origin} does not follow the folder names, and decides. --labels folders takes those."
        return kept, [*remarks, note]

    def _may_decide(self, table: Table, tables: list[Table], remarks: list[str]) -> bool:
        columns, name = table.columns, table.path[-1].lower()
        is_in_classes = not self._class_of.keys().isdisjoint(table.rows) or bool(
            self._class_of and not table.rows
        )
        if not columns.doubt and not (is_in_classes and columns.label):
            return True
        if not is_in_classes:
            is_outdone = any(other.columns.label and other.rows.keys() & table.rows for other in tables)
            if columns.candidates and not (self._is_flat or is_outdone):
                raise InputError(columns.doubt)
            remarks.append(columns.doubt)
            return False

        if columns.label and self._repeats_folders(table):
            return True
        likely = [c for c in columns.candidates if not look_like_identifiers(self._cells(table, c).values())]
        if _PREDICTION_FILE.search(name) and not _LABEL_FILE.search(name):
            likely = []
        elif columns.label and (
            columns.is_stated or (likely and (_LABEL_FILE.search(name) or split_in_name((name,))))
        ):
            return True
        why = columns.doubt or (
            f"{table.origin} names images in class folders, and may or may not hold their labels. To take "
            f"them from it, pass --labels {_option(table)}."
        )
        is_confirmed = any(self._agrees(self._cells(table, column)) for column in columns.candidates)
        is_outdone = any(other.columns.is_stated and other.has_labels for other in tables)
        if (
            likely
            and not (is_confirmed or is_outdone)
            and (columns.is_stated or self._covers(table.label_of))
        ):
            raise InputError(why)
        remarks.append(why)
        return False

    def _about_unused(self, tables: list[Table]) -> list[str]:
        """For tables that change no label: what else they say, and the folders do not."""
        if UNSPLIT in self._by_folder and any(UNSPLIT not in self._splits_of(table) for table in tables):
            return [
                f"The splits in {tables[0].origin} are not used. --labels TABLE takes a table with labels."
            ]
        labelling = [table for table in tables if table.has_labels]
        listed = {path for table in labelling for path in table.rows}
        if labelling and (count := len(self._class_of.keys() - listed)):
            return [
                f"{labelling[0].origin} agrees with the folder names, but lacks {count:,} images. To leave "
                f"those out, pass --labels {command_line(['/'.join(labelling[0].path)])}."
            ]
        return []

    def _repeats_folders(self, table: Table) -> bool:
        labels = {path: table.label_of.get(path, "") for path in table.rows}
        return self._agrees({path: label for path, label in labels.items() if label})

    def _contradicts_folders(self, table: Table) -> bool:
        inside = {path: table.label_of.get(path, "") for path in table.rows if path in self._class_of}
        return not self._agrees(inside) if inside else not table.rows

    def _agrees(self, label_of: dict[RelativePath, str]) -> bool:
        pairs = {(self._class_of.get(path), label) for path, label in label_of.items()}
        return bool(pairs) and all(name == plain_number(composed(label)) for name, label in pairs)

    def _covers(self, label_of: dict[RelativePath, str]) -> bool:
        """Whether these are most images of the splits that they touch, from several folders."""
        inside = label_of.keys() & self._class_of
        total = sum(len(split) for split in self._splits if not inside.isdisjoint(split))
        return 2 * len(inside) > total and len({path[:-1] for path in inside}) > 1

    def _divides_a_folder(self, label_of: dict[RelativePath, str]) -> bool:
        """Whether all of some folder is labelled, with several labels: then folders are not classes."""
        unlisted = {path[:-1] for path in self._class_of if path not in label_of}
        pairs = {(path[:-1], label) for path, label in label_of.items() if path[:-1] not in unlisted}
        return len(pairs) > len({folder for folder, _ in pairs})

    @staticmethod
    def _cells(table: Table, column: int) -> dict[RelativePath, str]:
        return {path: row.cell(column) for path, row in table.rows.items()}

    @staticmethod
    def _splits_of(table: Table) -> set[str]:
        named = split_in_name(table.path[-1:]) or UNSPLIT
        return {named if split == UNSPLIT else split for split in table.labels}


def _option(table: Table) -> str:
    """The value of --labels that makes this table and its columns decide."""
    columns = ",".join(title(table.layout.header, column) for column in table.columns.label)
    return command_line([f"{'/'.join(table.path)}:{columns}"])
