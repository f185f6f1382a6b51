"""Certify a data set, a folder or one image, and write a certificate that anyone can verify."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..audit import Certification, write_certificate
from ..audit.figures import radius_text
from ..audit.records import ImageRecord
from ..audit.tally import is_weaker_in_its_file, resize_caveat
from ..audit.writers import check_output
from ..terminal import printable
from .options import add_model_and_data, print_warnings, radius, summary_lines

_MOST_LISTED = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument(
        "--eps",
        type=lambda text: [radius(part) for part in text.split(",")],
        action="extend",
        help="the radius (default: a run's own, else 36/255), or several: 36/255,72/255",
    )
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .json certificate, or a .csv table")


def run(args: Namespace) -> int:
    if args.output:
        check_output(args.output)
    certification = Certification(
        args.model,
        args.data,
        args.eps,
        split=args.split,
        limit=args.limit,
        skip_corrupt=args.skip_corrupt,
        labels=args.labels,
    )
    header, listed, weaker = certification.header, list[ImageRecord](), 0

    def images() -> Iterator[ImageRecord]:
        nonlocal weaker
        is_few = len(certification.inputs) <= _MOST_LISTED
        for image in certification:
            if is_few:
                listed.append(image)
            weaker += is_weaker_in_its_file(image, certification.radii)
            yield image

    if args.output:
        write_certificate(certification, args.output, images())
    else:
        deque(images(), maxlen=0)
    footer = certification.footer()
    print_warnings(certification.inputs)
    if weaker:
        print(resize_caveat(weaker), file=sys.stderr)
    if args.json:
        figures = {**footer.summary.model_dump(), "lipschitz": header.lipschitz, "split": footer.data.split}
        figures["value_range"] = header.threat_model.value_range
        print(json.dumps(figures | ({"results": [vars(image) for image in listed]} if listed else {})))
        return 0
    for image in listed:
        print(printable(_describe(image, header.model.classes, header.threat_model.input_size)))
    print(f"Split '{footer.data.split}':", "\n  ".join(summary_lines(footer.summary, header.lipschitz)))
    if unit := header.threat_model.unit:
        print(f"  {unit}")
    if args.output:
        print(f"Wrote {args.output}")
    return 0


def _describe(image: ImageRecord, classes: list[str], input_size: list[int]) -> str:
    line = f"{image.name}: {'a tie' if image.label is None else classes[image.label]}"
    if image.true_label not in (None, image.label):
        line += f" (labelled {classes[image.true_label or 0]})"
    line += f", radius {radius_text(image.radius)}"
    if image.size != input_size:
        line += f" ({radius_text(image.original_radius)} in the file's own pixels)"
    return f"{line}, {'certified' if image.certified else 'not certified'}"
