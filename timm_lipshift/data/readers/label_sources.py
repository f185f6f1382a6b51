"""Whether tables or class folders give the labels. Where either could be meant, a message asks."""

import re
from collections.abc import Collection
from functools import cache

from ...errors import InputError
from ..classes import look_like_identifiers, loose_name
from .files import RelativePath
from .image_folder import Folders
from .label_files import ByImage, LabelFile

# Folders that hold images of any class.
_CONTAINER = re.compile(
    r"(.*[\W_])?(shard|part|batch|chunk|fold|folder|images?|imgs?)[\W_]*\d+|images|imgs|masks|(un)?labell?ed"
)


def class_folders(folders: Folders) -> ByImage:
    """The folders' labels, unless their names are plainly not classes."""
    names = set(folders.labels.values())
    are_classes = len(names) > 1 and not all(_CONTAINER.fullmatch(name.lower()) for name in names)
    return folders.labels if are_classes else {}


def chosen_tables(tables: list[LabelFile], column: str, root: object) -> list[LabelFile]:
    """Those that give labels, where `--labels` or the data's path has chosen."""
    if found := [table for table in tables if table.columns.label]:
        return [table for table in found if table.labels or table.label_fault or table.fault]
    if column and not tables:
        raise InputError(f"--labels names the column {column!r}, but no table in {root} names its images.")
    origin, columns = tables[0].origin, tables[0].columns
    if column:
        others = columns.titles(columns.cells) or "none"
        raise InputError(f"--labels names the column {column!r}, but {origin} has {others} beside its files.")
    if columns.candidates:
        raise InputError(tables[0].doubt)
    return []


def deciding_tables(tables: list[LabelFile], folders: Folders, remarks: list[str]) -> list[LabelFile]:
    """Those that give labels which the folders do not."""
    classes, loose = class_folders(folders), cache(loose_name)

    def repeats_folders(labels: ByImage) -> bool:
        inside = labels.keys() & classes.keys()
        return bool(inside) and all(loose(labels[path]) == loose(classes[path]) for path in inside)

    def covers(paths: Collection[RelativePath]) -> bool:
        """Whether these come from several class folders, and are most of the splits that they touch."""
        inside = classes.keys() & paths
        splits = {folders.splits[path] for path in inside}
        total = sum(folders.splits[path] in splits for path in classes)
        return 2 * len(inside) > total and len({classes[path] for path in inside}) > 1

    # What is not the label in train.csv is none in test.csv either, though it be the only column left there.
    labelling = [table.columns for table in tables if table.columns.label]
    passed_over = {one.heading(at) for one in labelling for at in one.cells if at not in one.label} - {""}
    found: list[LabelFile] = []
    rivals: list[LabelFile] = []
    for table in sorted(tables, key=lambda table: not table.is_sure):
        is_beside, columns = not classes.keys().isdisjoint(table.rows), table.columns
        others = columns.candidates
        if not columns.is_sure:
            others = tuple(at for at in others if columns.heading(at) not in passed_over)
            others = tuple(at for at in others if not (columns.names_groups(at) and (is_beside or found)))
        readings = [table.labels] if columns.label else [table.cells(at) for at in others]
        if not (others and (any(readings) or table.label_fault or table.fault)):
            continue
        if any(map(repeats_folders, readings)):  # It may still label images that have no class folder.
            found += [table] * bool(table.labels.keys() - classes.keys() - table.missing.keys())
        elif table.is_sure:
            (rivals if is_beside else found).append(table)
        elif any(not other.rows.keys().isdisjoint(table.rows) for other in (*found, *rivals)):
            remarks.append(table.doubt)
        elif columns.label and not is_beside:
            found.append(table)
        elif is_beside and (
            not covers(table.rows) or all(look_like_identifiers(one.values()) for one in readings)
        ):
            remarks.append(table.doubt)
        elif folders.problem or len(set(folders.labels.values())) > 1:
            raise InputError(table.doubt)
        else:  # Loose images can still be certified.
            remarks.append(table.doubt)
    if not rivals:
        return found

    rival, labels = rivals[0], {path: label for table in rivals for path, label in table.labels.items()}
    if rival.fault or rival.label_fault or covers(labels):
        remarks.append(
            f"{rival.origin} does not follow the folder names, and decides. --labels folders takes those."
        )
        return [*found, *rivals]
    if len(set(labels.values())) < 2:
        remarks.append(f"{rival.origin} has one label only. To use it, pass {rival.option}.")
        return found
    raise InputError(
        f"{rival.origin} does not follow the folder names, but labels only {len(labels):,} of the "
        f"{len(classes):,} images. To use just those, pass {rival.option}."
    )
