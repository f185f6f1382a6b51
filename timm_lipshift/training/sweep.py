"""Train one run for each combination of some settings, and compare them."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..audit.figures import bound_text, share_text
from ..audit.files import write_csv
from ..audit.report import Report, check_figure
from ..audit.results import RunResults
from ..errors import DivergenceError, InputError
from ..hub import markdown
from ..utils.atomic import atomic_write
from ..utils.terminal import printable
from . import checkpoint, folder
from .config import DataConfig, TrainConfig, flatten, with_values
from .recipes import load_config, overridden, read_values, shipped_sweeps
from .run import train
from .sameness import check_same_settings

_MOST_RUNS = 1000
_COLUMNS = [
    "diverged",
    "validation_vra",
    "validation_is_proven",
    "test_clean",
    "test_vra",
    "eps",
    "lipschitz",
    "seconds",
]


@dataclass(frozen=True)
class SweepRun:
    name: str
    values: dict[str, Any]
    config: TrainConfig


def load_sweep(source: str | Path, overrides: Iterable[str] = ()) -> list[SweepRun]:
    """Read and check every run of a sweep. Overrides apply to all, and cannot fix a key that is varied."""
    values, overrides = read_values(source, shipped_sweeps()), list(overrides)
    recipe = values.pop("config", None)
    varied = {key.removeprefix("vary."): values.pop(key) for key in list(values) if key.startswith("vary.")}
    if not (
        isinstance(recipe, str) and varied and all(isinstance(row, list) and row for row in varied.values())
    ):
        raise InputError(f"{source} must name a `config`, and under `vary` give each key a list of values")
    for key in varied.keys() & overridden(overrides).keys():
        raise InputError(f"The sweep varies {key}. To change its values, copy and edit the sweep's file")
    beside = Path(source).parent / recipe
    base = load_config(with_values(load_config(beside if beside.is_file() else recipe), values), overrides)
    runs: list[SweepRun] = []
    for combination in product(*varied.values()):
        if len(runs) == _MOST_RUNS:
            raise InputError(f"{source} has more than {_MOST_RUNS} runs")
        written = dict(zip(varied, combination, strict=True))
        config = with_values(base, written)
        read = flatten(config.model_dump())
        # A rate keeps its spelling, and a size its one number.
        chosen = {
            key: read[key] if isinstance(read[key], int) or isinstance(text, list) else text
            for key, text in written.items()
        }
        words = (f"{key.rpartition('.')[2]}={value}" for key, value in chosen.items())
        name = re.sub(r"[^\w.,=+-]+", "_", ",".join(words))[:120]
        if name in (run.name for run in runs):
            raise InputError(f"Two runs of {source} would share the folder {name}")
        runs.append(SweepRun(name, chosen, config))
    return runs


def run_sweep(runs: list[SweepRun], output: str | Path, figure: Path | None = None) -> str:
    """Train whatever is not finished, write the tables, the report and any figure, and give the table."""
    output, results = Path(output), {}
    if figure:
        check_figure(figure)
    for run in runs:
        if checkpoint.checkpoint_path(output / run.name).exists():
            check_same_settings(run.config, checkpoint.read_progress(output / run.name).settings)
        elif (output / run.name / folder.RESULTS).exists():
            check_same_settings(run.config, load_config(output / run.name / folder.CONFIG))
    for number, run in enumerate(runs, 1):
        place = output / run.name
        print(f"Run {number} of {len(runs)}: {printable(run.name)}", file=sys.stderr)
        try:
            # Only training can tell whether images under another name are the same ones.
            if not (place / folder.RESULTS).exists() or _data_of(place) != run.config.data:
                train(run.config, place, resume=folder.holds_run(place))
            results[run.name] = RunResults.read(place / folder.RESULTS)
        except DivergenceError as error:  # in a sweep of learning rates that is a result
            print(printable(str(error)), file=sys.stderr)
    table = _table(runs, results)
    with atomic_write(output / "table.md") as draft:
        draft.write_text(table, encoding="utf-8")
    write_csv(
        output / "table.csv", [*runs[0].values, *_COLUMNS], (_row(run, results.get(run.name)) for run in runs)
    )
    if results:
        report = Report([output / name for name in results])
        report.write_page(output / "report.html")
        if figure:
            report.write_figure(figure)
    return table


def _data_of(run: Path) -> DataConfig:
    return load_config(run / folder.CONFIG).data


def _row(run: SweepRun, result: RunResults | None) -> list[object]:
    if not result:
        return [*run.values.values(), True, *[None] * (len(_COLUMNS) - 1)]
    last = result.history[-1]
    figures = result.clean, result.vra, result.eps, result.lipschitz, result.training_seconds
    return [*run.values.values(), False, last.get("vra"), last["proven"], *figures]


def _table(runs: list[SweepRun], results: dict[str, RunResults]) -> str:
    header = [*runs[0].values, "Last validation VRA", "Test clean", "Test VRA (proven)", "Bound", "Minutes"]
    rows = []
    for run in runs:
        cells = ["diverged", "", "", "", ""]
        if result := results.get(run.name):
            last = result.history[-1]
            kind = "proven" if last["proven"] else "estimated"
            cells = [
                f"{share_text(last['vra'])} ({kind})" if "vra" in last else "",
                share_text(result.clean),
                share_text(result.vra),
                bound_text(result.lipschitz),
                f"{result.training_seconds / 60:.1f}",
            ]
        rows.append([*(markdown.text(str(value)) for value in run.values.values()), *cells])
    return markdown.table(header, *rows) + "\n"
