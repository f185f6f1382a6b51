"""The user's word on where labels come from, for sources that can be read in several ways."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

FOLDERS = "folders"
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")

_TABLE_AND_COLUMN = re.compile(
    rf"(.+?\.(?:{'|'.join(s[1:] for s in TABLE_SUFFIXES)}|parquet))(?::(.+))?", re.I
)


@dataclass(frozen=True)
class LabelChoice:
    """All fields are empty where the choice is left to the readers."""

    folders: bool = False
    table: str = ""
    column: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "LabelChoice":
        if text is None:
            return cls()
        if not text.strip():
            raise InputError(f"--labels is empty. Give {FOLDERS}, a table, a column, or TABLE:COLUMN.")
        if match := _TABLE_AND_COLUMN.fullmatch(text):
            return cls(table=match[1], column=match[2] or "")
        return cls(folders=True) if text == FOLDERS else cls(column=text)

    def __bool__(self) -> bool:
        return bool(self.folders or self.table or self.column)

    def refuse(self, source: object, *, column_applies: bool = False) -> None:
        """For a source that has no such choice: an option must not be ignored in silence."""
        if self.folders or self.table or (self.column and not column_applies):
            remedy = "can only name one of its columns" if column_applies else "does not apply to it"
            raise InputError(f"{source} is not a folder or .zip of image files, so --labels {remedy}.")


def anchored(text: str | None, source: str | Path) -> str | None:
    """The same choice, in words that hold in any working directory."""
    choice = LabelChoice.parse(text)
    table = Path(choice.table).expanduser()
    if not table.is_file() or (Path(source).expanduser() / table).is_file():
        return text
    return str(table.absolute()) + (f":{choice.column}" if choice.column else "")
