"""Print names safely: they must not steer the terminal, nor fall apart in a command that is pasted."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# Controls other than the tab, marks that break or reverse a line, and bytes that were not text.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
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


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out text in columns, for a terminal."""
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, list(map(printable, header)), "plain", disable_numparse=True)
