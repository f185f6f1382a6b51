"""Where a sheet's header is, and which of its columns hold file names, labels, splits and groups."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..classes import composed
from ..groups import group_columns
from ..table import examples
from .files import is_image
from .sheets import Row, Sheet
from .words import split_of_word

NamesImage = Callable[[str], bool]
SNIFFED_ROWS = 100

_FILE_HEADING = re.compile("id|name|file|image|img|path|photo")
_PLAIN_FILE_HEADING = re.compile("(image|img|file|photo)?[ _]?(id|name|path|file|filename)?", re.I)
_MASK_HEADING = re.compile("(mask|seg|segmentation|annotation|gt)s?([ _]?(file|path|name|id))*", re.I)
# In order of preference.
_LABEL_HEADINGS = (
    *("label", "labels", "labelname", "class", "classname", "classlabel", "category", "target"),
    *("categoryname", "classid", "classindex", "labelid", "categoryid", "groundtruth", "choice", "choices"),
    *("diagnosis", "dx"),
)
_SPLIT_HEADINGS = ("set", "subset", "partition", "phase", "usage")
_SPLIT_FLAG = re.compile("is(train|training|test|val|valid|validation)(image)?")
_NOT_LABELS = re.compile(
    "(image|img|file)?(width|height|bytes|caption|text|prompt|description|notes?|comments?|url|md|sha|hash"
    "|date|datecaptured|time|timestamp|licen[cs]e|[xy](min|max)|roi[xy])|filesize|k?fold|(coco|flickr)url"
)
_ZERO, _ONE = (
    re.compile(rf"{digit}(\.0*)?(e\+0+)?|{word}", re.I) for digit, word in (("0", "false|"), ("1", "true"))
)


def file_column(
    rows: Sequence[Row], header: list[str], is_file: NamesImage
) -> tuple[tuple[int, bool, bool], int]:
    """How surely some column names images, and the one that does so most."""
    best, headings = ((0, False, False), 0), Row(0, header or (rows[0].cells if rows else []))
    for column in range(max((len(row.cells) for row in rows), default=0)):
        if _MASK_HEADING.fullmatch(headings.cell(column)):
            continue
        files = set(filter(is_file, {row.cell(column) for row in rows}))
        score = (
            len(files),
            any(map(is_image, files)),
            bool(_FILE_HEADING.search(_word(headings.cell(column)))),
        )
        best = (score, column) if files and score > best[0] else best
    return best


def find_layout(sheet: Sheet, is_file: NamesImage) -> tuple[list[Row], list[str], int] | None:
    """The rows of data, the header and the column of file names. None if no column names images."""
    score, file = file_column(sheet.rows[:SNIFFED_ROWS], sheet.header or [], is_file)
    if not score[0]:
        return None
    header, rows = (
        (sheet.header, sheet.rows) if sheet.header is not None else _find_header(sheet.rows, file, is_file)
    )
    # Bare numbers are also epochs, counts and classes, so they name images only under a fitting heading.
    heading = _word(Row(0, header).cell(file))
    if heading and not score[1] and (heading in _LABEL_HEADINGS or not _FILE_HEADING.search(heading)):
        return None
    return rows, header, file


def _find_header(rows: list[Row], file: int, is_file: NamesImage) -> tuple[list[str], list[Row]]:
    """The header is the last row above the images that has a known heading, or else is unlike the data."""

    def is_data(row: Row) -> bool:
        return is_image(row.cell(file)) or is_file(row.cell(file))

    def is_known(row: Row) -> bool:
        has_label = len(row.cells) > 1 and any(_word(cell) in _LABEL_HEADINGS for cell in row.cells)
        return has_label or bool(row.cell(file) and _PLAIN_FILE_HEADING.fullmatch(row.cell(file)))

    rows = [row for row in rows if not row.cells[0].startswith("#") or is_known(row) or is_data(row)]
    first = next(index for index, row in enumerate(rows) if is_data(row))
    below = [row for row in rows[first:] if not first or row.cells != rows[first - 1].cells]
    values = {
        (column, cell) for row in below for column, cell in enumerate(row.cells) if cell and column != file
    }
    # A title has one cell. A row with a mistyped file name has a label that is in use.
    wide = [
        at
        for at in range(first)
        if rows[at].cell(file) and len(rows[at].cells) >= min(2, len(below[0].cells))
    ]
    known = [at for at in wide if is_known(rows[at])]
    if unlike := known or [at for at in wide if values.isdisjoint(enumerate(rows[at].cells))]:
        header = rows[unlike[-1]].cells
        return header, [row for row in rows[unlike[-1] :] if row.cells != header]
    return [], rows[min(wide, default=first) :]


@dataclass(frozen=True)
class Columns:
    rows: list[Row]  # Without titles, headers and comments.
    header: list[str]  # Empty if there is none.
    file: int
    wanted: str  # The user's column of labels.
    wanted_groups: str | None
    lists_splits: bool  # The file's name says so.

    def heading(self, column: int) -> str:
        return Row(0, self.header).cell(column)

    def title(self, column: int) -> str:
        """A column without a heading goes by its number."""
        return self.heading(column) or str(column + 1)

    def titles(self, columns: Iterable[int], between: str = ", ") -> str:
        return examples([repr(self.title(column)) for column in columns], 12, between)

    @cached_property
    def cells(self) -> dict[int, set[str]]:
        """The values in each column but that of the files."""
        width = max(len(self.header), *(len(row.cells) for row in self.rows))
        return {at: {row.cell(at) for row in self.rows} for at in range(width) if at != self.file}

    @cached_property
    def stated(self) -> tuple[int, ...]:
        """The columns that the user names as labels, or that have the best heading for them."""
        if self.wanted:
            return self._named([self.wanted]) or self._named(self.wanted.split(","))
        # Of a nested key such as `value.choices`, the last part says what it holds.
        words = {at: {_word(self.heading(at)), _word(self.heading(at).split(".")[-1])} for at in self.cells}
        for word in _LABEL_HEADINGS:
            if found := [at for at in words if word in words[at]]:
                return tuple([at for at in found if not re.search(r"\d", self.heading(at))] or found)
        return ()

    def _named(self, names: list[str]) -> tuple[int, ...]:
        """By heading, in any letter case, or else by number. Nothing unless all are there."""
        titles = {composed(self.title(at)): at for at in reversed(self.cells)}
        loose = {str(at + 1): at for at in self.cells} | {text.casefold(): at for text, at in titles.items()}
        names = [composed(name.strip()) for name in names]
        found = [titles.get(name, loose.get(name.casefold(), -1)) for name in names]
        return () if -1 in found else tuple(dict.fromkeys(found))

    @cached_property
    def _flags(self) -> dict[int, str | None]:
        """Columns such as `is_valid`, with the split that each marks."""
        matches = {at: _SPLIT_FLAG.fullmatch(_word(self.heading(at))) for at in self.cells}
        bits = {at: match for at, match in matches.items() if match and all(map(is_bit, self.cells[at]))}
        return {at: split_of_word(match[1]) for at, match in bits.items()}

    @cached_property
    def split(self) -> int | None:
        """A slip under "split" must be reported, while "set" may head something else."""
        free = {at: _word(self.heading(at)) for at in self.cells if at not in self.stated}
        are_splits = {at: [bool(split_of_word(cell)) for cell in self.cells[at]] for at in free}
        tests: tuple[Callable[[int], object], ...] = (
            lambda at: free[at] == "split",
            lambda at: any(are_splits[at]) if free[at] in _SPLIT_HEADINGS else all(are_splits[at]),
            lambda at: at in self._flags,
            lambda at: self.lists_splits and free[at] in ("", *_SPLIT_HEADINGS),
        )
        return next((at for test in tests for at in free if test(at)), None)

    def split_in(self, row: Row) -> str | None:
        assert self.split is not None
        if self.split not in self._flags:
            return split_of_word(row.cell(self.split))
        unmarked = "test" if "train" in self._flags.values() else "train"
        return next((split for at, split in self._flags.items() if is_one(row.cell(at))), unmarked)

    @cached_property
    def _free(self) -> list[int]:
        return [at for at, cells in self.cells.items() if any(cells) and at not in (self.split, *self._flags)]

    @cached_property
    def groups(self) -> list[int]:
        titles = {self.title(at): at for at in self.cells}
        return [titles[title] for title in group_columns(list(titles), self.wanted_groups)]

    @cached_property
    def candidates(self) -> tuple[int, ...]:
        """The columns that could hold labels."""
        if self.wanted or (self.stated and not set(self.stated) <= set(self._bits)):
            return self.stated
        found = [
            at
            for at in self._free
            if not (_NOT_LABELS.fullmatch(_word(self.heading(at))) or self._counts(at))
        ]
        return tuple([at for at in found if not self.names_groups(at)] or found)

    def _counts(self, column: int) -> bool:
        """Whether it only numbers the rows, as pandas and R do. A lone column of numbers may be labels."""
        cells, is_unheaded = self.cells[column], any(self.header) and not self.heading(column)
        is_unique = len(cells) == len(self.rows) and all(map(str.isdigit, cells))
        return is_unique and (len(self._free) > 1 or is_unheaded)

    def names_groups(self, column: int) -> bool:
        """Also where `--groups` takes another column, since that makes this one no label."""
        return column in self.groups or bool(group_columns([self.heading(column)], None))

    @cached_property
    def _bits(self) -> tuple[int, ...]:
        return tuple(at for at in self._free if self.heading(at) and all(map(is_bit, self.cells[at])))

    @cached_property
    def label(self) -> tuple[int, ...]:
        """The stated column, else one-hot columns, else the only one left. Nothing where that is in doubt."""
        bits, stated = self._bits, self.stated
        marks = {sum(is_one(row.cell(at)) for at in bits) for row in self.rows}
        # A class may be called "target", like a column of labels.
        is_a_class = len(bits) > 2 and marks == {1} and set(stated) <= set(bits)
        if self.wanted or (len(stated) == 1 and not is_a_class):
            return stated
        if len(bits) > 1 and max(marks) == 1 and set(self.candidates) <= set(bits):
            return bits
        return self.candidates if len(self.candidates) == 1 else ()

    @property
    def is_sure(self) -> bool:
        """Whether more speaks for `label` than that no other column is left."""
        return bool(self.label and (self.stated or len(self.label) > 1 or not self.heading(self.label[0])))


def is_one(cell: str) -> bool:
    return bool(_ONE.fullmatch(cell))


def is_bit(cell: str) -> bool:
    return bool(_ZERO.fullmatch(cell)) or is_one(cell)


def _word(heading: str) -> str:
    return re.sub("[^a-z]", "", unicodedata.normalize("NFKC", heading).lower())
