"""Gather what a report shows about one run or certificate: its figures and its pictures."""

import base64
import io
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data import open_samples
from ...data.fingerprints import pixel_digest
from ...data.splits import HELD_OUT
from ...errors import CertificationError, InputError
from ...models import CertifiedModel, weights_digest
from ...models.pixels import converted
from ...networks.sources import open_stored
from ..adversarial import minimum_norm_l2
from ..certification import Certification
from ..inputs import map_between
from ..metrics import Tally, count_weaker_in_their_files, resize_caveat, vra
from ..records import CertificateFile, ImageRecord, LayerRecord, read_certificate
from ..results import RunResults, read_run, run_of
from ..rules import rule_text, stored_abstention
from ..seen import Seen, included_text, left_out_text, seen_by, unchecked_text
from ..thresholds import ThresholdRow, threshold_table
from ..verification import model_source

_SHOWN = 8
_THUMBNAIL = 96
_LARGE = 256


class Panel(NamedTuple):
    title: str
    picture: str
    label: int
    distance: float


class Illustration(NamedTuple):
    image: ImageRecord
    panels: list[Panel]
    change: str
    magnified: int


def originals(
    certificate: CertificateFile, data: str, labels: str | None, images: list[ImageRecord]
) -> dict[str, Tensor]:
    """Give only the very pixels that were certified, and none if the data is gone."""
    wanted, found = {image.name: image.sha256 for image in images}, {}
    with suppress(InputError, OSError):
        split, value_range = certificate.data.split, certificate.threat_model.value_range
        samples = open_samples(data, split=split, skip_corrupt=True, labels=labels, value_range=value_range)
        for sample in samples.subset([i for i, name in enumerate(samples.names()) if name in wanted]):
            if pixel_digest(sample.pixels) == wanted[sample.name]:
                found[sample.name] = sample.pixels
    return found


def illustrate(model: CertifiedModel, image: ImageRecord, original: Tensor) -> Illustration | None:
    """Change an image by exactly its radius, towards the nearest attack found. Each class is computed."""
    x = map_between(tuple(original.shape), (model.in_chans, *model.img_size))(original)[None]
    label = model.certify(x, exact=True).label
    change = minimum_norm_l2(model, converted(x, next(model.parameters())), label).cpu().double() - x
    distance = float(change.norm())
    lengths = {"The image": 0, "Changed by its radius": image.radius, "The nearest attack found": distance}
    if not distance > image.radius > 0:
        return None
    shown = torch.cat([x + change * (length / distance) for length in lengths.values()])
    labels = model.certify(shown, exact=True).label.tolist()
    if labels[2] == labels[0]:
        return None
    panels = map(Panel, lengths, (data_url(pixels, _LARGE) for pixels in shown), labels, lengths.values())
    magnified = max(1, int(0.5 / float(change.abs().max())))
    return Illustration(image, list(panels), data_url(0.5 + magnified * change[0], _LARGE), magnified)


def data_url(pixels: Tensor, side: int = _THUMBNAIL) -> str:
    levels = pixels if pixels.dtype == torch.uint8 else (pixels.clamp(0, 1) * 255).round().byte()
    picture = Image.fromarray((levels.permute(1, 2, 0) if len(levels) == 3 else levels[0]).numpy())
    picture.thumbnail((side, side))
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass
class Subject:
    title: str
    certificate: CertificateFile
    run: RunResults | None
    is_recomputed: bool
    data: str
    labels: str | None = None
    model: CertifiedModel | None = None

    def radius(self, image: ImageRecord) -> float:
        """The one that the certificate compares with `eps`."""
        return image.radius_in(self.certificate.threat_model.original_pixels)

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.run.history if self.run else []

    @property
    def counted(self) -> list[ImageRecord]:
        """The correctly classified images or, without labels, all that have a prediction."""
        return [image for image in self.certificate.results if _is_counted(image)]

    @property
    def caveats(self) -> list[str]:
        data, summary = self.certificate.data, self.certificate.summary
        weaker = count_weaker_in_their_files(self.certificate)
        found = [resize_caveat(weaker) if weaker else ""]
        found += [left_out_text(data.seen)]
        if summary.clean is not None:
            found += [included_text(summary.images - len(self._unseen))]
            found += [unchecked_text(self._seen) if data.split == HELD_OUT else ""]
            if self.run and not self._seen:
                found.append(self.run.caveat(data.source, data.split, None if data.limit else summary.images))
        return [caveat for caveat in found if caveat]

    @property
    def overlap(self) -> str:
        """Say what the table of thresholds did about training images."""
        count = len(self.certificate.results) - len(self._unseen)
        return ". ".join(filter(None, (left_out_text(count), unchecked_text(self._seen))))

    @cached_property
    def _seen(self) -> Seen | None:
        return seen_by(self.model) if self.model else None

    @cached_property
    def _unseen(self) -> list[ImageRecord]:
        return [image for image in self.certificate.results if image.sha256 not in (self._seen or ())]

    def share_beyond(self, radii: np.ndarray) -> np.ndarray:
        results = self.certificate.results
        counted = np.array([_is_counted(image) for image in results])
        found = np.array([self.radius(image) for image in results])
        return np.array([vra(counted, found, eps) for eps in radii])

    def by_class(self) -> list[tuple[str, Any]]:
        """Summarise each true class or, without labels, each predicted one."""
        eps, original_pixels = self.certificate.summary.eps, self.certificate.threat_model.original_pixels
        tallies: dict[int, Tally] = defaultdict(lambda: Tally([eps], original_pixels))
        for image in self.certificate.results:
            if (index := image.label if image.true_label is None else image.true_label) is not None:
                tallies[index].add(image)
        return [
            (self.certificate.model.classes[index], tallies[index].summary()) for index in sorted(tallies)
        ]

    def confusion(self) -> Counter[tuple[int, int | None]]:
        """Count each pair of true and predicted class."""
        results = self.certificate.results
        return Counter((image.true_label, image.label) for image in results if image.true_label is not None)

    def thresholds(self) -> list[ThresholdRow]:
        results = self._unseen
        if self.certificate.summary.clean is None or not results:
            return []
        right = [image.label == image.true_label for image in results]
        return threshold_table([image.radius for image in results], right, self.certificate.summary.eps)

    @property
    def wrong(self) -> list[ImageRecord]:
        """By falling radius, so the certified ones come first."""
        found = [image for image in self.certificate.results if image.true_label not in (None, image.label)]
        return sorted(found, key=self.radius, reverse=True)

    @property
    def telling_layers(self) -> list[LayerRecord]:
        """Those whose bound is not about 1. A list of only the stem and the head would say nothing."""
        layers = [layer for layer in self.certificate.layers if not 0.99 < layer.lipschitz < 1.01]
        return layers if len(layers) > 2 else []

    @cached_property
    def galleries(self) -> dict[str, list[ImageRecord]]:
        ranked = sorted(self.counted, key=self.radius)
        among = "" if self.certificate.summary.clean is None else " of the correctly classified"
        return {
            "Wrong answers": self.wrong[: 3 * _SHOWN],
            f"Most robust{among}": ranked[::-1][:_SHOWN],
            f"Least robust{among}": ranked[:_SHOWN],
        }

    def picture(self, image: ImageRecord) -> str | None:
        return data_url(self._originals[image.name]) if image.name in self._originals else None

    def illustration(self) -> Illustration | None:
        for image in self._typical if self.model else ():
            original = self._originals.get(image.name)
            if self.model and original is not None and (found := illustrate(self.model, image, original)):
                return found
        return None

    def rule(self) -> str:
        try:
            rule = stored_abstention(self.certificate.model.source, self.model) if self.model else None
        except InputError as error:
            return str(error)
        return rule_text(rule) if rule else ""

    @property
    def _typical(self) -> list[ImageRecord]:
        ranked = sorted(self.counted, key=self.radius)
        return ranked[len(ranked) // 2 :][:3]

    @cached_property
    def _originals(self) -> dict[str, Tensor]:
        images = [*self._typical, *chain(*self.galleries.values())]
        return originals(self.certificate, self.data, self.labels or self.certificate.data.labels, images)


def _is_counted(image: ImageRecord) -> bool:
    return image.label is not None and image.true_label in (None, image.label)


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
        certificate = certification.in_memory()
        return Subject(path.resolve().name, certificate, run, True, source, model=certification.model)
    certificate = read_certificate(path)
    classes = range(len(certificate.model.classes))
    used = {label for image in certificate.results for label in (image.label, image.true_label)}
    if not used <= {None, *classes} or not all(layer.lipschitz > 0 for layer in certificate.layers):
        raise InputError(f"{path} is damaged: a label is not one of its classes, or a bound is not positive")
    run = run_of(certificate.model.source, certificate.model.sha256)
    source = data or certificate.data.source
    return Subject(path.stem, certificate, run, False, source, labels, _local_model(certificate))


def _local_model(certificate: CertificateFile) -> CertifiedModel | None:
    """Give the certified weights if they are at hand. Looking at a file fetches nothing that it names."""
    if not certificate.model.source.startswith(("hf-hub:", "hf_hub:")):
        with suppress(InputError, CertificationError):
            model = open_stored(model_source(certificate))[0]
            return model if weights_digest(model) == certificate.model.sha256 else None
    return None
