"""One folder of images per class, optionally under split folders. Includes Tiny ImageNet's tree."""

from collections import defaultdict
from dataclasses import replace

from ...errors import InputError
from .files import FileTree, ImageFiles, RelativePath
from .listing import SPLIT_NAMES, UNSPLIT, Listing, Listings

LAYOUT = (
    "Use <class>/<image> or train|val|test/<class>/<image>, with at least 2 classes, or a CSV of file "
    "names and labels."
)
ANNOTATIONS = "val_annotations.txt"


def read(tree: FileTree, paths: list[RelativePath]) -> Listings:
    if _is_flat(paths, 0):
        return {UNSPLIT: read_split(tree, paths, 0)}
    depth = 0  # Of the wrapping folders that archives add.
    while all(len(path) > depth + 2 and path[depth] == paths[0][depth] for path in paths):
        depth += 1
    folders: dict[str, list[RelativePath]] = defaultdict(list)
    for path in paths:
        if len(path) > depth + 1:
            folders[path[depth]].append(path)

    # A folder named "train" that holds images itself is a class, as in CIFAR-100.
    nested = {name.lower() for name, members in folders.items() if not _is_flat(members, depth + 1)}
    only_splits = len(folders) > 1 and all(name.lower() in SPLIT_NAMES for name in folders)
    if "train" not in nested and not (only_splits and nested):
        if only_splits:
            raise InputError(f"{tree.root} has split folders, but no train folder with classes. {LAYOUT}")
        return {UNSPLIT: read_split(tree, paths, depth)}

    found = {}
    for name, members in folders.items():
        folder, split = tree.locate(members[0][: depth + 1]), name.lower()
        if split not in SPLIT_NAMES or split in found:
            raise InputError(
                f"{folder} holds images but is not a split of its own. Move it away, or name "
                f"it one of {', '.join(SPLIT_NAMES)}."
            )
        found[split] = read_split(tree, members, depth + 1)
        # Only a test split is commonly published without labels.
        if found[split].labels is None and split != "test":
            raise InputError(f"The images in {folder} have no class folders. {LAYOUT}")
    return found


def read_split(tree: FileTree, paths: list[RelativePath], depth: int) -> Listing:
    images, annotations = ImageFiles(tree, paths), (*paths[0][:depth], ANNOTATIONS)
    if not _is_flat(paths, depth):
        for path in paths:
            if not _lies_directly_in(path, depth + 1):
                raise InputError(_misplaced(tree, path))
        listing = Listing.named(images, [path[depth] for path in paths], "the folder names")
        return replace(listing, lists_classes=True)
    if tree.holds(annotations):
        return Listing.named(
            images, _annotated_classes(tree, paths, annotations), str(tree.locate(annotations))
        )
    return Listing(images, why_unlabelled=_misplaced(tree, paths[0]))


def _misplaced(tree: FileTree, path: RelativePath) -> str:
    return f"{tree.locate(path)} is not directly inside a class folder. {LAYOUT}"


def _is_flat(paths: list[RelativePath], depth: int) -> bool:
    return all(_lies_directly_in(path, depth) for path in paths)


def _lies_directly_in(path: RelativePath, depth: int) -> bool:
    """Whether the file is in the folder `path[:depth]`, or in its `images` folder as in Tiny ImageNet."""
    return len(path) > depth and path[depth:-1] in ((), ("images",))


def _annotated_classes(tree: FileTree, paths: list[RelativePath], annotations: RelativePath) -> list[str]:
    rows = (line.split("\t") for line in tree.read(annotations).decode("utf-8-sig", "replace").splitlines())
    class_of = {row[0]: row[1] for row in rows if len(row) > 1}
    for path in paths:
        if path[-1] not in class_of:
            raise InputError(
                f"{tree.locate(path)} has no line in {tree.locate(annotations)}. Add one, or remove the file."
            )
    return [class_of[path[-1]] for path in paths]
