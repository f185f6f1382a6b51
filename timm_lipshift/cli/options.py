"""What several commands share."""

import sys
from argparse import Namespace
from typing import Any

from ..audit import Inputs
from ..audit.figures import allowance_text, bound_text, interval_text, radius_text, share_text
from ..audit.records import Summary, ThreatModel
from ..terminal import printable


def data_options(args: Namespace) -> dict[str, Any]:
    """Give the options that choose and read the images, as keywords."""
    return {name: getattr(args, name) for name in ("split", "limit", "skip_corrupt", "labels")}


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
