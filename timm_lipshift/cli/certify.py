"""Certify a data set, a folder or one image, and write a certificate that anyone can verify."""

import json
import sys
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator

from ..audit import Abstention, Certification, write_certificate
from ..audit.abstention import stored_abstention
from ..audit.figures import allowance_text, radius_text
from ..audit.novelty import NoveltyScore
from ..audit.records import ImageRecord
from ..audit.tally import is_weaker_in_its_file, resize_caveat
from ..audit.writers import check_output
from ..errors import InputError
from ..networks.sources import named_by_user
from ..terminal import printable
from .options import data_options, print_warnings, summary_lines

_MOST_LISTED = 20
_UNCLEAR, _UNFAMILIAR = "radius not above its threshold", "unlike its training images"


def run(args: Namespace) -> int:
    if args.output:
        check_output(args.output)
    certification = Certification(
        named_by_user(args.model),
        args.data,
        args.eps,
        original_pixels=args.original_pixels,
        **data_options(args),
    )
    header, listed, weaker = certification.header, list[tuple[ImageRecord, str]](), 0
    rule = _rule_of(certification)
    novelty = NoveltyScore(rule.novelty, certification.inputs.size) if rule and rule.novelty else None
    reasons = Counter[str]()

    def images() -> Iterator[ImageRecord]:
        nonlocal weaker
        is_few = len(certification.inputs) <= _MOST_LISTED
        for image, pixels in certification.with_pixels():
            reason = _UNCLEAR if rule and image.radius <= rule.threshold else ""
            reason = _UNFAMILIAR if novelty and novelty(pixels[None]) > 1 else reason
            reasons[reason] += 1
            if is_few:
                listed.append((image, reason))
            weaker += not args.original_pixels and is_weaker_in_its_file(image, certification.radii)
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
        figures["eps_in"] = header.threat_model.eps_in
        if rule:
            figures["abstained"] = reasons[_UNCLEAR] + reasons[_UNFAMILIAR]
        results = [vars(image) | ({"abstained": bool(reason)} if rule else {}) for image, reason in listed]
        print(json.dumps(figures | ({"results": results} if listed else {})))
        return 0
    for image, reason in listed:
        line = _describe(image, header.model.classes, header.threat_model.input_size)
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
        print(f"Wrote {args.output}")
    return 0


def _rule_of(certification: Certification) -> Abstention | None:
    """No certificate depends on it, so one that cannot be used stops nothing."""
    try:
        return stored_abstention(certification.header.model.source, certification.model)
    except InputError as error:
        print(error, file=sys.stderr)
        return None


def _describe(image: ImageRecord, classes: list[str], input_size: list[int]) -> str:
    line = f"{image.name}: {'a tie' if image.label is None else classes[image.label]}"
    if image.true_label not in (None, image.label):
        line += f" (labelled {classes[image.true_label or 0]})"
    line += f", radius {radius_text(image.radius)}"
    if image.size != input_size:
        line += f" ({radius_text(image.original_radius)} in the file's own pixels)"
    return f"{line}, {'certified' if image.certified else 'not certified'}"
