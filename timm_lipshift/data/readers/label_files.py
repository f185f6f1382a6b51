"""What one table of file names says about each image: its label, split and group."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO

from ...errors import InputError
from ...utils.terminal import command_line
from . import sheets
from .choice import Options
from .columns import SNIFFED_ROWS, Columns, NamesImage, file_column, find_layout, is_bit, is_one
from .files import RelativePath, is_image
from .finder import Finder
from .sheets import Row, Sheet
from .words import split_in_name

# As pandas, R, databases and spreadsheets write an empty cell or an error.
_NO_VALUE = re.compile(r"|NA|NaN|nan|[Nn]/[Aa]|NULL|null|#N/A|#[A-Z/0]+[!?]")
_FLOAT = re.compile(r"[0-9]+(\.0+|(\.[0-9]+)?[eE]\+0[0-9])")
_SEVERAL_LABELS = re.compile(r'\[".*", ?".*"\]|\{"choices":.*')
_LABEL_FILE, _SPLIT_FILE = (
    re.compile("label|truth", re.I),
    re.compile("(?!.*label)(.*partition|(train_(val_)?test_|data_?)?split)s?[.].*"),
)
# Two benchmarks whose lists have no header: Tiny ImageNet's labels, and CUB-200's splits by image number.
_TINY_IMAGENET_LABELS, _CUB_SPLITS, _CUB_IMAGES = "val_annotations.txt", "train_test_split.txt", "images.txt"

ByImage = dict[RelativePath, str]


class UnreadError(InputError):
    """Nothing shows that the file names images at all."""


@dataclass(eq=False)
class LabelFile:
    """Faults are noted and not raised, since they matter only if the table is used."""

    origin: str
    path: RelativePath
    sheet: Sheet
    columns: Columns
    rows: dict[RelativePath, Row] = field(default_factory=dict)
    labels: ByImage = field(default_factory=dict)  # Of the rows that have one.
    splits: ByImage = field(default_factory=dict)  # From a column, or from the sheet's name.
    missing: ByImage = field(default_factory=dict)  # A message for each name that fits no image.
    fault: str = ""
    label_fault: str = ""  # It does not matter to a table that only gives splits.
    warnings: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        kind = "one-hot columns" if len(self.columns.label) > 1 else "column"
        return f"the {kind} {self.columns.titles(self.columns.label)} of {self.origin}"

    def named_split(self, depth: int) -> str:
        """The split in the name of the file, or else of its folder below the `depth` that wrap all."""
        names = (self.path[-1], *self.path[depth:-1][-1:])
        return next(filter(None, map(split_in_name, names)), "")

    def gives_splits(self, depth: int) -> bool:
        return self.columns.split is not None or bool(self.splits or self.named_split(depth))

    @property
    def is_sure(self) -> bool:
        """Whether a heading or the file's name says that the column holds labels."""
        is_named = _LABEL_FILE.search(self.path[-1]) or split_in_name(self.path[-1])
        return self.columns.is_sure or bool(self.columns.label and is_named)

    @property
    def option(self) -> str:
        """The flag that makes this table decide."""
        column = "" if self.columns.is_sure else f":{self.columns.title(self.columns.label[0])}"
        return f"--labels {command_line(['/'.join(self.path) + column])}"

    @property
    def doubt(self) -> str:
        """Why the table's candidates for labels are not simply taken."""
        columns = self.columns
        if columns.label:
            return f"{self.origin} may or may not hold the labels. To take them, pass {self.option}."
        names = columns.titles(columns.candidates, " or ")
        doubt = f"{self.origin} could have its labels in the columns {names}."
        if all(is_bit(cell) for at in columns.candidates for cell in columns.cells[at]):
            row = max(columns.rows, key=lambda row: sum(is_one(row.cell(at)) for at in columns.candidates))
            doubt += f" {self.where(row)} marks several of them, but an image has one class."
        return f"{doubt} Choose with --labels COLUMN, or one-hot columns with --labels A,B,C."

    def where(self, row: Row) -> str:
        return f"{self.sheet.unit} {row.line} of {self.origin}"

    def cells(self, column: int) -> ByImage:
        return {path: cell for path, row in self.rows.items() if (cell := _value(row.cell(column)))}

    def check(self, allow_missing: bool, with_labels: bool) -> None:
        missing = "" if allow_missing else next(iter(self.missing.values()), "")
        if problem := missing or self.fault or (with_labels and self.label_fault):
            raise InputError(problem)


def read(
    file: IO[bytes], origin: str, path: RelativePath, finder: Finder, options: Options
) -> list[LabelFile]:
    """One for each sheet that names images, relative to the folder of `path`."""
    content, name, folder = file.read(sheets.MAX_BYTES + 1), path[-1].lower(), path[:-1]
    if len(content) > sheets.MAX_BYTES:
        raise UnreadError(f"{origin} is beyond the limit of {sheets.MAX_BYTES // 10**6} MB for a table.")
    tests: tuple[NamesImage, ...] = (  # The first needs no list of the folder, which may be vast.
        lambda cell: bool(finder.exact(cell, folder)),
        lambda cell: is_image(cell) and bool(finder.find(cell, folder)),
        lambda cell: bool(finder.find(cell, folder)),
        is_image,
    )
    text, is_unicode = "", True
    try:
        if name.endswith(sheets.WORKBOOK_SUFFIXES):
            found = sheets.read_workbook(content, origin)
        elif name.endswith(".parquet"):
            found = [sheets.read_parquet(content, origin)]
        else:
            text, is_unicode = sheets.decode_text(content, origin)
            if name.endswith(sheets.JSON_SUFFIXES) and text.strip():
                found = [sheets.read_json(text, origin)]
            elif name == _CUB_SPLITS and finder.tree.holds((*folder, _CUB_IMAGES)):
                found = [_read_cub(text, finder.tree.read((*folder, _CUB_IMAGES)).decode(errors="replace"))]
            else:
                found = [_read_text(text, origin, tests)]
    except InputError as error:
        if any(map(tests[1], re.split('[",;\t\r\n]', text[:100_000]))) or name.endswith(".parquet"):
            raise
        raise UnreadError(str(error)) from None

    files, wanted = [], "2" if name == _TINY_IMAGENET_LABELS else options.labels.column
    lists_splits = bool(_SPLIT_FILE.fullmatch(name))
    for sheet in found:
        if layout := next(filter(None, (find_layout(sheet, test) for test in tests)), None):
            where = f"{origin} (sheet {sheet.name!r})" if len(found) > 1 else origin
            files.append(
                LabelFile(where, path, sheet, Columns(*layout, wanted, options.groups, lists_splits))
            )
            _fill(files[-1], finder, is_unicode)
    if not files and (count := max(len(sheet.rows) + bool(sheet.header) for sheet in found)) < 2:
        raise UnreadError(f"{origin} {'has a header but no rows' if count else 'is empty'}.")
    return files


def _read_text(text: str, origin: str, tests: Sequence[NamesImage]) -> Sheet:
    """The separator is the one under which most cells name images."""
    lines = io.StringIO(text, newline="").readlines()
    first = [line for line in lines[: 10 * SNIFFED_ROWS] if line.strip()][:SNIFFED_ROWS]
    starts = {separator: sheets.split_lines(first, separator) for separator in sheets.SEPARATORS}
    for test in tests:
        scores = {
            separator: (score[:2], separator != " " and len(rows[-1].cells) > 1)
            for separator, rows in starts.items()
            if (score := file_column(rows, [], test)[0])[0]
        }
        if scores:
            break
    else:
        return Sheet(starts[","], "Line")
    separator = max(scores, key=scores.__getitem__)
    sheet, file = sheets.read_csv(lines, separator, origin), file_column(starts[separator], [], test)[1]
    # A cell in quotes may span lines, but not lines that are rows themselves.
    for row in sheet.rows:
        breaks = len(re.findall("\r\n?|\n", "".join(row.cells)))
        for line in lines[row.line - 1 : row.line + breaks] if breaks else ():
            hidden = Row(0, [cell.strip('" \r\n') for cell in line.split(separator)])
            is_row = len(hidden.cells) >= min(2, len(row.cells)) and hidden.cell(file) != row.cell(file)
            if is_row and test(hidden.cell(file)):
                raise InputError(
                    f"Line {row.line} of {origin} opens a quote that it does not close, which hides the "
                    f"line for {hidden.cell(file)[:200]!r}. Check its quotes."
                )
    return sheet


def _read_cub(flags: str, images: str) -> Sheet:
    names = {number: name for number, _, name in (line.partition(" ") for line in images.splitlines())}
    pairs = enumerate((line.partition(" ") for line in flags.splitlines()), 1)
    rows = [Row(at, [names.get(number, number), flag.strip()]) for at, (number, _, flag) in pairs if number]
    return Sheet(rows, "Line", ["file", "is_train"])


def _fill(table: LabelFile, finder: Finder, is_unicode: bool) -> None:
    columns, of_sheet, of_file = table.columns, split_in_name(table.sheet.name), table.named_split(0)
    for row in columns.rows:
        try:
            split = of_sheet if columns.split is None else columns.split_in(row)
            path = _image(table, row, finder, split or of_file)
            table.rows.setdefault(path, row)
            if columns.split is not None and not split:
                raise InputError(f"has the split {row.cell(columns.split)!r}. Write train, val or test.")
            _note("split", table.splits, path, split)
        except InputError as error:
            table.fault = table.fault or f"{table.where(row)} {error}"
            continue
        try:
            _note("label", table.labels, path, _label(row, columns))
        except InputError as error:
            table.label_fault = table.label_fault or f"{table.where(row)} {error}"
    labelled = {table.splits.get(path) for path in table.labels}
    for path, row in table.rows.items():
        if path not in table.labels and table.splits.get(path) in labelled and not table.label_fault:
            table.label_fault = f"{table.where(row)} has no label. Add one, or remove the line."
    if columns.label and not columns.is_sure:
        taken = columns.titles(columns.label)
        table.warnings.append(f"{table.origin} has no column headed 'label', so {taken} gives the labels.")
    if not is_unicode and not "".join(table.labels.values()).isascii():
        table.warnings.append(f"{table.origin} was read as Windows-1252. If that is wrong, save it as UTF-8.")


def _note(kind: str, said: ByImage, path: RelativePath, value: str | None) -> None:
    if value and said.setdefault(path, value) != value:
        raise InputError(
            f"gives {'/'.join(path)} the {kind} {value!r}, but an earlier line says {said[path]!r}. An image "
            f"cannot have several {kind}s."
        )


def _image(table: LabelFile, row: Row, finder: Finder, split: str) -> RelativePath:
    name, folder = row.cell(table.columns.file), table.path[:-1]
    found = finder.find(name, folder)
    if len(found) > 1:  # Splits often number their files alike.
        found = [path for path in found if split and split in map(split_in_name, path[:-1])] or found
    if len(found) > 1:  # Another cell may name the folder. A number could do so by chance.
        words = {cell for cell in row.cells if not cell.isdigit()}
        found = [path for path in found if words.intersection(path[-2:-1])] or found
    if len(found) > 1:
        both = " or ".join(map("/".join, found[:2]))
        raise InputError(f"names {name!r}, which could be {both}. Give the whole path.")
    if found:
        return found[0]
    problem = (
        f"names {name[:200]!r}, which is not an image in {finder.tree.root.absolute()}. Correct the line, or "
        f"remove it.{'' if name.isascii() else ' If its letters look wrong, save the table as UTF-8.'}"
    )
    if not name:
        raise InputError(problem)
    path = (*folder, *name.replace("\\", "/").split("/"))
    table.missing.setdefault(path, f"{table.where(row)} {problem}")
    return path


def _label(row: Row, columns: Columns) -> str:
    if any(columns.header) and len(row.cells) > len(columns.header):
        raise InputError(
            "has more cells than the header. Name every column, and put quotes round a cell that holds the "
            "separator."
        )
    if len(columns.label) > 1:
        ones = [at for at in columns.label if is_one(row.cell(at))]
        if len(ones) > 1 or not all(is_bit(row.cell(at)) for at in columns.label):
            raise InputError(f"must have a 1 in one of {columns.titles(columns.label)}, and 0 in the rest.")
        return columns.title(ones[0]) if ones else ""
    label = row.cell(columns.label[0]) if columns.label else ""
    if re.search("[\0-\x1f]", label):
        raise InputError(f"has the label {label[:40]!r}, with a control character. Check its quotes.")
    if _SEVERAL_LABELS.fullmatch(label) and not columns.wanted:
        raise InputError(
            f"has several labels, {label[:80]}. Give each image one, or make each such list a class with "
            f"--labels {command_line([columns.title(columns.label[0])])}."
        )
    return _value(label)


def _value(cell: str) -> str:
    if _FLOAT.fullmatch(cell) and float(cell).is_integer():  # As pandas and NumPy write whole numbers.
        return cell.partition(".")[0] if "e" not in cell.lower() else str(int(float(cell)))
    return "" if _NO_VALUE.fullmatch(cell) else cell.replace("\N{NO-BREAK SPACE}", " ")
