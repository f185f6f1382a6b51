"""Write one self-contained HTML page about runs or certificates, or its tables, or a figure."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..flags import add_groups, add_labels


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="RUN|CERTIFICATE", nargs="+", type=Path, help="several are overlaid"
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default=Path("report.html"),
        help="an .html page, or .csv for its tables (default: report.html)",
    )
    parser.add_argument(
        "--figure", metavar="FILE", type=Path, help="also draw VRA against radius, as .pdf, .svg or .png"
    )
    parser.add_argument("--data", help="where the images are, if they have moved")
    add_labels(parser)
    add_groups(parser)


def run(args: Namespace) -> int:
    from timm_lipshift.audit.report import write_report
    from timm_lipshift.utils.terminal import printable

    for path in write_report(args.sources, args.output, args.data, args.labels, args.groups, args.figure):
        print(printable(f"Wrote {path}"))
    return 0
