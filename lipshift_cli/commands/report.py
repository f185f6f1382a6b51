"""Write one self-contained HTML page about runs or certificates."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..flags import add_labels


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="RUN|CERTIFICATE", nargs="+", type=Path, help="several are overlaid"
    )
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default=Path("report.html"), help="default: report.html"
    )
    parser.add_argument("--data", help="where the images are, if they have moved")
    add_labels(parser)


def run(args: Namespace) -> int:
    from timm_lipshift.audit.report import write_report
    from timm_lipshift.utils.terminal import printable

    write_report(args.sources, args.output, args.data, args.labels)
    print(printable(f"Wrote {args.output}"))
    return 0
