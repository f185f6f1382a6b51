"""Certify a data set, a folder or one image, and write a certificate that anyone can verify."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .. import values
from ..flags import add_model_and_data, add_original_pixels, data_options
from ..output import print_warnings, summary_lines

if TYPE_CHECKING:
    from timm_lipshift.audit import Abstention, Certification
    from timm_lipshift.audit.records import ImageRecord

_MOST_LISTED = 20
_UNCLEAR, _UNFAMILIAR = "radius not above its threshold", "unlike its training images"


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument(
        "--eps",
        type=values.radii,
        action="extend",
        help="the radius (default: a run's own, else 36/255), or several: 36/255,72/255",
    )
    add_original_pixels(parser)
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .json certificate, or a .csv table")
    parser.add_argument("--overwrite", action="store_true", help="replace another model's results in FILE")


def run(args: Namespace) -> int:
    from timm_lipshift.audit import Certification, write_certificate
    from timm_lipshift.audit.figures import allowance_text
    from timm_lipshift.audit.policy import Policy
    from timm_lipshift.audit.records import ImageRecord
    from timm_lipshift.audit.writing import check_output
    from timm_lipshift.networks.sources import named_by_user
    from timm_lipshift.utils.terminal import printable

    if args.output:
        check_output(args.output)
    certification = Certification(
        named_by_user(args.model),
        args.data,
        args.eps,
        original_pixels=args.original_pixels,
        **data_options(args),
    )
    header, listed = certification.header, list[tuple[ImageRecord, str]]()
    rule = _rule_of(certification)
    policy = Policy(certification.inputs.size, 0, False, rule)
    reasons = Counter[str]()

    def images() -> Iterator[ImageRecord]:
        is_few = len(certification.inputs) <= _MOST_LISTED
        for batch in certification.batches():
            decision = policy(batch.pixels, *batch.radii())
            for image, abstained, unfamiliar in zip(batch.images, *decision, strict=True):
                reason = _UNFAMILIAR if unfamiliar else _UNCLEAR if rule and abstained else ""
                reasons[reason] += 1
                if is_few:
                    listed.append((image, reason))
                yield image

    if args.output:
        write_certificate(certification, args.output, images(), args.overwrite)
    else:
        deque(images(), maxlen=0)
    footer = certification.footer()
    print_warnings(certification.inputs)
    if args.json:
        figures = {**footer.summary.model_dump(), "lipschitz": header.lipschitz, "split": footer.data.split}
        figures["value_range"] = header.threat_model.value_range
        figures["eps_in"], figures["seen"] = header.threat_model.eps_in, footer.data.seen
        if rule:
            figures["abstained"] = reasons[_UNCLEAR] + reasons[_UNFAMILIAR]
        results = [vars(image) | ({"abstained": bool(reason)} if rule else {}) for image, reason in listed]
        print(json.dumps(figures | ({"results": results} if listed else {})))
        return 0
    for image, reason in listed:
        line = _image_text(image, header.model.classes, header.threat_model.input_size)
        print(printable(line) + (f"; the model abstains: {reason}" if reason else ""))
    if len(listed) == 1:
        image, value_range = listed[0][0], header.threat_model.value_range
        print(f"  that allows {allowance_text(image.original_radius, image.size, value_range)}")
    lines = summary_lines(footer.summary, header.lipschitz, header.threat_model)
    print(f"Split '{footer.data.split}':", "\n  ".join(lines))
    for reason in (_UNCLEAR, _UNFAMILIAR):
        if reasons[reason]:
            print(f"  abstains on {reasons[reason]:,} image(s): {reason}")
    if unit := header.threat_model.unit:
        print(f"  {unit}")
    if args.output:
        print(printable(f"Wrote {args.output}"))
    return 0


def _rule_of(certification: Certification) -> Abstention | None:
    """No certificate depends on it, so one that cannot be used stops nothing."""
    from timm_lipshift.audit.rules import stored_abstention
    from timm_lipshift.errors import InputError

    try:
        return stored_abstention(certification.header.model.source, certification.model)
    except InputError as error:
        print(error, file=sys.stderr)
        return None


def _image_text(image: ImageRecord, classes: list[str], input_size: list[int]) -> str:
    from timm_lipshift.audit.figures import radius_text

    line = f"{image.name}: {'a tie' if image.label is None else classes[image.label]}"
    if image.true_label not in (None, image.label):
        line += f" (labelled {classes[image.true_label or 0]})"
    line += f", radius {radius_text(image.radius)}"
    if image.size != input_size:
        line += f" ({radius_text(image.original_radius)} in the file's own pixels)"
    return f"{line}, {'certified' if image.certified else 'not certified'}"
