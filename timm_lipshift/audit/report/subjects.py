"""Gather what a report shows about one run or certificate: its figures and its pictures."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import EARLIER_CUT, HELD_OUT, Samples, open_samples
from ...errors import CertificationError, InputError
from ...models import weights_digest
from ...networks.sources import open_stored
from ...proof import Certifiable
from ...utils.terminal import printable
from ..certification import Certification
from ..coverage import Candidates, ListTally, likeliest_first
from ..metrics import batch_size_for
from ..records import CertificateFile, ImageRecord, LayerRecord, Recall, Summary, read_certificate
from ..results import RunResults, read_run, run_of
from ..rules import Coverage, Rules, abstention_text, stored_rules
from ..seen import Seen, in_trained_groups, included_text, left_out_text, parted_text, seen_by, unchecked_text
from ..summary import resize_caveat, trust_text
from ..tally import Tally, vra
from ..thresholds import ThresholdRow, independent, threshold_table
from ..verification import model_source
from .pictures import Illustration, as_seen, data_url, illustrate, originals

_SHOWN = 8


class Lists(NamedTuple):
    rule: Coverage
    tally: ListTally
    names: dict[str, tuple[str, ...]]
    """Each image's candidates."""


@dataclass
class Subject:
    title: str
    certificate: CertificateFile
    run: RunResults | None
    is_recomputed: bool
    data: str
    labels: str | None = None
    model: Certifiable | None = None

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

    @cached_property
    def caveats(self) -> list[str]:
        data, summary = self.certificate.data, self.certificate.summary
        found = [trust_text(self.certificate.trusted_rules), resize_caveat(self.certificate)]
        found += [left_out_text(data.seen, summary.group_count is not None)]
        if summary.clean is not None:
            found += [included_text(len(self._trained_on))]
            found += [unchecked_text(self._seen) if data.split == HELD_OUT else ""]
            found += [self._parted, self._run_caveat]
        return [caveat for caveat in found if caveat]

    @cached_property
    def _parted(self) -> str:
        data, names = self.certificate.data, (image.name for image in self.certificate.results)
        is_earlier_cut = data.split == HELD_OUT and data.groups in (None, EARLIER_CUT)
        return parted_text(self.data, self.labels or data.labels, names) if is_earlier_cut else ""

    @property
    def _run_caveat(self) -> str:
        data, images = self.certificate.data, self.certificate.summary.images
        if not self.run or self._seen:
            return ""
        return self.run.caveat(data.source, data.split, None if data.limit else images)

    @property
    def _is_runs_data(self) -> bool:
        return bool(self.run and (self.is_recomputed or self.run.was_on(self.certificate.data.source)))

    @cached_property
    def _listing(self) -> Callable[..., Samples]:
        data, stated = self.certificate.data, self.certificate.threat_model.value_range
        labels, groups = self.labels or data.labels, data.groups or EARLIER_CUT
        return partial(open_samples, self.data, value_range=stated, labels=labels, groups=groups)

    @property
    def overlap(self) -> str:
        """Say what the table of thresholds did about training images."""
        count = len(self.certificate.results) - len(self._unseen)
        return ". ".join(
            filter(None, (left_out_text(count, count > len(self._trained_on)), unchecked_text(self._seen)))
        )

    @cached_property
    def _seen(self) -> Seen | None:
        return seen_by(self.model) if self.model else None

    @cached_property
    def _trained_on(self) -> list[ImageRecord]:
        return [image for image in self.certificate.results if image.sha256 in (self._seen or ())]

    @cached_property
    def _unseen(self) -> list[ImageRecord]:
        """Those that share neither their pixels nor their group with a training image."""
        data, results, parted = self.certificate.data, self.certificate.results, set[str]()
        if data.groups is None and data.split != HELD_OUT:  # an earlier release noted no groups
            with suppress(InputError, OSError):
                samples = self._listing(split=data.split, skip_corrupt=True)
                if samples.groups is not None:
                    groups = dict(zip(samples.names(), samples.groups.tolist(), strict=True))
                    results = [one.model_copy(update={"group": groups.get(one.name)}) for one in results]
        if self._seen or self._is_runs_data:
            with suppress(InputError, OSError):  # the data is gone
                parted = in_trained_groups(self._listing, data.split, self._seen)
        trained_on = [
            image for image in results if image.sha256 in (self._seen or ()) or image.name in parted
        ]
        known = {key for image in trained_on for key in (image.sha256, image.group)} - {None}
        return [image for image in results if not {image.sha256, image.group} & known]

    def share_beyond(self, radii: np.ndarray) -> np.ndarray:
        results = self.certificate.results
        counted = np.array([_is_counted(image) for image in results])
        found = np.array([self.radius(image) for image in results])
        return np.array([vra(counted, found, eps) for eps in radii])

    def recall_at(self, eps: float) -> Recall | None:
        """Counted here, since earlier certificates have none."""
        return self._summary(self.certificate.results, eps).recall

    def by_class(self) -> list[tuple[str, Summary]]:
        """Summarise each true class or, without labels, each predicted one."""
        members = defaultdict(list)
        for image in self.certificate.results:
            if (index := image.label if image.true_label is None else image.true_label) is not None:
                members[index].append(image)
        classes, eps = self.certificate.model.classes, self.certificate.summary.eps
        return [(classes[index], self._summary(members[index], eps)) for index in sorted(members)]

    def _summary(self, images: list[ImageRecord], eps: float) -> Summary:
        tally = Tally([eps], self.certificate.model.classes)
        for image in images:
            tally.add_image(image, self.certificate.threat_model.original_pixels)
        return tally.summary()

    def confusion(self) -> Counter[tuple[int, int | None]]:
        """Count each pair of true and predicted class."""
        results = self.certificate.results
        return Counter((image.true_label, image.label) for image in results if image.true_label is not None)

    def thresholds(self) -> list[ThresholdRow]:
        """Give none where training images, or photos of their parts, cannot be told from the others."""
        is_flattered = self._parted or (self._is_runs_data and self._run_caveat)
        if self.certificate.summary.clean is None or is_flattered or not self._unseen:
            return []
        results = [self._unseen[place] for place in independent(self._unseen)]
        right = [image.correct for image in results]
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

    @cached_property
    def _rules(self) -> tuple[Rules, list[InputError]]:
        errors = list[InputError]()
        source = self.certificate.model.source
        return stored_rules(source, self.model, errors.append) if self.model else Rules(), errors

    def rule(self) -> str:
        """Describe the stored rule for abstaining, and any rule that cannot be used."""
        rules, errors = self._rules
        return ". ".join(
            [*([abstention_text(rules.abstention)] if rules.abstention else []), *map(str, errors)]
        )

    @cached_property
    def lists(self) -> Lists | None:
        """Run the stored rule for candidates on all of the images that are at hand."""
        model, rule, classes = self.model, self._rules[0].coverage, self.certificate.model.classes
        if not (model and rule):
            return None
        found, candidates = Lists(rule, ListTally(), {}), Candidates(rule.gaps)
        files = originals(self.certificate, self.data, self.labels, self.certificate.results)
        stream = ((image, as_seen(model, pixels)) for image, pixels in files)
        while batch := list(islice(stream, batch_size_for(model, model.img_size))):
            logits = model.proven_pass(torch.stack([pixels for _, pixels in batch]), exact=True).logits
            for (image, _), listed, own in zip(batch, candidates(logits), logits, strict=True):
                found.names[image.name] = names = likeliest_first(listed, own, classes)
                found.tally.add(None if image.true_label is None else classes[image.true_label], names)
        return found

    @property
    def _typical(self) -> list[ImageRecord]:
        ranked = sorted(self.counted, key=self.radius)
        return ranked[len(ranked) // 2 :][:3]

    @cached_property
    def _originals(self) -> dict[str, Tensor]:
        images = [*self._typical, *chain(*self.galleries.values())]
        return {image.name: x for image, x in originals(self.certificate, self.data, self.labels, images)}


def _is_counted(image: ImageRecord) -> bool:
    return image.label is not None and image.true_label in (None, image.label)


def load_subject(
    path: Path, data: str | None, labels: str | None = None, groups: str | None = None
) -> Subject:
    """A run is certified afresh on its test split. A certificate is shown as it stands."""
    if path.is_dir():
        run = read_run(path)
        if run is None:
            raise InputError(f"{path} holds no finished run: its results.json is missing or damaged")
        source = data or run.source
        labels, groups = labels or run.labels, groups or run.groups or EARLIER_CUT
        try:
            certification = Certification(
                path, source, [run.eps], split=run.split, skip_corrupt=True, labels=labels, groups=groups
            )
        except InputError as error:
            raise InputError(f"{error}\nIf the run's images have moved, name them with --data") from None
        is_unrecorded = not labels and "labels" not in run.model_fields_set
        if is_unrecorded and (note := certification.inputs.samples.other_readings):
            print(printable(f"{path} does not record where its labels came from. {note}"), file=sys.stderr)
        certificate = certification.in_memory()
        return Subject(path.resolve().name, certificate, run, True, source, model=certification.model)
    if groups:
        raise InputError(
            f"{path} is shown with the groups that it states. Give --groups to `lipshift certify`"
        )
    certificate = read_certificate(path)
    classes = range(len(certificate.model.classes))
    used = {label for image in certificate.results for label in (image.label, image.true_label)}
    if not used <= {None, *classes} or not all(layer.lipschitz > 0 for layer in certificate.layers):
        raise InputError(f"{path} is damaged: a label is not one of its classes, or a bound is not positive")
    run = run_of(certificate.model.source, certificate.model.sha256)
    source = data or certificate.data.source
    return Subject(path.stem, certificate, run, False, source, labels, _local_model(certificate))


def _local_model(certificate: CertificateFile) -> Certifiable | None:
    """Give the certified weights if they are at hand. Looking at a file fetches nothing that it names."""
    if not certificate.model.source.startswith(("hf-hub:", "hf_hub:")):
        with suppress(InputError, CertificationError):
            model = open_stored(model_source(certificate))[0]
            return model if weights_digest(model) == certificate.model.sha256 else None
    return None
