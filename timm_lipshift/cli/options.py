"""Arguments and wording that several commands share."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from ..audit import Inputs
from ..audit.figures import allowance_text, bound_text, interval_text, radius_text, share_text
from ..audit.records import Summary, ThreatModel
from ..terminal import printable
from ..training.config import parse_number


def add_model_and_data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a timm name, hf-hub:REPO, an export or a run's folder"
    )
    parser.add_argument(
        "data", metavar="DATA", help="a data set's name or path, a folder of images, or one image"
    )
    add_labels(parser)
    parser.add_argument(
        "--split", help="train, val, test, held-out or all (default: a run's held-out, else test, val or all)"
    )
    parser.add_argument("--limit", metavar="N", type=int, help="take a seeded sample of N images")
    parser.add_argument("--skip-corrupt", action="store_true", help="leave out files that cannot be read")
    parser.add_argument("--json", action="store_true", help="print the summary, and nothing else, as JSON")


def data_options(args: Namespace) -> dict[str, Any]:
    """Give the options of `add_model_and_data` that choose and read the images, as keywords."""
    return {name: getattr(args, name) for name in ("split", "limit", "skip_corrupt", "labels")}


def add_labels(parser: ArgumentParser, dest: str = "labels") -> None:
    parser.add_argument(
        "--labels",
        dest=dest,
        metavar="WHERE",
        help="where the labels are, if that is unclear: folders, a table, a column, or TABLE:COLUMN",
    )


def add_original_pixels(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--original-pixels", action="store_true", help="take --eps in each file's decoded pixels, unresized"
    )


def radius(text: str) -> float:
    try:
        value = parse_number(text)
    except (ValueError, ArithmeticError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(
            f"{text!r} is not a radius: give a number, zero or more, such as 36/255 or 0.5"
        )
    return value


def print_warnings(inputs: Inputs) -> None:
    """Call it after the pass, when the skipped files are known."""
    skipped = [f"Skipped {name}, which cannot be read" for name in inputs.samples.skipped]
    for warning in filter(
        None, (inputs.samples.labels_from, *inputs.samples.warnings, *skipped, inputs.caveat())
    ):
        print(printable(warning), file=sys.stderr)


def summary_lines(summary: Summary, lipschitz: float, threat: ThreatModel | None = None) -> list[str]:
    lines = [f"{summary.images:,} image(s), proven Lipschitz bound {bound_text(lipschitz)}"]
    where = " in the files' own pixels" if threat and threat.eps_in else ""
    if summary.clean is not None:
        lines.append(f"clean accuracy {_share(summary.clean, summary.clean_interval)}")
    for row in summary.all_radii():
        vra = "" if row.vra is None else f", and also correct (VRA) {_share(row.vra, row.vra_interval)}"
        lines.append(
            f"at l2 radius {radius_text(row.eps)}{where}: certified {share_text(row.certified)}{vra}"
        )
        if threat and not threat.eps_in:
            size = threat.input_size
            lines.append(
                f"  at {size[1]}x{size[2]}, that allows {allowance_text(row.eps, size, threat.value_range)}"
            )
    return lines


def _share(value: float, interval: list[float] | None) -> str:
    return share_text(value) + (f" (95% interval {interval_text(interval)})" if interval else "")
