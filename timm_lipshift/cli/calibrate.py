"""Show what abstaining buys on held-out images, and store a rule for it with the model."""

import json
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..audit import Abstention, Calibration
from ..audit.abstention import rule_text
from ..audit.calibration import Flagged
from ..audit.figures import interval_text, radius_text, share_text
from ..audit.tally import confidence_interval
from ..audit.thresholds import CONFIDENCE
from ..errors import InputError
from ..hub import export_model, store_abstention
from ..models import class_names, timm_name
from .options import data_options, print_warnings

_COLUMNS = ("share", "share_interval", "accuracy", "accuracy_interval", "guaranteed")


def run(args: Namespace) -> int:
    folder = _destination(args)
    calibration = Calibration(args.model, args.data, like=args.like, unlike=args.unlike, **data_options(args))
    print_warnings(calibration.certification.inputs)
    if not args.json:
        print(_table(calibration), _check(calibration, args.unlike), sep="\n")
    rule = calibration.rule(args.target, args.threshold) if folder else None
    if folder and rule:
        if args.output:
            export_model(calibration.model, folder, class_names(calibration.model))
        store_abstention(folder, rule)
    if args.json:
        print(json.dumps(_figures(calibration, rule)))
    elif rule:
        print(
            f"Stored in {args.output or args.model}.",
            textwrap.fill(rule_text(rule), 90, break_on_hyphens=False),
            sep="\n",
        )
    else:
        print("Nothing was stored. Choose a rule with --target or --threshold")
    return 0


def _destination(args: Namespace) -> Path | None:
    if args.target is None and args.threshold is None:
        if args.output:
            raise InputError("There is no rule to store in --output: give --target or --threshold")
        return None
    if args.output:
        if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
            raise InputError(f"{args.output} exists and is not an empty folder. Choose another --output")
        return Path(args.output)
    kind, _, folder = timm_name(args.model).partition(":")
    if kind != "local-dir":
        raise InputError(f"{args.model} is not a folder of yours, so store the rule in a copy: --output DIR")
    return Path(folder)


def _table(calibration: Calibration) -> str:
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


def _check(calibration: Calibration, unlike: str | None) -> str:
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


def _figures(calibration: Calibration, rule: Abstention | None) -> dict[str, Any]:
    counts = {"false_alarms": calibration.false_alarms._asdict(), "hits": calibration.hits._asdict()}
    return {
        "table": [row._asdict() | {key: getattr(row, key) for key in _COLUMNS} for row in calibration.table],
        "novelty": counts if calibration.novelty else None,
        "rule": rule.model_dump(exclude={"novelty"}) if rule else None,
    }
