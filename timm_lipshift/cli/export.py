"""Write a model as ONNX with the outputs logits, label and radius, and check it in onnxruntime."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..hub import export_onnx


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a timm name, hf-hub:REPO, an export or a run's folder"
    )
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE.onnx if it exists")


def run(args: Namespace) -> int:
    if sys.stderr.isatty():
        print("Proving, tracing and checking the model. This can take a minute or two.", file=sys.stderr)
    check = export_onnx(args.model, args.file, args.overwrite)
    print(
        f"Wrote {args.file}: float32 `pixels` [batch, {', '.join(map(str, check.input_size))}] in [0, 1] "
        "-> `logits`, `label`, `radius`\n"
        f"onnxruntime agrees with certify on {check.images} made-up images: "
        f"logits within {check.logit_difference:.1e}, radii within {check.radius_difference:.1e}"
    )
    return 0
