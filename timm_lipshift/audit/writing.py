"""Write certified images as they come, to a JSON certificate or to CSV."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ..errors import InputError
from .certification import Certification
from .files import csv_opening, replacing, require_replaceable, write_csv
from .places import Places
from .records import KIND, ImageRecord, Record

_COLUMNS = ("name", "label", "class", "radius", "original_radius", "certified", "true_class", "correct")
_EXTRA_COLUMNS = ("group", "top_k_radius", "abstained", "candidates")
_OPENINGS = {".json": f'{{\n"kind": "{KIND}"', ".csv": csv_opening(_COLUMNS)}
_OPENING_LINES = 10  # either kind of file names its weights within these


def check_output(path: Path, weights: str | None = None) -> None:
    """Refuse a file that `write_certificate` would not write. Or one about other `weights`."""
    if path.suffix.lower() not in _OPENINGS:
        raise InputError(f"The output must end in .json or .csv; got {path}")
    require_replaceable(path, _OPENINGS[path.suffix.lower()])
    if weights and path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not any(weights.encode() in line for line in islice(file, _OPENING_LINES)):
                raise InputError(
                    f"{path} holds results that are not known to be this model's. "
                    "Choose another --output, or add --overwrite"
                )


def write_certificate(
    certification: Certification,
    path: str | Path,
    images: Iterable[ImageRecord] | None = None,
    overwrite: bool = False,
) -> None:
    """Run a certification into a .json or .csv file. `images` may wrap its iterator.

    Another model's file is replaced only with `overwrite`.
    """
    path, images = Path(path), certification if images is None else images
    check_output(path, None if overwrite else certification.header.model.sha256)
    if path.suffix.lower() == ".csv":
        _write_table(path, certification, images)
    else:
        with replacing(path) as file:
            file.writelines(_json_parts(certification, images, Places(path, is_writing=True)))


def _json_parts(certification: Certification, images: Iterable[ImageRecord], places: Places) -> Iterator[str]:
    header = certification.header.model_copy(update={"model": certification.header.model.moved(places)})
    yield f'{{\n{_members(header)},\n"results": ['
    for index, image in enumerate(images):
        yield (
            ("," if index else "")
            + "\n"
            + json.dumps({key: getattr(image, key) for key in ImageRecord.model_fields})
        )
    footer = certification.footer()
    footer.data = footer.data.moved(places)
    yield f"\n],\n{_members(footer)}\n}}\n"


def _members(record: Record) -> str:
    return ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in record.model_dump().items())


def _write_table(path: Path, certification: Certification, images: Iterable[ImageRecord]) -> None:
    header = certification.header
    names: dict[int | None, str] = dict(enumerate(header.model.classes))
    constants: dict[str, object] = dict(
        zip(("value_at_0", "value_at_1"), header.threat_model.value_range or (), strict=False)
    )
    if header.trusted_rules:
        constants["trusted_rules"] = "; ".join(header.trusted_rules)
    constants["weights_sha256"] = header.model.sha256
    stream = iter(images)
    first = next(stream)
    extras = [key for key in _EXTRA_COLUMNS if getattr(first, key, None) is not None]

    def row(image: ImageRecord) -> list[object]:
        correct = None if image.true_label is None else image.label == image.true_label
        answer = [image.label, names.get(image.label), image.radius, image.original_radius, image.certified]
        more = ("; ".join(cell) if isinstance(cell, tuple) else cell for cell in map(vars(image).get, extras))
        return [image.name, *answer, names.get(image.true_label), correct, *more, *constants.values()]

    write_csv(path, [*_COLUMNS, *extras, *constants], map(row, chain([first], stream)))
