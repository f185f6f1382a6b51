"""From a file name as a table spells it to the image that it means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from urllib.parse import unquote

from ..classes import composed
from .files import FileTree, RelativePath, is_image
from .words import split_in_name

_FROM_ELSEWHERE = re.compile(r"[\\/~]|[a-z][a-z0-9+]*:[\\/]|uploads?[\\/]", re.I)
# Label Studio puts this before the name of each file that it is sent.
_UPLOAD_TAG = re.compile(r"(?<![^\\/])([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[-_]|[0-9a-f]{8}-)")


class Finder:
    """A name means the file at that path, or else the `photos` whose paths end as it does."""

    def __init__(self, tree: FileTree, photos: Callable[[], Sequence[RelativePath]]) -> None:
        self.tree, self._photos = tree, photos
        self._endings: dict[str, dict[RelativePath, list[RelativePath]]] = {}

    def exact(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """The image at this very path, from the table's `folder`. Needs no list of the tree."""
        if not is_image(text):
            return []
        path = PurePosixPath(posixpath.normpath(posixpath.join(*folder, text.replace("\\", "/"))))
        if path.is_absolute() and path.is_relative_to(root := self.tree.root.absolute().as_posix()):
            path = path.relative_to(root)
        return [path.parts] if self.tree.holds(path.parts) else []

    def find(self, text: str, folder: RelativePath) -> list[RelativePath]:
        """Every image that fits best. Letter case and the suffix do not matter."""
        if found := self.exact(text, folder):
            return found
        if not (_FROM_ELSEWHERE.match(text) or _UPLOAD_TAG.match(text)):
            return self._by_ending(text, folder, is_from_elsewhere=False)
        address = unquote(text.partition("?d=")[2] or text.partition("?")[0])
        spellings = (address, text, _UPLOAD_TAG.sub("", address))
        return next(filter(None, (self._by_ending(one, folder, True) for one in spellings)), [])

    def _by_ending(self, text: str, folder: RelativePath, is_from_elsewhere: bool) -> list[RelativePath]:
        parts = tuple(part for part in re.split(r"[\\/]", _fold(text)) if part not in ("", "."))
        endings = self._endings_of(parts[-1]) if parts else {}
        start = next((start for start in range(len(parts)) if parts[start:-1] in endings), None)
        if start is None:
            return []
        found, length = endings[parts[start:-1]], len(parts) - start
        if nearest := [path for path in found if path[:-length] == folder or (start and len(path) == length)]:
            return nearest
        # Folders that are not here may be dropped. One that tells images apart here means a missing image.
        if start and (not is_from_elsewhere or self._tells_apart(parts[start - 1], text)):
            return []
        return [path for path in found if path[: len(folder)] == folder] or found

    def _tells_apart(self, folder: str, text: str) -> bool:
        return "upload" not in text and bool(folder in self._folders or split_in_name(folder))

    def _endings_of(self, name: str) -> dict[RelativePath, list[RelativePath]]:
        """The images of this name, under each run of folders that their paths end with."""
        if name not in self._endings:
            self._endings[name] = defaultdict(list)
            for path in self._by_name.get(name, ()):
                folders = tuple(map(_fold, path[:-1]))
                for start in range(len(path)):
                    self._endings[name][folders[start:]].append(path)
        return self._endings[name]

    @cached_property
    def _by_name(self) -> dict[str, list[RelativePath]]:
        index = defaultdict(list)
        for path in self._photos():
            index[name := _fold(path[-1])].append(path)
            index[name.rpartition(".")[0]].append(path)
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return set(map(_fold, {name for path in self._photos() for name in path[:-1]}))


def _fold(text: str) -> str:
    """Web frameworks turn the spaces in an upload's name into underscores."""
    return unicodedata.normalize("NFKC", composed(text)).casefold().replace(" ", "_")
