"""Settings of the whole process that reading borrows, and gives back however its threads overlap."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from PIL import PngImagePlugin


@contextmanager
def ignoring_warnings(message: str = "", module: str = "") -> Iterator[None]:
    """`catch_warnings` restores all filters, so it can bring back one that another thread has withdrawn."""
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(message), Warning, re.compile(module), 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # The caller has reset the filters meanwhile.
            filters.remove(entry)


class _LenientDecoders:
    """Lets the image libraries pass over odd metadata. The first thread in begins it, the last ends it."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._begin()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _begin(self) -> None:
        # Editors write XMP beyond Pillow's 1 MB for one chunk. Its 64 MB for all of a file's text still hold.
        limit = PngImagePlugin.MAX_TEXT_CHUNK
        self._undo.callback(setattr, PngImagePlugin, "MAX_TEXT_CHUNK", limit)
        PngImagePlugin.MAX_TEXT_CHUNK = max(limit, PngImagePlugin.MAX_TEXT_MEMORY)
        # Pillow warns about metadata, or about a size that we check ourselves.
        self._undo.enter_context(ignoring_warnings(module="PIL"))
        # Their remarks on metadata would reach the terminal once for each file, without its name.
        for logger in map(logging.getLogger, ("imagecodecs", "tifffile")):
            logger.addHandler(_SILENCE)
            self._undo.callback(logger.removeHandler, _SILENCE)


_SILENCE = logging.NullHandler()
lenient_decoders = _LenientDecoders()
