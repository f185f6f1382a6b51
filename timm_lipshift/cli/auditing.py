"""The commands that measure a model on images: certify, verify, attack, calibrate and report."""

import json
import sys
import textwrap
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..atomic import is_unfinished
from ..audit import (
    Abstention,
    Attack,
    Baseline,
    Calibration,
    Certification,
    Inputs,
    write_certificate,
)
from ..audit.abstention import NoveltyScore, rule_text, stored_abstention
from ..audit.attack import best_device
from ..audit.calibration import CONFIDENCE, Flagged
from ..audit.certification import check_output, private_model
from ..audit.figures import allowance_text, bound_text, interval_text, radius_text, share_text
from ..audit.metrics import (
    confidence_interval,
    count_weaker_in_their_files,
    resize_caveat,
)
from ..audit.records import ImageRecord, Summary, ThreatModel
from ..audit.report import write_report
from ..audit.results import default_eps, run_of
from ..audit.verification import model_source, verify_with_notes
from ..errors import CheckFailedError, InputError
from ..hub import export_model, store_abstention
from ..models import class_names, open_model, timm_name, weights_digest
from ..models.identity import identity_of
from ..models.value_range import unit_text
from ..networks.sources import named_by_user
from ..terminal import printable

_MOST_LISTED = 20
_UNCLEAR, _UNFAMILIAR = "radius not above its threshold", "unlike its training images"


def certify_command(args: Namespace) -> int:
    """Certify a data set, a folder or one image, and write a certificate that anyone can verify."""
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
    novelty = NoveltyScore(rule.novelty, certification.inputs.size) if rule and rule.novelty else None
    reasons = Counter[str]()

    def images() -> Iterator[ImageRecord]:
        is_few = len(certification.inputs) <= _MOST_LISTED
        for image, pixels in certification.with_pixels():
            reason = _UNCLEAR if rule and image.radius <= rule.threshold else ""
            reason = _UNFAMILIAR if novelty and novelty(pixels[None]) > 1 else reason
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
        print(f"Wrote {args.output}")
    return 0


def _rule_of(certification: Certification) -> Abstention | None:
    """No certificate depends on it, so one that cannot be used stops nothing."""
    try:
        return stored_abstention(certification.header.model.source, certification.model)
    except InputError as error:
        print(error, file=sys.stderr)
        return None


def _image_text(image: ImageRecord, classes: list[str], input_size: list[int]) -> str:
    line = f"{image.name}: {'a tie' if image.label is None else classes[image.label]}"
    if image.true_label not in (None, image.label):
        line += f" (labelled {classes[image.true_label or 0]})"
    line += f", radius {radius_text(image.radius)}"
    if image.size != input_size:
        line += f" ({radius_text(image.original_radius)} in the file's own pixels)"
    return f"{line}, {'certified' if image.certified else 'not certified'}"


def verify_command(args: Namespace) -> int:
    """Compute a certificate again, trusting nothing in it."""
    certificate, notes = verify_with_notes(
        args.file, args.model and named_by_user(args.model), args.data, args.labels
    )
    data = certificate.data
    scope = f"a sample of split '{data.split}'" if data.limit else f"the whole of split '{data.split}'"
    if data.seen:
        scope += f", without {data.seen:,} training image(s)"
    if data.skipped:
        scope += f", without {len(data.skipped)} unreadable file(s)"
    lines = summary_lines(certificate.summary, certificate.lipschitz, certificate.threat_model)
    print(f"Verified {scope}:", "\n  ".join(lines))
    if unit := certificate.threat_model.unit:
        print(f"  {unit}")
    if weaker := count_weaker_in_their_files(certificate):
        print(f"  {resize_caveat(weaker)}")
    model = certificate.model
    for line in (
        *notes,
        f"model {args.model or model_source(certificate)}: {model.architecture} with {model.arguments}",
        f"weights' SHA-256 {model.sha256}",
        f"data {args.data or data.source}, SHA-256 {data.sha256}",
        *([f"labels from {labels}"] if (labels := args.labels or data.labels) else []),
    ):
        print(f"  {printable(line)}")
    return 0


def attack_command(args: Namespace) -> int:
    """Run AutoAttack and a minimum-norm attack, and fail if either breaks a certificate."""
    device = best_device()
    model, source = private_model(named_by_user(args.model))
    model.requires_grad_(False).to(device)
    trained = run_of(source, weights_digest(model))
    inputs = Inputs(model, args.data, run=trained, **data_options(args))
    eps = default_eps(trained) if args.eps is None else args.eps
    attack = Attack(model, eps, args.output, args.skip_certified)
    baseline = Baseline(args.baseline, class_names(model), inputs, device) if args.baseline else None
    figures = attack.run(inputs)
    broken = [image for image in attack.images if image.broken]
    if baseline and not broken:
        figures["baseline"] = baseline.attack(inputs, eps, args.output)
    print_warnings(inputs)
    print(json.dumps(figures) if args.json else _attack_text(figures))
    if broken:
        raise CheckFailedError(
            f"{len(broken)} certificate(s) broken: an adversarial example lies inside the radius. "
            f"That of image {broken[0].name!r} is in {broken[0].broken}"
        )
    return 0


def _attack_text(figures: dict[str, Any]) -> str:
    clean = (
        f" <= clean {share_text(figures['clean'])}"
        if figures["labelled"]
        else " (no labels: predictions were attacked)"
    )
    attacks = ", ".join(figures["attacks"])
    lines = [
        f"Split '{figures['split']}': {figures['images']:,} image(s) "
        f"at l2 radius {radius_text(figures['eps'])}, under {attacks}",
        f"certified {share_text(figures['vra'])} <= attacked {share_text(figures['robust'])}{clean}",
        f"broken certificates: {figures['broken_certificates']}",
    ]
    if (tightness := figures["tightness"])["images"]:
        lines.append(
            f"the proven radius is {tightness['median']:.0%} of the distance to the nearest adversarial "
            f"example found (median of {tightness['images']:,})"
        )
    if baseline := figures.get("baseline"):
        fitted = f", with a head fitted to {baseline['fitted_to']:,} images" if baseline["fitted_to"] else ""
        lines.append(
            f"baseline {printable(baseline['name'])}{fitted}: nothing certified, "
            f"attacked {share_text(baseline['robust'])}"
            + (f" <= clean {share_text(baseline['clean'])}" if figures["labelled"] else "")
        )
        if all(distances := (figures["median_distance"], baseline["median_distance"])):
            own, other = map(radius_text, distances)
            lines.append(
                f"the median distance to an adversarial example is {own}, and the baseline's {other}"
            )
    if figures["value_range"]:
        lines.append(unit_text(figures["value_range"]))
    return "\n  ".join(lines)


_THRESHOLD_COLUMNS = ("share", "share_interval", "accuracy", "accuracy_interval", "guaranteed")


def calibrate_command(args: Namespace) -> int:
    """Show what abstaining buys on held-out images, and store a rule for it with the model."""
    folder = _rule_folder(args)
    calibration = Calibration(args.model, args.data, like=args.like, unlike=args.unlike, **data_options(args))
    print_warnings(calibration.certification.inputs)
    if not args.json:
        print(_threshold_text(calibration), _novelty_text(calibration, args.unlike), sep="\n")
    rule = calibration.rule(args.target, args.threshold) if folder else None
    if folder and rule and args.output:
        export_model(calibration.model, folder, class_names(calibration.model), rule=rule)
    elif folder and rule:
        store_abstention(folder, rule)
    if args.json:
        print(json.dumps(_calibration_figures(calibration, rule)))
    elif rule:
        print(
            f"Stored in {args.output or args.model}.",
            textwrap.fill(rule_text(rule), 90, break_on_hyphens=False),
            sep="\n",
        )
    else:
        print("Nothing was stored. Choose a rule with --target or --threshold")
    return 0


def _rule_folder(args: Namespace) -> Path | None:
    if args.target is None and args.threshold is None:
        if args.output:
            raise InputError("There is no rule to store in --output: give --target or --threshold")
        return None
    if args.output:
        if args.output.is_file() or not (is_unfinished(args.output) or _is_copy(args.output, args.model)):
            raise InputError(
                f"{args.output} is neither an empty folder nor a copy of this model. Choose another --output"
            )
        return Path(args.output)
    kind, _, folder = timm_name(args.model).partition(":")
    if kind != "local-dir":
        raise InputError(f"{args.model} is not a folder of yours, so store the rule in a copy: --output DIR")
    return Path(folder)


def _is_copy(folder: Path, model: str) -> bool:
    if not (folder / "config.json").is_file():
        return False
    original = identity_of(open_model(model))
    try:
        return identity_of(open_model(folder)) == original
    except InputError:
        return False


def _threshold_text(calibration: Calibration) -> str:
    rows = [("Radius above", "Answered", "Right among those", "Guaranteed")]
    rows += [
        (
            radius_text(row.threshold),
            f"{share_text(row.share)} ({interval_text(row.share_interval)})",
            f"{share_text(row.accuracy)} ({interval_text(row.accuracy_interval)})",
            share_text(row.guaranteed),
        )
        for row in calibration.table
    ]
    split, images = calibration.certification.inputs.samples.split, calibration.false_alarms.images
    return "\n".join(
        [
            f"Split '{split}': {images:,} image(s), with 95% intervals",
            *("{:<14}{:<26}{:<26}{}".format(*row) for row in rows),
            f"Guarantees hold together with {CONFIDENCE:.0%} confidence, for new images drawn as these were,",
            "if the model was not trained on these",
        ]
    )


def _novelty_text(calibration: Calibration, unlike: str | None) -> str:
    if not calibration.novelty:
        return f"There is no check for unfamiliar images: {calibration.why_no_check}"
    alarms = calibration.false_alarms
    others = f"images of {unlike}" if unlike else "crops of two unrelated photos; measure yours with --unlike"
    return (
        "The check for unfamiliar images is a statistic, not a proof\n"
        f"  false alarms: {_rate(alarms)} held-out images ({interval_text(confidence_interval(*alarms))})\n"
        f"  hits: {_rate(calibration.hits)} {others}"
    )


def _rate(count: Flagged) -> str:
    return f"{count.flagged:,} of {count.images:,}"


def _calibration_figures(calibration: Calibration, rule: Abstention | None) -> dict[str, Any]:
    counts = {"false_alarms": calibration.false_alarms._asdict(), "hits": calibration.hits._asdict()}
    return {
        "table": [
            row._asdict() | {key: getattr(row, key) for key in _THRESHOLD_COLUMNS}
            for row in calibration.table
        ],
        "seen": calibration.certification.inputs.left_out,
        "novelty": counts if calibration.novelty else None,
        "rule": rule.model_dump(exclude={"novelty"}) if rule else None,
    }


def report_command(args: Namespace) -> int:
    """Write one self-contained HTML page about runs or certificates."""
    write_report(args.sources, args.output, args.data, args.labels)
    print(f"Wrote {args.output}")
    return 0


# What several commands share.


def data_options(args: Namespace) -> dict[str, Any]:
    """Give the options that choose and read the images, as keywords."""
    return {name: getattr(args, name) for name in ("split", "limit", "skip_corrupt", "labels")}


def print_warnings(inputs: Inputs) -> None:
    """Call it after the pass, when the skipped files are known."""
    skipped = [f"Skipped {name}, which cannot be read" for name in inputs.samples.skipped]
    for warning in filter(
        None, (inputs.samples.labels_from, *inputs.samples.warnings, *skipped, inputs.caveat())
    ):
        print(printable(warning), file=sys.stderr)


def summary_lines(summary: Summary, lipschitz: float, threat: ThreatModel | None = None) -> list[str]:
    lines = [f"{summary.images:,} image(s), proven Lipschitz bound {bound_text(lipschitz)}"]
    where = " in the files' own pixels" if threat and threat.original_pixels else ""
    if summary.clean is not None:
        lines.append(f"clean accuracy {_share(summary.clean, summary.clean_interval)}")
    for row in summary.all_radii():
        vra = "" if row.vra is None else f", and also correct (VRA) {_share(row.vra, row.vra_interval)}"
        lines.append(
            f"at l2 radius {radius_text(row.eps)}{where}: certified {share_text(row.certified)}{vra}"
        )
        if threat and not threat.original_pixels:
            size = threat.input_size
            lines.append(
                f"  at {size[1]}x{size[2]}, that allows {allowance_text(row.eps, size, threat.value_range)}"
            )
    return lines


def _share(value: float, interval: list[float] | None) -> str:
    return share_text(value) + (f" (95% interval {interval_text(interval)})" if interval else "")
