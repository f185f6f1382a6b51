"""One folder of images per class, optionally under split folders. Includes Tiny ImageNet's tree."""

import unicodedata
from collections import defaultdict

from ...errors import InputError
from ..files import FileTree, RelativePath
from ..image_set import ImageSet
from ..labels import index_names
from ..pixels import Size, decode_all
from ..splits import SPLIT_NAMES

_READABLE = ("png", "jpg", "jpeg", "jfif", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "pbm")
# Counted as images, so that they are refused by name and not dropped in silence.
_UNREADABLE = ("avif", "dcm", "heic", "heif", "jp2", "jxl")
_SUFFIXES = tuple(f".{suffix}" for suffix in _READABLE + _UNREADABLE)
_LAYOUT = "Use <class>/<image> or train|val|test/<class>/<image>, with at least 2 classes."


def is_image(path: RelativePath) -> bool:
    return path[-1].lower().endswith(_SUFFIXES)


def read(tree: FileTree, size: Size | None) -> dict[str, ImageSet]:
    paths = [path for path in tree.paths if is_image(path)]
    if not paths:
        raise InputError(f"{tree.root} holds no images, train.npz, parquet or CIFAR files. {_LAYOUT}")
    # Lay out every split first: a misplaced file should not wait for the decoding of the others.
    layout = _lay_out(tree, paths)
    found = {}
    for split, class_of in layout.items():
        files = ((str(tree.locate(path)), tree.read(path)) for path in class_of)
        # macOS and Linux spell accented names differently.
        names = [unicodedata.normalize("NFC", name) for name in class_of.values()]
        found[split] = ImageSet(decode_all(files, len(class_of), size), *index_names(names))
    return found


def _lay_out(tree: FileTree, paths: list[RelativePath]) -> dict[str, dict[RelativePath, str]]:
    """The class of each image, by split."""
    depth = 0  # Of the wrapping folders that archives add.
    while all(len(path) > depth + 2 and path[depth] == paths[0][depth] for path in paths):
        depth += 1
    folders: dict[str, list[RelativePath]] = defaultdict(list)
    for path in paths:
        if len(path) > depth + 1:
            folders[path[depth]].append(path)

    # A folder named "train" that holds images itself is a class, as in CIFAR-100.
    train = next((members for name, members in folders.items() if name.lower() == "train"), None)
    if train is None or _is_flat(train, depth + 1):
        if len(folders) > 1 and all(name.lower() in SPLIT_NAMES for name in folders):
            raise InputError(f"{tree.root} has split folders, but no train folder with classes. {_LAYOUT}")
        return {"train": _classes_from_folders(tree, paths, depth)}

    layout = {}
    for name, members in folders.items():
        folder, split = members[0][: depth + 1], name.lower()
        if split not in SPLIT_NAMES or split in layout:
            raise InputError(
                f"{tree.locate(folder)} holds images but is not a split of its own. Move it away, or name "
                f"it one of {', '.join(SPLIT_NAMES)}."
            )
        annotations = (*folder, "val_annotations.txt")
        if not _is_flat(members, depth + 1):
            layout[split] = _classes_from_folders(tree, members, depth + 1)
        elif annotations in tree.paths:
            layout[split] = _classes_from_annotations(tree, members, annotations)
        elif split != "test":  # Only a test split is commonly published without labels.
            raise InputError(f"The images in {tree.locate(folder)} have no class folders. {_LAYOUT}")
    return layout


def _is_flat(paths: list[RelativePath], depth: int) -> bool:
    return all(_lies_directly_in(path, depth) for path in paths)


def _lies_directly_in(path: RelativePath, depth: int) -> bool:
    """Whether the file is in the folder `path[:depth]`, or in its `images` folder as in Tiny ImageNet."""
    return len(path) > depth and path[depth:-1] in ((), ("images",))


def _classes_from_folders(tree: FileTree, paths: list[RelativePath], depth: int) -> dict[RelativePath, str]:
    for path in paths:
        if not _lies_directly_in(path, depth + 1):
            raise InputError(f"{tree.locate(path)} is not directly inside a class folder. {_LAYOUT}")
    return {path: path[depth] for path in paths}


def _classes_from_annotations(
    tree: FileTree, paths: list[RelativePath], annotations: RelativePath
) -> dict[RelativePath, str]:
    rows = (line.split("\t") for line in tree.read(annotations).decode("utf-8-sig", "replace").splitlines())
    class_of = {row[0]: row[1] for row in rows if len(row) > 1}
    for path in paths:
        if path[-1] not in class_of:
            raise InputError(
                f"{tree.locate(path)} has no line in {tree.locate(annotations)}. Add one, or remove the file."
            )
    return {path: class_of[path[-1]] for path in paths}
