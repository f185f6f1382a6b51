"""Keep file and class names from moving the cursor, recolouring or retitling the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# Controls other than the tab, marks that break or reverse a line, and bytes that were not text.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A progress bar starts a write by going back to its line's start, and goes up in a write of its own.
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z|")


def printable(text: str) -> str:
    """Give one line, with whatever a terminal would obey spelt out as Python does."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


@contextmanager
def guarded_output() -> Iterator[None]:
    """Pass all that is printed, warned or logged through `printable_lines`."""
    out, err = (cast(TextIO, _Guarded(stream)) if stream else None for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        move = cast(re.Match[str], _BAR_MOVE.match(text))[0]
        safe, encoding = move + printable_lines(text[len(move) :]), self._stream.encoding or "utf-8"
        self._stream.write(safe.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
