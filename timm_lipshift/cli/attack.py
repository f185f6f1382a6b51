"""Run AutoAttack and a minimum-norm attack, and fail if either breaks a certificate."""

import json
from argparse import Namespace
from typing import Any

from ..audit import Attack, Baseline, Inputs
from ..audit.certification import private_model
from ..audit.device import best_device
from ..audit.figures import radius_text, share_text
from ..audit.runs import default_eps, run_of
from ..errors import CheckFailedError
from ..models import class_names, weights_digest
from ..models.value_range import unit_text
from ..networks.sources import named_by_user
from ..terminal import printable
from .options import data_options, print_warnings


def run(args: Namespace) -> int:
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
    print(json.dumps(figures) if args.json else _describe(figures))
    if broken:
        raise CheckFailedError(
            f"{len(broken)} certificate(s) broken: an adversarial example lies inside the radius. "
            f"That of image {broken[0].name!r} is in {broken[0].broken}"
        )
    return 0


def _describe(figures: dict[str, Any]) -> str:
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
