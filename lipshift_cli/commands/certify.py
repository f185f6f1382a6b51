"""Certify a data set, a folder or one image, and write a certificate that anyone can verify."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import values
from ..flags import add_model_and_data, add_original_pixels, data_options
from ..output import print_warnings

if TYPE_CHECKING:
    from timm_lipshift.audit.answering import AnsweredImage, Answering

_MOST_LISTED = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument(
        "--eps",
        type=values.radii,
        action="extend",
        help="the radius (default: a run's own, else 36/255), or several: 36/255,72/255",
    )
    add_original_pixels(parser)
    parser.add_argument("--top-k", metavar="K", type=int, help="also give clean and certified top-K accuracy")
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .json certificate, or a .csv table")
    parser.add_argument("--overwrite", action="store_true", help="replace another model's results in FILE")


def run(args: Namespace) -> int:
    from timm_lipshift.audit import Certification, write_certificate
    from timm_lipshift.audit.answering import Answering
    from timm_lipshift.audit.rules import stored_rules
    from timm_lipshift.audit.writing import check_output
    from timm_lipshift.networks.sources import named_by_user
    from timm_lipshift.utils.terminal import printable

    if args.output:
        check_output(args.output)
    certification = Certification(
        named_by_user(args.model),
        args.data,
        args.eps,
        top_k=args.top_k,
        original_pixels=args.original_pixels,
        **data_options(args),
    )
    # No certificate depends on a rule, so one that cannot be used stops nothing.
    source = certification.header.model.source
    rules = stored_rules(source, certification.model, partial(print, file=sys.stderr))
    answering = Answering(certification, rules)
    listed = list(answering) if len(certification.inputs) <= _MOST_LISTED else []
    if args.output:
        write_certificate(certification, args.output, listed or answering, args.overwrite)
    else:
        deque(listed or answering, maxlen=0)
    print_warnings(certification.inputs)
    if args.json:
        print(json.dumps(_figures(answering, listed)))
        return 0
    print(*_lines(answering, listed), sep="\n")
    if args.output:
        print(printable(f"Wrote {args.output}"))
    return 0


def _figures(answering: Answering, listed: list[AnsweredImage]) -> dict[str, Any]:
    header, footer = answering.certification.header, answering.certification.footer()
    return {
        **footer.summary.model_dump(),
        **header.model_dump(include={"lipschitz", "trusted_rules"}),
        **footer.data.model_dump(include={"split", "seen"}),
        **header.threat_model.model_dump(include={"value_range", "eps_in"}),
        **answering.figures(),
        **({"results": [image.model_dump() for image in listed]} if listed else {}),
    }


def _lines(answering: Answering, listed: list[AnsweredImage]) -> Iterator[str]:
    from timm_lipshift.audit.figures import allowance_text
    from timm_lipshift.audit.summary import summary_lines
    from timm_lipshift.utils.terminal import printable

    header, footer = answering.certification.header, answering.certification.footer()
    for image in listed:
        yield printable(_image_text(image, header.model.classes, header.threat_model.input_size))
    if len(listed) == 1:
        value_range = header.threat_model.value_range
        yield f"  that allows {allowance_text(listed[0].original_radius, listed[0].size, value_range)}"
    lines = [*summary_lines(footer.summary, header), *answering.lines()]
    yield f"Split '{footer.data.split}': " + "\n  ".join(lines)


def _image_text(image: AnsweredImage, classes: list[str], input_size: list[int]) -> str:
    from timm_lipshift.audit.figures import radius_text

    line = f"{image.name}: {'a tie' if image.label is None else classes[image.label]}"
    if image.true_label not in (None, image.label):
        line += f" (labelled {classes[image.true_label or 0]})"
    line += f", radius {radius_text(image.radius)}"
    if image.size != input_size:
        line += f" ({radius_text(image.original_radius)} in the file's own pixels)"
    line += ", certified" if image.certified else ", not certified"
    if image.reason:
        line += f"; the model abstains: {image.reason}"
    return line + (f"; candidates: {', '.join(image.candidates)}" if image.candidates else "")
