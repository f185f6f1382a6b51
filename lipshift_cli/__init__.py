"""The front of the `lipshift` command, which answers `--help` and a mistyped flag at once.

It lies outside `timm_lipshift`, since importing that registers the models, and so takes seconds to load timm.
"""

from collections.abc import Sequence

from .parser import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    from timm_lipshift.cli.main import run

    return run(args)
