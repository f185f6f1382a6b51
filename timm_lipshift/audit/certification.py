"""Certify a stream of images on the exact path, and write them as they come, to JSON or CSV."""

import csv
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import TextIO

import timm
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import __version__
from ..bounds import product_up
from ..errors import InputError
from ..models import CertifiedModel, class_names, shape_of, weights_digest
from ..models.identity import architecture_of, stored_name
from ..networks import CertifiableNetwork
from ..networks.sources import open_stored
from ..utils.atomic import atomic_write
from .inputs import Inputs
from .metrics import Tally, batch_size_for
from .places import Places
from .records import (
    IN_MEMORY,
    KIND,
    CertificateFile,
    DataRecord,
    Footer,
    Header,
    ImageRecord,
    LayerRecord,
    ModelRecord,
    Record,
    ThreatModel,
    counted_radius,
)
from .results import default_eps, run_of

RELATIVE_SLACK, ABSOLUTE_SLACK = 2.0**-21, 2.0**-40
"""A file claims this much less than was proven, so that another machine's proof covers it too."""


class Certification:
    """One pass over a source, in constant memory: read `header`, iterate the images, then call `footer`.

    The first of `radii` is the main one. For a run's model, the radius and the split default to the run's.
    A model object is copied, so that it may go on training. Without `slack`, figures are as proven here.
    With `original_pixels`, only the radius in each file's own pixels must be above `eps`; by default the
    one in the model's must too. `unseen` is as for `Inputs`.
    """

    def __init__(
        self,
        model: str | Path | CertifiedModel,
        data: str | Path,
        radii: Sequence[float] | None = None,
        *,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        slack: bool = True,
        labels: str | None = None,
        original_pixels: bool = False,
        unseen: bool | None = None,
    ) -> None:
        if radii is not None and not (radii and all(0 <= eps < math.inf for eps in radii)):
            raise InputError(f"Each eps must be a finite number, zero or more; got {list(radii)}")
        self.model, source = private_model(model)
        self.original_pixels = original_pixels
        self.run = run = run_of(source, weights_digest(self.model))
        self.radii = radii or [default_eps(run)]
        self.inputs = Inputs(
            self.model, data, split, limit, skip_corrupt, labels=labels, run=run, unseen=unseen
        )
        self._slack = slack
        self.header = self._header(source)

    def __iter__(self) -> Iterator[ImageRecord]:
        return (image for image, _ in self.with_pixels())

    def with_pixels(self) -> Iterator[tuple[ImageRecord, Tensor]]:
        """Iterate the images, each with the pixels that the model saw."""
        self._tally, self._digest = Tally(self.radii, self.original_pixels), hashlib.sha256()
        count = batch_size_for(self.model, self.model.img_size)
        with tqdm(total=len(self.inputs), desc="Certifying", unit="image", delay=2, leave=False) as bar:
            for batch, pixels in self.inputs.batches(count):
                labels, radii, _ = self.model.certify(pixels, exact=True)
                for item, label, proven in zip(batch, labels.tolist(), radii.tolist(), strict=True):
                    radius = claimed_radius(proven) if self._slack else proven
                    original_radius = item.image_map.original_radius(radius)
                    image = ImageRecord(
                        name=item.name,
                        sha256=item.sha256,
                        size=list(item.image_map.original),
                        true_label=item.true_label,
                        label=label if radius else None,
                        radius=radius,
                        original_radius=original_radius,
                        certified=counted_radius(radius, original_radius, self.original_pixels)
                        > self.radii[0],
                    )
                    self._tally.add(image)
                    self._digest.update(hashed_part(image))
                    yield image, item.pixels
                bar.update(len(batch))

    def footer(self) -> Footer:
        inputs = self.inputs
        data = DataRecord(
            source=str(inputs.source),
            split=inputs.samples.split,
            whole=not (inputs.limit or inputs.samples.skipped or inputs.left_out),
            limit=inputs.limit,
            skipped=list(inputs.samples.skipped),
            sha256=self._digest.hexdigest(),
            labels=inputs.labels,
            seen=inputs.left_out,
        )
        return Footer(data=data, summary=self._tally.summary())

    def in_memory(self) -> CertificateFile:
        results = list(self)
        return CertificateFile(**dict(self.header), results=results, **dict(self.footer()))

    def _header(self, source: str) -> Header:
        model, bounds = self.model, self.model.layer_bounds()
        # The layers share the slack, so that their product is still the whole bound.
        factors = [bound.lipschitz * (1 + self._slack * RELATIVE_SLACK / len(bounds)) for bound in bounds]
        return Header(
            kind="timm_lipshift certificate",
            format_version=1,
            versions={
                "timm_lipshift": __version__,
                "timm": timm.__version__,
                "torch": str(torch.__version__),
            },
            threat_model=ThreatModel.of(
                self.inputs.size, self.inputs.samples.value_range, self.original_pixels
            ),
            model=ModelRecord(
                source=source,
                architecture=architecture_of(model) or type(model).__name__,
                arguments=shape_of(model),
                sha256=weights_digest(model),
                classes=list(class_names(model)),
            ),
            lipschitz=product_up(factors),
            layers=[
                LayerRecord(name=bound.name, lipschitz=factor, share=share, method=bound.method)
                for bound, factor, share in zip(bounds, factors, layer_shares(factors), strict=True)
            ],
        )


def hashed_part(image: ImageRecord) -> bytes:
    """Give what the data's hash holds of an image."""
    return json.dumps([image.name, image.sha256, image.true_label]).encode()


def claimed_radius(proven: float) -> float:
    return max(0.0, proven * (1 - RELATIVE_SLACK) - ABSOLUTE_SLACK)


def private_model(model: object) -> tuple[CertifiedModel, str]:
    """Give a model that nobody else holds, and where `verify` can find it."""
    if isinstance(model, str | Path):
        return open_stored(model)
    if isinstance(model, CertifiableNetwork):
        return model.frozen().cpu(), model.source or IN_MEMORY
    if not isinstance(model, CertifiedModel):
        raise InputError(
            f"A {type(model).__name__} has no proven bound. Give a model, its name or its folder, "
            "or wrap it with timm_lipshift.certifiable"
        )
    copy = deepcopy(model).cpu().eval()
    return copy, stored_name(copy) or IN_MEMORY


def layer_shares(factors: Sequence[float]) -> list[float]:
    """Give each layer's share of how far the layers' bounds lie from 1, on a log scale."""
    distances = [abs(math.log(factor)) for factor in factors]
    return [distance / (sum(distances) or 1) for distance in distances]


# Write certified images as they come, to a JSON certificate or to CSV.

_COLUMNS = ("name", "label", "class", "radius", "original_radius", "certified", "true_class", "correct")
_OPENINGS = {".json": f'{{\n"kind": "{KIND}"', ".csv": "\ufeff" + ",".join(_COLUMNS)}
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
    with replacing(path) as file:
        if path.suffix.lower() == ".json":
            _write_json(file, certification, images, Places(path, is_writing=True))
        else:
            _write_csv(file, certification, images)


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
        atomic_write(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def _write_json(
    file: TextIO, certification: Certification, images: Iterable[ImageRecord], places: Places
) -> None:
    header = certification.header.model_copy(update={"model": certification.header.model.moved(places)})
    file.write(f'{{\n{_members(header)},\n"results": [')
    for index, image in enumerate(images):
        file.write(("," if index else "") + "\n" + json.dumps(vars(image)))
    footer = certification.footer()
    footer.data = footer.data.moved(places)
    file.write(f"\n],\n{_members(footer)}\n}}\n")


def _members(record: Record) -> str:
    return ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in record.model_dump().items())


def _write_csv(file: TextIO, certification: Certification, images: Iterable[ImageRecord]) -> None:
    classes = [_as_text(name) for name in certification.header.model.classes]
    file.write("\ufeff")  # without it, Excel misreads names in other scripts
    writer = csv.writer(file)
    unit = certification.header.threat_model.value_range or []
    writer.writerow((*_COLUMNS, *(("value_at_0", "value_at_1") if unit else ()), "weights_sha256"))
    for image in images:
        truth = (
            ("", "")
            if image.true_label is None
            else (classes[image.true_label], image.label == image.true_label)
        )
        name = "" if image.label is None else classes[image.label]
        prediction = (image.label, name, image.radius, image.original_radius, image.certified)
        writer.writerow((_as_text(image.name), *prediction, *truth, *unit, certification.header.model.sha256))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell
