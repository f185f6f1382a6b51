"""From a file name as a table spells it to the image that it means."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import PurePosixPath

from ..files import FileTree, RelativePath, is_image
from ..labels import composed


class FileFinder:
    def __init__(self, tree: FileTree) -> None:
        self.tree = tree

    def exact(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """The image at this very path, from the table's `folder`. Needs no list of the tree."""
        if not is_image(text):
            return []
        spelled = PurePosixPath(text.replace("\\", "/"))
        path = (*folder, *spelled.parts)
        if spelled.is_absolute():
            root = self.tree.root.absolute().as_posix()
            path = (spelled.relative_to(root) if spelled.is_relative_to(root) else spelled).parts
        while ".." in path[1:] and path[0] != ".." and len(folder) >= path.index(".."):
            index = path.index("..")  # Out of the table's folder, but still inside the tree.
            path = path[: index - 1] + path[index + 1 :]
        return [path] if self.tree.holds(path) else []

    def find(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """Every image that fits, also with other letter case, without its suffix, or by a path's end."""
        if found := self.exact(text, folder):
            return found
        key = tuple(part for part in re.split(r"[\\/]", _fold(text)) if part not in ("", "."))
        if found := self._by_end.get(key, []):
            nearest = [path for path in found if path[: -len(key)] == folder]
            return nearest or [path for path in found if path[: len(folder)] == folder] or found
        # A path from another machine, or from above the tree, ends with a whole path of the tree.
        for start in range(1, len(key)):
            ends = self._by_end.get(key[start:], [])
            if found := [path for path in ends if path[: -len(key[start:])] in ((), folder)]:
                return found
        return []

    @cached_property
    def _by_end(self) -> dict[RelativePath, list[RelativePath]]:
        index = defaultdict(list)
        for path in self.tree.paths:
            if is_image(path[-1]):
                *folders, name = map(_fold, path)
                for start in range(len(path)):
                    index[(*folders[start:], name)].append(path)
                    index[(*folders[start:], name.rpartition(".")[0])].append(path)
        return index


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", composed(text)).casefold()
