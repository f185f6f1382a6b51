"""What several commands print."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from timm_lipshift.audit import Inputs


def print_warnings(inputs: Inputs) -> None:
    """Call it after the pass, when the skipped files are known."""
    from timm_lipshift.utils.terminal import printable

    samples = inputs.samples
    skipped = [f"Skipped {name}, which cannot be read" for name in samples.skipped]
    notes = (samples.labels_from, samples.groups_from, *samples.warnings, *skipped, inputs.caveat())
    for note in filter(None, notes):
        print(printable(note), file=sys.stderr)
