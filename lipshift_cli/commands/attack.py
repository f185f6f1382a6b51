"""Run AutoAttack and a minimum-norm attack, and fail if either breaks a certificate."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from .. import values
from ..flags import add_model_and_data, data_options
from ..output import print_warnings


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument("--eps", type=values.radius, help="the radius (default: a run's own, else 36/255)")
    parser.add_argument(
        "--skip-certified", action="store_true", help="spare certified images from AutoAttack"
    )
    parser.add_argument(
        "--baseline", metavar="MODEL", help="also attack an ordinary timm model, fitted to the same classes"
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("runs/attack"),
        help="for broken certificates, and finished chunks to resume from (default: runs/attack)",
    )


def run(args: Namespace) -> int:
    from timm_lipshift.audit import Attack, Baseline, Inputs
    from timm_lipshift.audit.certification import private_model
    from timm_lipshift.audit.results import default_eps, run_of
    from timm_lipshift.errors import CheckFailedError
    from timm_lipshift.models import class_names, weights_digest
    from timm_lipshift.networks.sources import named_by_user
    from timm_lipshift.utils.device import best_device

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
    from timm_lipshift.audit.figures import radius_text, share_text
    from timm_lipshift.audit.records import Recall
    from timm_lipshift.audit.summary import images_text, recall_lines
    from timm_lipshift.models.value_range import unit_text
    from timm_lipshift.utils.terminal import printable

    clean = (
        f" <= clean {share_text(figures['clean'])}"
        if figures["labelled"]
        else " (no labels: predictions were attacked)"
    )
    recall = Recall.model_validate(figures["recall"]) if figures["recall"] else None
    attacks = ", ".join(figures["attacks"])
    lines = [
        f"Split '{figures['split']}': {images_text(figures['images'], figures['group_count'])} "
        f"at l2 radius {radius_text(figures['eps'])}, under {attacks}",
        *recall_lines(recall, figures["eps"]),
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
