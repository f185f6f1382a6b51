"""Several tables as one set of splits."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from ...errors import InputError
from ..files import FileTree, RelativePath
from ..listing import UNSPLIT, Listing, Listings, split_in_name
from ..stored_images import ImageFiles
from ..survey import examples
from .table import Table
from .table_records import SUFFIXES as JSON_SUFFIXES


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
