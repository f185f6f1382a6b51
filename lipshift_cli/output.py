"""What several commands print."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from timm_lipshift.audit import Inputs
    from timm_lipshift.audit.records import Summary, ThreatModel


def print_warnings(inputs: Inputs) -> None:
    """Call it after the pass, when the skipped files are known."""
    from timm_lipshift.utils.terminal import printable

    skipped = [f"Skipped {name}, which cannot be read" for name in inputs.samples.skipped]
    for warning in filter(
        None, (inputs.samples.labels_from, *inputs.samples.warnings, *skipped, inputs.caveat())
    ):
        print(printable(warning), file=sys.stderr)


def summary_lines(summary: Summary, lipschitz: float, threat: ThreatModel | None = None) -> list[str]:
    from timm_lipshift.audit.figures import allowance_text, bound_text, radius_text, share_text

    lines = [f"{summary.images:,} image(s), proven Lipschitz bound {bound_text(lipschitz)}"]
    where = " in the files' own pixels" if threat and threat.original_pixels else ""
    if summary.clean is not None:
        lines.append(f"clean accuracy {_share(summary.clean, summary.clean_interval)}")
    for row in summary.all_radii():
        vra = "" if row.vra is None else f", and also correct (VRA) {_share(row.vra, row.vra_interval)}"
        lines.append(
            f"at l2 radius {radius_text(row.eps)}{where}: certified {share_text(row.certified)}{vra}"
        )
        if threat and not threat.original_pixels:
            size = threat.input_size
            lines.append(
                f"  at {size[1]}x{size[2]}, that allows {allowance_text(row.eps, size, threat.value_range)}"
            )
    return lines


def _share(value: float, interval: list[float] | None) -> str:
    from timm_lipshift.audit.figures import interval_text, share_text

    return share_text(value) + (f" (95% interval {interval_text(interval)})" if interval else "")
