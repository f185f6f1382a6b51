"""From a file name as a table spells it to the image that it means."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import PurePosixPath
from urllib.parse import unquote

from ..files import FileTree, RelativePath, is_image
from ..labels import composed
from ..listing import split_in_name

_ROOTED = re.compile(r"[\\/~]|[a-z][a-z0-9+]*:[\\/]", re.IGNORECASE)
_UPLOADED = re.compile(r"(^|[\\/])uploads?[\\/]", re.IGNORECASE)
# Label Studio puts this before the name of each file that it is sent.
_UPLOAD_TAG = re.compile("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[-_]|^[0-9a-f]{8}-")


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
        return self._by_path(_key(text), folder) or self._from_elsewhere(text, folder)

    def _by_path(self, key: RelativePath, folder: RelativePath) -> list[RelativePath]:
        if found := self._by_end.get(key, []):
            nearest = [path for path in found if path[: -len(key)] == folder]
            return nearest or [path for path in found if path[: len(folder)] == folder] or found
        # A path from another machine, or from above the tree, ends with a whole path of the tree.
        for start in range(1, len(key)):
            ends = self._by_end.get(key[start:], [])
            if found := [path for path in ends if path[: -len(key[start:])] in ((), folder)]:
                return found
        return []

    def _from_elsewhere(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """By the end of a path or address whose folders are those of a labelling tool or another machine."""
        is_upload = bool(_UPLOADED.search(text))
        if not (is_upload or _ROOTED.match(text) or _UPLOAD_TAG.match(text)):
            return []
        address = text.partition("?d=")[2] or text.partition("?")[0]
        for key in dict.fromkeys((_key(text), _key(unquote(address)))):
            if not key or not is_image(key[-1]):
                continue
            for name in dict.fromkeys((key[-1], _UPLOAD_TAG.sub("", key[-1]))):
                for start in range(len(key)):
                    # A folder that tells images apart here must not be dropped: the image is missing.
                    above = key[start - 1 : start] if start else ()
                    if above and not is_upload and (above[0] in self._folders or split_in_name(above)):
                        break
                    if found := self._by_path((*key[start:-1], name), folder):
                        return found
                if is_upload and (found := self._by_uploaded_name.get(name, [])):
                    return found
        return []

    @cached_property
    def _folders(self) -> set[str]:
        return {_fold(name) for name in {name for path in self.tree.paths for name in path[:-1]}}

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[RelativePath]]:
        """Under the names that web frameworks give to uploads."""
        index = defaultdict(list)
        for path in self.tree.paths:
            if is_image(path[-1]):
                index[re.sub(r"[^-\w.]", "", _fold(path[-1]).replace(" ", "_"))].append(path)
        return index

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


def _key(text: str) -> RelativePath:
    return tuple(part for part in re.split(r"[\\/]", _fold(text)) if part not in ("", "."))


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", composed(text)).casefold()
