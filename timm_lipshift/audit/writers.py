"""Write certified images as they come, to a JSON certificate or to CSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..drafts import drafting
from ..errors import InputError
from .certification import Certification
from .records import KIND, ImageRecord, Record

_COLUMNS = ("name", "label", "class", "radius", "original_radius", "certified", "true_class", "correct")
_OPENINGS = {".json": f'{{\n"kind": "{KIND}"', ".csv": "\ufeff" + ",".join(_COLUMNS)}


def check_output(path: Path) -> None:
    """Refuse, before any work, a file that `write_certificate` would not write."""
    if path.suffix.lower() not in _OPENINGS:
        raise InputError(f"The output must end in .json or .csv; got {path}")
    require_replaceable(path, _OPENINGS[path.suffix.lower()])


def write_certificate(
    certification: Certification, path: str | Path, images: Iterable[ImageRecord] | None = None
) -> None:
    """Run a certification into a .json or .csv file. `images` may wrap its iterator."""
    path = Path(path)
    check_output(path)
    write = _write_json if path.suffix.lower() == ".json" else _write_csv
    with replacing(path) as file:
        write(file, certification, certification if images is None else images)


def require_replaceable(path: Path, opening: str) -> None:
    """Only an empty file, or an earlier output of the same kind, is ever replaced."""
    if path.is_dir():
        raise InputError(f"The output, {path}, is a folder and not a file")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(opening.encode())) not in (opening.encode(), b""):
                raise InputError(f"{path} exists, and this command did not write it. Choose another --output")


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The file appears whole or not at all."""
    with (
        drafting(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def _write_json(file: TextIO, certification: Certification, images: Iterable[ImageRecord]) -> None:
    file.write(f'{{\n{_members(certification.header)},\n"results": [')
    for index, image in enumerate(images):
        file.write(("," if index else "") + "\n" + json.dumps(vars(image)))
    file.write(f"\n],\n{_members(certification.footer())}\n}}\n")


def _members(record: Record) -> str:
    return ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in record.model_dump().items())


def _write_csv(file: TextIO, certification: Certification, images: Iterable[ImageRecord]) -> None:
    classes = [_as_text(name) for name in certification.header.model.classes]
    file.write("\ufeff")  # without it, Excel misreads names in other scripts
    writer = csv.writer(file)
    unit = certification.header.threat_model.value_range or []
    writer.writerow((*_COLUMNS, *(("value_at_0", "value_at_1") if unit else ())))
    for image in images:
        truth = (
            ("", "")
            if image.true_label is None
            else (classes[image.true_label], image.label == image.true_label)
        )
        name = "" if image.label is None else classes[image.label]
        prediction = (image.label, name, image.radius, image.original_radius, image.certified)
        writer.writerow((_as_text(image.name), *prediction, *truth, *unit))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell
