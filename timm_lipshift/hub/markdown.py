"""Put text from anywhere into Markdown so that it stays text."""

import json
import re
from collections.abc import Sequence

from tabulate import tabulate

# An underscore inside a word, and a colon before a space, mean nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?! )")
_WIDTH = 100


def text(words: str) -> str:
    """Escape words for the middle of a line. Not all renderers take backslashes, but all take references."""
    line = "".join(char for char in " ".join(words.split()) if char.isprintable())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", line)


def code_block(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def json_list(names: Sequence[str]) -> str:
    """Show names exactly, line breaks and invisible characters included, in a form that can be pasted."""
    lines = [""]
    for name in names:
        item = json.dumps(name, ensure_ascii=not name.isprintable())
        if lines[-1] and len(lines[-1]) + len(item) > _WIDTH:
            lines.append("")
        lines[-1] += f" {item},"
    return code_block("json", "[" + "\n".join(lines)[1:-1] + "]")


def table(header: Sequence[str], *rows: Sequence[str]) -> str:
    """The cells must be escaped already."""
    return tabulate(rows, header, "github", disable_numparse=True)
