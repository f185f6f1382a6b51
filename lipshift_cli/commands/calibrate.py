"""Choose on held-out images when a model abstains and which candidates it lists, and store those rules."""

from __future__ import annotations

import json
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import values
from ..flags import add_model_and_data, data_options
from ..output import print_warnings

if TYPE_CHECKING:
    from timm_lipshift.audit import Calibration
    from timm_lipshift.audit.calibration import Flagged
    from timm_lipshift.audit.rules import Rules

_THRESHOLD_COLUMNS = ("share", "share_interval", "accuracy", "accuracy_interval", "guaranteed")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_data(parser, own_networks=False)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--target", type=values.share, help="store a rule for this accuracy of answers: 99%% or 0.99"
    )
    choice.add_argument(
        "--threshold", type=values.radius, help="store this radius instead, with no guarantee"
    )
    parser.add_argument(
        "--coverage",
        type=values.share,
        help="store a rule whose candidates hold the true class so often: 90%%",
    )
    parser.add_argument(
        "--eps",
        type=values.radius,
        help="the changes that --coverage allows for (default: a run's own, else 36/255)",
    )
    parser.add_argument("--like", metavar="DATA", help="familiar images (default: the training images)")
    parser.add_argument("--unlike", metavar="DATA", help="unfamiliar images, to measure the check on")
    parser.add_argument("--output", metavar="DIR", type=Path, help="store the rules with a copy of the model")


def run(args: Namespace) -> int:
    from timm_lipshift.audit import Calibration
    from timm_lipshift.audit.rules import Rules
    from timm_lipshift.hub import export_model
    from timm_lipshift.hub.export import store_rules
    from timm_lipshift.models import class_names

    folder = _rule_folder(args)
    calibration = Calibration(
        args.model, args.data, eps=args.eps, like=args.like, unlike=args.unlike, **data_options(args)
    )
    print_warnings(calibration.certification.inputs)
    if not args.json:
        print(_threshold_text(calibration), _novelty_text(calibration, args.unlike), sep="\n")
    abstains = args.target is not None or args.threshold is not None
    rules = Rules(
        calibration.rule(args.target, args.threshold) if abstains else None,
        calibration.coverage_rule(args.coverage) if args.coverage else None,
    )
    classes = class_names(calibration.model)
    if args.output:
        export_model(calibration.model, args.output, classes, rules=rules)
    elif folder:
        store_rules(folder, rules)
    if args.json:
        print(json.dumps(_calibration_figures(calibration, rules)))
    elif folder:
        print(*_stored_lines(rules, classes, args.output or args.model), sep="\n")
    else:
        print("Nothing was stored. Choose a rule with --target, --threshold or --coverage")
    return 0


def _stored_lines(rules: Rules, classes: Sequence[str], place: str | Path) -> Iterator[str]:
    from timm_lipshift.audit.coverage import groups_needed
    from timm_lipshift.audit.rules import abstention_text, coverage_text
    from timm_lipshift.utils.terminal import printable

    sentences = [abstention_text(rules.abstention)] if rules.abstention else []
    if rule := rules.coverage:
        sentences.append(coverage_text(rule))
        rows = zip(classes, rule.group_counts, rule.gaps, strict=True)
        if few := [f"{name} has {count:,}" for name, count, gap in rows if gap is None]:
            sentences.append(
                f"{len(few):,} of {len(classes):,} classes are in every list. To be left out of any, a class "
                f"needs {groups_needed(rule.coverage):,} held-out groups (parts, patients, or else distinct "
                f"images): {', '.join(few)}"
            )
    yield printable(f"Stored in {place}.")
    yield from (textwrap.fill(printable(sentence), 90, break_on_hyphens=False) for sentence in sentences)


def _rule_folder(args: Namespace) -> Path | None:
    from timm_lipshift.errors import InputError
    from timm_lipshift.models import timm_name
    from timm_lipshift.utils.atomic import is_unfinished

    if args.target is None and args.threshold is None and args.coverage is None:
        if args.output:
            raise InputError(
                "There is no rule to store in --output: give --target, --threshold or --coverage"
            )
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
    from timm_lipshift.errors import InputError
    from timm_lipshift.models import open_model
    from timm_lipshift.models.identity import identity_of

    if not (folder / "config.json").is_file():
        return False
    original = identity_of(open_model(model))
    try:
        return identity_of(open_model(folder)) == original
    except InputError:
        return False


def _threshold_text(calibration: Calibration) -> str:
    from timm_lipshift.audit.figures import interval_text, radius_text, share_text
    from timm_lipshift.audit.summary import images_text, recall_lines
    from timm_lipshift.audit.thresholds import CONFIDENCE
    from timm_lipshift.utils.terminal import table

    rows = [
        (
            radius_text(row.threshold),
            f"{share_text(row.share)} ({interval_text(row.share_interval)})",
            f"{share_text(row.accuracy)} ({interval_text(row.accuracy_interval)})",
            "nothing" if calibration.doubt else share_text(row.guaranteed),
        )
        for row in calibration.table
    ]
    footer = calibration.certification.footer()
    summary = footer.summary
    each = ", on one image from each group" if calibration.one_per_group else ""
    promise = (
        f"Guarantees hold together with {CONFIDENCE:.0%} confidence, for new, unaltered images\n"
        "drawn as these were, if the model was not trained on these"
    )
    return "\n".join(
        [
            f"Split '{footer.data.split}': {images_text(summary.images, summary.group_count)}",
            *recall_lines(summary.recall, summary.eps),
            f"Answering only above a radius{each}, with 95% intervals:",
            table(("Radius above", "Answered", "Right among those", "Guaranteed"), rows),
            "These images may not be held out" if calibration.doubt else promise,
        ]
    )


def _novelty_text(calibration: Calibration, unlike: str | None) -> str:
    from timm_lipshift.audit.figures import interval_text
    from timm_lipshift.audit.intervals import confidence_interval
    from timm_lipshift.utils.terminal import printable

    if not calibration.novelty:
        return f"There is no check for unfamiliar images: {calibration.why_no_check}"
    alarms = calibration.false_alarms
    others = (
        printable(f"images of {unlike}")
        if unlike
        else "crops of two unrelated photos; measure yours with --unlike"
    )
    return (
        "The check for unfamiliar images is a statistic, not a proof\n"
        f"  false alarms: {_rate(alarms)} held-out images ({interval_text(confidence_interval(*alarms))})\n"
        f"  hits: {_rate(calibration.hits)} {others}"
    )


def _rate(count: Flagged) -> str:
    return f"{count.flagged:,} of {count.images:,}"


def _calibration_figures(calibration: Calibration, rules: Rules) -> dict[str, Any]:
    counts = {"false_alarms": calibration.false_alarms._asdict(), "hits": calibration.hits._asdict()}
    withheld = {"guaranteed": None} if calibration.doubt else {}
    return {
        "table": [
            row._asdict() | {key: getattr(row, key) for key in _THRESHOLD_COLUMNS} | withheld
            for row in calibration.table
        ],
        "seen": calibration.certification.inputs.left_out,
        "novelty": counts if calibration.novelty else None,
        "rule": rules.abstention and rules.abstention.model_dump(exclude={"novelty"}),
        "coverage": rules.coverage and rules.coverage.model_dump(),
        **calibration.certification.footer().summary.model_dump(include={"images", "group_count", "recall"}),
    }
