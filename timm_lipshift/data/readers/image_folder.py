"""One folder of images per class, optionally under a folder for each split."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from ..classes import means_no_label
from ..table import SPLIT_NAMES, UNSPLIT
from .files import FileTree, RelativePath
from .words import split_of_folder

LAYOUT = (
    "Use <class>/<image> or train|val|test/<class>/<image>, with at least 2 classes, or a CSV of file "
    "names and labels."
)
IMAGES_FOLDER = re.compile("images|imgs?|jpegimages", re.I)
"""A folder that only holds the images of the one above it, as in Tiny ImageNet."""


@dataclass
class Folders:
    """What the folders say of each image that they explain. `problem` is about the first that they do not."""

    labels: dict[RelativePath, str] = field(default_factory=dict)
    splits: dict[RelativePath, str] = field(default_factory=dict)
    problem: str = ""


def read(tree: FileTree, paths: list[RelativePath]) -> Folders:
    found, depth = Folders(), 0
    if _is_flat(paths, 0):
        _add_split(found, tree, paths, 0, UNSPLIT)
        return found
    while _share_a_folder(paths, depth):  # Archives wrap their content.
        depth += 1
    folders: dict[str, list[RelativePath]] = defaultdict(list)
    for path in paths:
        if len(path) > depth + 1:
            folders[path[depth]].append(path)

    # A folder named "train" that holds images itself is a class, as in CIFAR-100.
    splits = {name: split_of_folder(name) for name in folders}
    nested = {name for name, members in folders.items() if not _is_flat(members, depth + 1)}
    only_splits = None not in splits.values() and len(set(splits.values())) > 1
    if only_splits and not nested:
        found.problem = f"{tree.root} has split folders, but no train folder with classes. {LAYOUT}"
    elif only_splits or any(splits[name] == "train" for name in nested):
        for name, members in folders.items():
            if (split := splits[name]) and list(splits.values()).count(split) == 1:
                _add_split(found, tree, members, _below_wrappers(members, depth + 1), split)
            elif split or (name in nested and not means_no_label(name)):
                found.problem = found.problem or (
                    f"{tree.locate(members[0][: depth + 1])} holds images but is not a split of its own. "
                    f"Move it away, or name it one of {', '.join(SPLIT_NAMES)}."
                )
    else:
        # A few pictures beside the class folders illustrate a README. More were meant to be read.
        inside = [path for members in folders.values() for path in members]
        are_few = len(folders) > 1 and len(paths) - len(inside) < min(map(len, folders.values()))
        _add_split(found, tree, inside if are_few else paths, depth, UNSPLIT)
    return found


def _add_split(found: Folders, tree: FileTree, paths: list[RelativePath], depth: int, split: str) -> None:
    if not _is_flat(paths, depth):
        if stray := next((path for path in paths if not _lies_directly_in(path, depth + 1)), None):
            found.problem = found.problem or misplaced(tree, stray)
            return
        found.labels.update((path, path[depth]) for path in paths)
    found.splits.update(dict.fromkeys(paths, split))


def misplaced(tree: FileTree, path: RelativePath) -> str:
    return f"{tree.locate(path)} is not directly inside a class folder. {LAYOUT}"


def _below_wrappers(paths: list[RelativePath], depth: int) -> int:
    """Such as `train/train/<class>` and `train/images/<class>`. Any other folder is the split's one class."""
    while _share_a_folder(paths, depth) and (
        split_of_folder(name := paths[0][depth]) or IMAGES_FOLDER.fullmatch(name)
    ):
        depth += 1
    return depth


def _share_a_folder(paths: list[RelativePath], depth: int) -> bool:
    return all(len(path) > depth + 2 and path[depth] == paths[0][depth] for path in paths)


def _is_flat(paths: list[RelativePath], depth: int) -> bool:
    return all(_lies_directly_in(path, depth) for path in paths)


def _lies_directly_in(path: RelativePath, depth: int) -> bool:
    """Whether the file is in the folder `path[:depth]`, or in one below it that says nothing new."""
    if len(path) != depth + 2:
        return len(path) == depth + 1
    return bool(IMAGES_FOLDER.fullmatch(path[depth])) or (depth > 0 and path[depth] == path[depth - 1])
