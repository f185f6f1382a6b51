"""A folder or zip of image files. Its folders and its tables together give each label, split and group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ...errors import InputError
from ..classes import loose_name
from ..table import UNSPLIT, VALIDATION_NAMES, Found, Naming, Rows, counted, examples
from . import image_folder
from .choice import Options
from .files import FileTree, ImageFiles, RelativePath, is_image, list_folder, wrapping_depth
from .finder import Finder
from .image_folder import LAYOUT, Folders
from .label_files import ByImage, LabelFile
from .label_sources import chosen_tables, class_folders, deciding_tables
from .masks import find_masks
from .search import read_named, search
from .words import TRAIN_OR_VAL, split_in_name


@dataclass
class _Reading:
    """What is decided for each image. One that gets no split is left out."""

    tree: FileTree
    tables: list[LabelFile]
    labelling: list[LabelFile] = field(default_factory=list)
    lists: list[LabelFile] = field(default_factory=list)  # The tables that give splits.
    labels: ByImage = field(default_factory=dict)
    splits: ByImage = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


def read_table(path: Path, options: Options) -> Found:
    """A table that is passed in place of a folder. It is read alone, so its own name gives no split."""
    tree = list_folder(path.parent)
    tables = read_named(Finder(tree, cache(lambda: _photos(tree, options)[0])), path.name, options)
    reading = _Reading(tree, tables, chosen_tables(tables, options.labels.column, tree.root), tables)
    for table in tables:
        table.check(options.allow_missing, with_labels=True)
    reading.labels = _agreed("label", [(table, table.labels) for table in tables])
    splits = _agreed("split", [(table, table.splits) for table in tables])
    reading.splits = {
        file: splits.get(file, "train" if splits else UNSPLIT) for table in tables for file in table.rows
    }
    return _rows(reading, f"{path} gives no labels to train on. Fill a column headed 'label'.")


def read(tree: FileTree, options: Options) -> Found:
    images, masks = _photos(tree, options)
    if not images:
        raise InputError(f"{tree.root} holds no images, .npz, idx, parquet or CIFAR files. {LAYOUT}")
    folders = image_folder.read(tree, images)
    try:
        reading = _decide(tree, images, folders, options)
    except InputError as error:
        if folders.problem or not folders.labels or options.labels.is_given:
            raise
        raise InputError(f"{error} To ignore tables, pass --labels folders.") from error

    if unlisted := [path for path in images if path not in reading.splits]:
        used = [*reading.labelling, *reading.lists]
        why = f"{used[0].origin} has no line" if used else "There is no class folder"
        reading.remarks.append(
            f"{why} for {len(unlisted):,} of the {len(images):,} images, such as {'/'.join(unlisted[0])}, so "
            "they are left out."
        )
    if masks := masks - reading.splits.keys():
        reading.remarks.append(f"Left out {counted(len(masks), 'mask')}, such as {'/'.join(min(masks))}.")
    return _rows(reading, image_folder.misplaced(tree, images[0]))


def _photos(tree: FileTree, options: Options) -> tuple[list[RelativePath], set[RelativePath]]:
    """The photos, and their masks."""
    images = [path for path in tree.paths if is_image(path[-1])]
    masks = set() if options.as_written else find_masks(tree, images)
    return [path for path in images if path not in masks], masks


def _decide(tree: FileTree, images: list[RelativePath], folders: Folders, options: Options) -> _Reading:
    choice, finder = options.labels, Finder(tree, lambda: images)
    named = read_named(finder, choice.table, options) if choice.table else []
    others, remarks = search(finder, images, options, are_labelled=bool(class_folders(folders)))
    others = [table for table in others if not named or table.path != named[0].path]
    reading = _Reading(tree, [*named, *others], remarks=[] if choice.folders or named else remarks)
    if choice.table or choice.column:
        reading.labelling = chosen_tables(named or others, choice.column, tree.root)
    elif not choice.folders:
        reading.labelling = deciding_tables(others, folders, reading.remarks)
    for table in [] if choice.folders or reading.labelling else named or others:
        if table.columns.stated and not table.labels:
            reading.remarks.append(f"There are no labels in {table.description}.")
    reading.labels = _labels(reading, folders)

    if not (choice.folders or any(table.splits or not table.labels for table in named)):
        # A named table that has labels and no splits shares the second job with bare lists of its images.
        bare = [one for one in others if not one.columns.candidates and reading.labels.keys() & one.rows]
        reading.lists = bare if named else others
    if options.as_written:
        is_unsplit = UNSPLIT in folders.splits.values()
        reading.lists = [
            one
            for one in reading.lists
            if one in reading.labelling or (one.labels and is_unsplit) or not reading.labels.keys() & one.rows
        ]
    depth = wrapping_depth([images[0], images[-1]])
    reading.lists = [one for one in (*named, *reading.lists) if one.gives_splits(depth)]
    for table in (*reading.labelling, *reading.lists):
        table.check(options.allow_missing, with_labels=table in reading.labelling)
    reading.splits = _splits(reading, folders, depth)
    return reading


def _labels(reading: _Reading, folders: Folders) -> ByImage:
    """Class folders label the splits that no table does."""
    if not reading.labelling:
        are_batches = len(set(folders.labels.values())) > 1 and not class_folders(folders)
        if folders.problem or (are_batches and reading.remarks):
            problem = folders.problem or f"The folders of {reading.tree.root} do not look like classes."
            raise InputError(" ".join((*reading.remarks, problem)))
        return folders.labels
    by_table = _agreed("label", [(table, table.labels) for table in reading.labelling])
    taken = {folders.splits.get(path) for path in by_table}
    kept = {path: name for path, name in class_folders(folders).items() if folders.splits[path] not in taken}
    # With no class of the train split, folders name something else, such as the site.
    theirs, ours = ({loose_name(name) for name in set(labels.values())} for labels in (kept, by_table))
    return by_table if "train" in taken and theirs.isdisjoint(ours) else kept | by_table


def _splits(reading: _Reading, folders: Folders, depth: int) -> ByImage:
    """An image's split comes from a column, else from a table's name, else from its folder's."""
    labels, lists = reading.labels, reading.lists
    splits = {path: split for path, split in folders.splits.items() if split != UNSPLIT}
    if not splits:
        of_folder = cache(lambda folder: next(filter(None, map(split_in_name, folder)), ""))
        splits = {path: of_folder(path[depth:-1]) for table in reading.labelling for path in table.rows}
        splits = splits if all(splits.values()) and len(set(splits.values())) > 1 else {}
    if len(lists) == 1 and not lists[0].splits and len({splits.get(path) for path in lists[0].rows}) > 1:
        lists = []  # A lone table that spans the split folders is only named after the largest.
    said = [(table, table.splits or dict.fromkeys(table.rows, table.named_split(depth))) for table in lists]
    validation = next((split for split in splits.values() if split in VALIDATION_NAMES), "val")
    for path, split in _agreed("split", said).items():
        if splits.get(path) == "test" != split and not reading.labelling:
            raise InputError(f"A table puts {'/'.join(path)} in the {split} split, but its folder in test.")
        splits[path] = validation if split == "val" else split

    # Images in no split train, unless there is a list of those that do.
    rest = "" if any(splits.get(path) in ("train", TRAIN_OR_VAL) for path in labels) else "train"
    found = {path: split for path in labels if (split := splits.get(path, rest))}
    labelled = {"", *found.values()}
    for path in {*folders.splits, *(path for table in (*reading.labelling, *lists) for path in table.rows)}:
        if path not in labels and (split := splits.get(path, "" if labels else UNSPLIT)) not in labelled:
            found[path] = split
    divides = len(set(found.values())) > 1 or any(table.splits for table in lists)
    return found if divides else dict.fromkeys(found, UNSPLIT)


def _agreed(kind: str, said: Sequence[tuple[LabelFile, ByImage]]) -> ByImage:
    """What several tables say together. They may repeat each other."""
    found: ByImage = {}
    for table, values in said:
        for path, value in values.items():
            earlier = found.setdefault(path, value)
            if TRAIN_OR_VAL in (earlier, value) and "test" not in (earlier, value):
                found[path] = value if earlier == TRAIN_OR_VAL else earlier
            elif earlier != value:
                other = next(other for other, its in said if its.get(path) == earlier)
                raise InputError(
                    f"{other.origin} gives {'/'.join(path)} the {kind} {earlier!r}, but {table.origin} gives "
                    f"it {value!r}. Remove one of them, or choose with --labels TABLE."
                )
    return found


def _rows(reading: _Reading, why_unlabelled: str) -> Found:
    members = defaultdict(list)
    for path, split in sorted(
        reading.splits.items()
    ):  # So that sorting a table moves no image across the cut.
        members["train" if split == TRAIN_OR_VAL else split].append(path)
    groups: dict[str, ByImage] = defaultdict(dict)
    for table in reading.tables:  # One that gives no labels may still know the patients.
        for column in table.columns.groups:
            if table not in reading.labelling or column not in table.columns.label:
                groups[table.columns.title(column)].update(table.cells(column))
    warnings = (*(warning for table in reading.labelling for warning in table.warnings), *reading.remarks)

    found = {}
    for split, paths in members.items():
        images, names = ImageFiles(reading.tree, paths), [reading.labels.get(path, "") for path in paths]
        origins = [one.description for one in reading.labelling if not one.labels.keys().isdisjoint(paths)]
        if not any(names):
            rows = Rows(images, origin=" ".join((*reading.remarks, why_unlabelled)))
        elif origins:
            rows = Rows.named(images, names, Naming.TEXT, examples(origins, 2))
        else:
            rows = Rows.named(images, names, Naming.FOLDERS, "the folder names")
        cells = {heading: [column.get(path) for path in paths] for heading, column in groups.items()}
        found[split] = replace(
            rows, groups=cells, warnings=warnings, is_from_table=bool(reading.labelling or reading.lists)
        )
    return found
