"""Write one self-contained HTML page about runs or certificates."""

from argparse import Namespace

from ..audit.report import write_report


def run(args: Namespace) -> int:
    write_report(args.sources, args.output, args.data, args.labels)
    print(f"Wrote {args.output}")
    return 0
