"""A report's tables, for a spreadsheet or a paper. Shares lie in [0, 1], and nothing is rounded."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .charts import curve_radii
from .subjects import Subject

Row = Sequence[object]


class Table(NamedTuple):
    ending: str
    """What its file's name adds to the one given."""
    columns: str
    rows: Callable[[Subject, list[Subject]], Iterator[Row]]

    @property
    def header(self) -> list[str]:
        return ["source", *self.columns.split()]

    def path(self, output: Path) -> Path:
        return output.with_stem(output.stem + self.ending)


def _with_interval(value: float | None, interval: Sequence[float] | None) -> Row:
    return [value, *interval] if interval else [value, None, None]


def _summary(subject: Subject, _: list[Subject]) -> Iterator[Row]:
    certificate, summary = subject.certificate, subject.certificate.summary
    for row in summary.all_radii():
        recall = subject.recall_at(row.eps)
        yield [
            row.eps,
            recall and recall.clean,
            recall and recall.vra,
            *_with_interval(summary.clean, summary.clean_interval),
            *_with_interval(row.vra, row.vra_interval),
            *(row.certified, summary.top_k, summary.top_k_clean, row.top_k_vra),
            *(summary.images, summary.group_count, certificate.data.split),
            *(certificate.model.architecture, certificate.lipschitz, certificate.model.sha256),
            "; ".join(subject.caveats),
        ]


def _classes(subject: Subject, _: list[Subject]) -> Iterator[Row]:
    for name, row in subject.by_class():
        shares = (*_with_interval(row.clean, row.clean_interval), *_with_interval(row.vra, row.vra_interval))
        yield [name, row.eps, *shares, row.certified, row.images, row.group_count]


def _confusions(subject: Subject, _: list[Subject]) -> Iterator[Row]:
    names: dict[int | None, str] = dict(enumerate(subject.certificate.model.classes))
    for (truth, answer), count in subject.confusion().most_common():
        yield [names[truth], names.get(answer), count]


def _thresholds(subject: Subject, _: list[Subject]) -> Iterator[Row]:
    for row in subject.thresholds():
        yield [*row, row.guaranteed]


def _layers(subject: Subject, _: list[Subject]) -> Iterator[Row]:
    for layer in subject.certificate.layers:
        yield [layer.name, layer.method, layer.lipschitz, layer.share]


def _curve(subject: Subject, subjects: list[Subject]) -> Iterator[Row]:
    radii, is_labelled = curve_radii(subjects), subject.certificate.summary.clean is not None
    for radius, share in zip(radii.tolist(), subject.share_beyond(radii).tolist(), strict=True):
        yield [radius, share, None] if is_labelled else [radius, None, share]


_SHARES = "clean clean_low clean_high vra vra_low vra_high certified"
TABLES = (
    Table(
        "",
        f"eps mean_recall mean_certified_recall {_SHARES} top_k top_k_clean top_k_vra images groups split "
        "model lipschitz weights_sha256 notes",
        _summary,
    ),
    Table("-classes", f"class eps {_SHARES} images groups", _classes),
    Table("-confusions", "true_class class images", _confusions),
    Table("-thresholds", "threshold images answered right guaranteed", _thresholds),
    Table("-layers", "layer method lipschitz share", _layers),
    Table("-curve", "radius vra certified", _curve),
)
