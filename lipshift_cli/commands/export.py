"""Write a model as ONNX that gives labels and radii, and check it in onnxruntime."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import values
from ..flags import add_original_pixels


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a timm name, hf-hub:REPO, an export or a run's folder"
    )
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE.onnx if it exists")
    parser.add_argument(
        "--size",
        metavar="any|HxW[xC]",
        type=values.size,
        action="append",
        help="take uint8 images of this size, resize them and abstain. Several sizes mean any, grey or RGB",
    )
    parser.add_argument(
        "--eps", type=values.radius, help="abstain up to this radius, if the model has no stored rule"
    )
    add_original_pixels(parser)


def run(args: Namespace) -> int:
    from timm_lipshift.audit import Predictor
    from timm_lipshift.errors import InputError
    from timm_lipshift.hub import export_onnx
    from timm_lipshift.utils.terminal import printable

    sets_eps = args.eps is not None or args.original_pixels
    if sets_eps and not args.size:
        raise InputError("--eps and --original-pixels say when to abstain, which takes --size")
    source = Predictor(args.model, args.eps, args.original_pixels) if args.size else args.model
    if sets_eps and source.abstention:
        raise InputError("This model abstains by its stored rule, not by --eps. Change it with `calibrate`")
    if sys.stderr.isatty():
        print("Proving, tracing and checking the model. This can take a minute or two.", file=sys.stderr)
    size = args.size and (args.size[0] if len(args.size) == 1 else "any")
    check = export_onnx(source, args.file, args.overwrite, size)
    logits = "" if args.size else f"logits within {check.logit_difference:.1e}, "
    print(printable(f"Wrote {args.file}. {check.signature}"))
    print(
        f"onnxruntime agrees with certify on {check.images} made-up images: "
        f"{logits}radii within {check.radius_difference:.1e}"
    )
    return 0
