"""The flags that several commands share."""

from argparse import ArgumentParser, Namespace
from typing import Any


def add_model_and_data(parser: ArgumentParser, own_networks: bool = True) -> None:
    own = "; or any network, as a torch.export FILE.pt2 or as module:function" if own_networks else ""
    parser.add_argument(
        "model", metavar="MODEL", help=f"a timm name, hf-hub:REPO, an export or a run's folder{own}"
    )
    parser.add_argument(
        "data", metavar="DATA", help="a data set's name or path, a folder of images, or one image"
    )
    add_labels(parser)
    add_groups(parser)
    parser.add_argument(
        "--split", help="train, val, test, held-out or all (default: a run's held-out, else test, val or all)"
    )
    parser.add_argument("--limit", metavar="N", type=int, help="take a seeded sample of N images")
    parser.add_argument("--skip-corrupt", action="store_true", help="leave out files that cannot be read")
    parser.add_argument("--json", action="store_true", help="print the summary, and nothing else, as JSON")


def data_options(args: Namespace) -> dict[str, Any]:
    """Give the options that choose and read the images, as keywords."""
    return {name: getattr(args, name) for name in ("split", "limit", "skip_corrupt", "labels", "groups")}


def add_labels(parser: ArgumentParser, dest: str = "labels") -> None:
    parser.add_argument(
        "--labels",
        dest=dest,
        metavar="WHERE",
        help="where the labels are, if that is unclear: folders, a table, a column, or TABLE:COLUMN",
    )


def add_groups(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--groups",
        metavar="COLUMN",
        help="the column that says which images show one part or patient, or none (default: by its name)",
    )


def add_visibility(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--public", action="store_true", help="create a public repo (default: a private one)")
    choice.add_argument("--private", action="store_true", help="refuse a repo that exists and is public")


def add_original_pixels(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--original-pixels",
        action="store_true",
        help="compare --eps only with the radius in each file's own pixels",
    )
