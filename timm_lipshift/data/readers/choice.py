"""What the user says about a source that can be read in several ways."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ..groups import EARLIER_CUT

FOLDERS = "folders"
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".lst",
    ".json",
    ".jsonl",
    ".ndjson",
    ".xlsx",
    ".xlsm",
    ".xls",
    ".ods",
)

_TABLE_AND_COLUMN = re.compile(
    rf"(.+?\.(?:{'|'.join(s[1:] for s in TABLE_SUFFIXES)}|parquet))(?::(.+))?", re.I
)


@dataclass(frozen=True)
class LabelChoice:
    """The value of `--labels`. All fields are empty where the choice is left to the readers."""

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

    @property
    def is_given(self) -> bool:
        return bool(self.folders or self.table or self.column)

    def refuse(self, source: object, *, column_applies: bool = False) -> None:
        """For a source that has no such choice: an option must not be ignored in silence."""
        if self.folders or self.table or (self.column and not column_applies):
            remedy = "can only name one of its columns" if column_applies else "does not apply to it"
            raise InputError(f"{source} is not a folder or .zip of image files, so --labels {remedy}.")


@dataclass(frozen=True)
class Options:
    labels: LabelChoice
    groups: str | None
    allow_missing: bool  # A table may name files that do not exist, to be skipped when they are read.

    @property
    def as_written(self) -> bool:
        """Runs and certificates of release 0.3 knew no masks, lists of splits, workbooks or EMNIST."""
        return self.groups == EARLIER_CUT


def anchored(text: str | None, source: str | Path) -> str | None:
    """The same `--labels`, in words that hold in any working directory."""
    choice = LabelChoice.parse(text)
    table = Path(choice.table).expanduser()
    if not table.is_file() or (Path(source).expanduser() / table).is_file():
        return text
    return str(table.absolute()) + (f":{choice.column}" if choice.column else "")
