"""The commands that send a model elsewhere: push and export."""

import sys
from argparse import Namespace

from ..audit import Predictor
from ..errors import InputError
from ..hub import export_onnx, push_model, push_shipped
from ..hub.onnx_graph import ORIGINAL_OUTPUTS


def push_command(args: Namespace) -> int:
    """Prove a model, and publish it with its card on the Hugging Face Hub."""
    if args.all is None and args.repo is not None:
        print(push_model(args.model, args.repo, args.private, args.public))
    elif args.all is not None and args.model is None:
        for url in push_shipped(args.all, args.private, args.public):
            print(url, flush=True)
    else:
        raise InputError("Give either MODEL and REPO, or --all NAMESPACE")
    return 0


def export_command(args: Namespace) -> int:
    """Write a model as ONNX that gives labels and radii, and check it in onnxruntime."""
    sets_eps = args.eps is not None or args.original_pixels
    if sets_eps and not args.size:
        raise InputError("--eps and --original-pixels say when to abstain, which takes --size")
    source = Predictor(args.model, args.eps, args.original_pixels) if args.size else args.model
    if sets_eps and source.abstention:
        raise InputError("This model abstains by its stored rule, not by --eps. Change it with `calibrate`")
    if sys.stderr.isatty():
        print("Proving, tracing and checking the model. This can take a minute or two.", file=sys.stderr)
    check = export_onnx(source, args.file, args.overwrite, args.size)
    channels, height, width = check.input_size
    if args.size:
        signature = (
            f"uint8 `image` [batch, {height}, {width}, {channels}] -> `{'`, `'.join(ORIGINAL_OUTPUTS)}`"
        )
    else:
        signature = f"float32 `pixels` [batch, {channels}, {height}, {width}] in [0, 1]"
        signature += " -> `logits`, `label`, `radius`"
    logits = "" if args.size else f"logits within {check.logit_difference:.1e}, "
    print(
        f"Wrote {args.file}: {signature}\nonnxruntime agrees with certify on {check.images} made-up images: "
        f"{logits}radii within {check.radius_difference:.1e}"
    )
    return 0
