"""Gather what a report shows about one run or certificate."""

import base64
import io
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...data import open_samples
from ...errors import InputError
from ..certification import Certification
from ..inputs import pixel_digest
from ..records import CertificateFile, ImageRecord, read_certificate
from ..runs import Run, read_run, run_of
from ..tally import Tally, count_weaker_in_their_files, resize_caveat

_SHOWN = 8
_THUMBNAIL = 96


@dataclass
class Subject:
    title: str
    certificate: CertificateFile
    run: Run | None
    is_recomputed: bool
    data: str
    labels: str | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.run.history if self.run else []

    @property
    def counted(self) -> list[ImageRecord]:
        """The correctly classified images or, without labels, all that have a prediction."""
        results = self.certificate.results
        return [
            image for image in results if image.label is not None and image.true_label in (None, image.label)
        ]

    @property
    def caveats(self) -> list[str]:
        data, summary = self.certificate.data, self.certificate.summary
        weaker = count_weaker_in_their_files(self.certificate)
        found = [resize_caveat(weaker) if weaker else ""]
        if self.run and summary.clean is not None:
            found.append(self.run.caveat(data.source, data.split, None if data.limit else summary.images))
        return [caveat for caveat in found if caveat]

    def share_beyond(self, radii: np.ndarray) -> np.ndarray:
        found = np.sort([image.radius for image in self.counted])
        return (len(found) - np.searchsorted(found, radii, side="right")) / len(self.certificate.results)

    def by_class(self) -> list[tuple[str, Any]]:
        """Summarise each true class or, without labels, each predicted one."""
        tallies: dict[int, Tally] = defaultdict(lambda: Tally([self.certificate.summary.eps]))
        for image in self.certificate.results:
            if (index := image.label if image.true_label is None else image.true_label) is not None:
                tallies[index].add(image)
        return [
            (self.certificate.model.classes[index], tallies[index].summary()) for index in sorted(tallies)
        ]

    def extremes(self) -> dict[str, list[tuple[ImageRecord, str | None]]]:
        ranked = sorted(self.counted, key=lambda image: image.radius)
        groups = {"Most robust": ranked[::-1][:_SHOWN], "Least robust": ranked[:_SHOWN]}
        pictures = self._pictures([image for group in groups.values() for image in group])
        return {
            title: [(image, pictures.get(image.name)) for image in group] for title, group in groups.items()
        }

    def _pictures(self, images: list[ImageRecord]) -> dict[str, str]:
        """Show only the very pixels that were certified, and none if the data is gone."""
        wanted, pictures = {image.name: image.sha256 for image in images}, {}
        try:
            split, labels = self.certificate.data.split, self.labels or self.certificate.data.labels
            value_range = self.certificate.threat_model.value_range
            samples = open_samples(
                self.data, split=split, skip_corrupt=True, labels=labels, value_range=value_range
            )
            for sample in samples.subset([i for i, name in enumerate(samples.names()) if name in wanted]):
                if pixel_digest(sample.pixels) == wanted[sample.name]:
                    pictures[sample.name] = _data_url(sample.pixels.permute(1, 2, 0).numpy())
        except (InputError, OSError):
            pass
        return pictures


def load_subject(path: Path, data: str | None, labels: str | None = None) -> Subject:
    """A run is certified afresh on its test split. A certificate is shown as it stands."""
    if path.is_dir():
        run = read_run(path)
        if run is None:
            raise InputError(f"{path} holds no finished run: its results.json is missing or damaged")
        source = data or run.source
        labels = labels or run.labels
        try:
            certification = Certification(
                path, source, [run.eps], split=run.split, skip_corrupt=True, labels=labels
            )
        except InputError as error:
            raise InputError(f"{error}\nIf the run's images have moved, name them with --data") from None
        is_unrecorded = not labels and "labels" not in run.model_fields_set
        if is_unrecorded and (note := certification.inputs.samples.other_readings):
            print(f"{path} does not record where its labels came from. {note}", file=sys.stderr)
        return Subject(path.resolve().name, certification.in_memory(), run, True, source)
    certificate = read_certificate(path)
    classes = range(len(certificate.model.classes))
    used = {label for image in certificate.results for label in (image.label, image.true_label)}
    if not used <= {None, *classes} or not all(layer.lipschitz > 0 for layer in certificate.layers):
        raise InputError(f"{path} is damaged: a label is not one of its classes, or a bound is not positive")
    run = run_of(certificate.model.source, certificate.model.sha256)
    return Subject(path.stem, certificate, run, False, data or certificate.data.source, labels)


def _data_url(pixels: np.ndarray) -> str:
    levels = pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)
    picture, file = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
