"""Runs and certificates side by side: as one self-contained HTML page, as CSV tables, or as a figure."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError
from ..files import csv_opening, replacing, require_replaceable, write_csv
from .charts import radius_chart
from .figure import check_figure, save_figure
from .page import OPENING, render_page
from .subjects import load_subject
from .tables import TABLES

__all__ = ["Report", "check_figure", "write_report"]


class Report:
    """Runs' folders, which are certified afresh, and certificate files. `data` is where their images are."""

    def __init__(
        self,
        sources: Sequence[str | Path],
        data: str | None = None,
        labels: str | None = None,
        groups: str | None = None,
    ) -> None:
        self.subjects = [load_subject(Path(source), data, labels, groups) for source in sources]
        titles = [subject.title for subject in self.subjects]
        for number, subject in enumerate(self.subjects, 1):
            if titles.count(subject.title) > 1:
                subject.title += f" ({number})"

    def write_page(self, path: Path) -> list[Path]:
        require_replaceable(path, OPENING)
        with replacing(path) as file:
            file.write(render_page(self.subjects))
        return [path]

    def write_tables(self, path: Path) -> list[Path]:
        """Write the summary to `path`, and each other table beside it. Give the files' paths."""
        _check_tables(path)
        for table in TABLES:
            rows = ([one.title, *row] for one in self.subjects for row in table.rows(one, self.subjects))
            write_csv(table.path(path), table.header, rows)
        return [table.path(path) for table in TABLES]

    def write_figure(self, path: Path) -> list[Path]:
        """Draw VRA against radius, as PDF, SVG or PNG. It needs the `plot` extra."""
        save_figure(radius_chart(self.subjects), path)
        return [path]


def write_report(
    sources: Sequence[str | Path],
    output: str | Path,
    data: str | None = None,
    labels: str | None = None,
    groups: str | None = None,
    figure: str | Path | None = None,
) -> list[Path]:
    """Write a page or tables, by the suffix of `output`, and any `figure`. Bad names are refused first."""
    output, suffix = Path(output), Path(output).suffix.lower()
    if suffix == ".csv":
        _check_tables(output)
    elif suffix in (".html", ".htm"):
        require_replaceable(output, OPENING)
    else:
        raise InputError(
            f"The output must end in .html for the page, or in .csv for the tables; got {output}. "
            "For the curve as PDF, SVG or PNG, give --figure"
        )
    if figure:
        check_figure(Path(figure))
    report = Report(sources, data, labels, groups)
    written = report.write_tables(output) if suffix == ".csv" else report.write_page(output)
    return written + (report.write_figure(Path(figure)) if figure else [])


def _check_tables(path: Path) -> None:
    for table in TABLES:
        require_replaceable(table.path(path), csv_opening(table.header))
