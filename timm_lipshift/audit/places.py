"""A certificate is made to be sent, so its file names each place by a path from its own folder."""

import os
from collections.abc import Callable
from pathlib import Path

from ..data import NAMES, LabelChoice

_FOLDER = "local-dir:"


class Places:
    """Turn each place from what a record in memory holds to what the `file` does, or back."""

    def __init__(self, file: str | Path, is_writing: bool) -> None:
        path = Path(file).absolute()
        # A write replaces a link, and a read follows it.
        self._folder = path.parent.resolve() if is_writing else path.resolve().parent
        self._is_writing = is_writing
        self._move: Callable[[str], str] = self._relative if is_writing else self._absolute

    def model(self, source: str) -> str:
        if source.startswith(_FOLDER):
            return _FOLDER + self._move(source.removeprefix(_FOLDER))
        return self._move(source) if source.startswith(".") or Path(source).is_absolute() else source

    def data(self, source: str) -> str:
        return source if source in NAMES else self._move(source)

    def labels(self, text: str | None) -> str | None:
        """A table that is named from inside the data stays so."""
        table = LabelChoice.parse(text).table
        is_from_file = table.startswith(".") and not self._is_writing and (self._folder / table).is_file()
        if text and (is_from_file or Path(table).is_absolute()):
            return self._move(table) + text.removeprefix(table)
        return text

    def _relative(self, text: str) -> str:
        path = Path(text).parent.resolve() / Path(text).name  # an image that is a link keeps its name
        try:
            steps = Path(os.path.relpath(path, self._folder)).as_posix()
        except ValueError:  # on another drive
            steps = path.name
        return steps if steps.startswith("../") else f"./{steps}"  # so that it never reads as a set's name

    def _absolute(self, text: str) -> str:
        return text if Path(text).is_absolute() else os.path.normpath(self._folder / text)
