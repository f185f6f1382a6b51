"""Print names safely: they must not steer the terminal, nor fall apart in a command that is pasted."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# Controls other than the tab, marks that break or reverse a line, and bytes that were not text.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A progress bar starts a write by going back to its line's start, and goes up in a write of its own.
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z|")
_IS_WINDOWS = sys.platform == "win32"


def printable(text: str) -> str:
    """Give one line, with whatever a terminal would obey spelt out as Python does."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def command_line(words: Iterable[str]) -> str:
    """Quote for this system's shell. cmd.exe takes single quotes for part of the word."""
    return " ".join(map(_for_windows, words)) if _IS_WINDOWS else shlex.join(words)


def _for_windows(word: str) -> str:
    # PowerShell would part a bare `--labels=a.csv` at its dot.
    if re.fullmatch(r"[\w./\\:][\w./\\:=+-]*|-[\w-]*", word):
        return word
    escaped = re.sub(r'(\\*)("|\Z)', lambda match: 2 * match[1] + 2 * match[2], word)
    return f'"{escaped}"'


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
