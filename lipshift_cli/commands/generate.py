"""Sample a diffusion model, label the images, and write a set for `train --generated`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from .. import values
from ..flags import add_labels


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--count", metavar="N", type=int, required=True, help="images to keep")
    parser.add_argument("--output", metavar="FILE.npz", type=Path, required=True)
    parser.add_argument(
        "--data", metavar="NAME|PATH", help="real images to fit a new head on the labeller to"
    )
    add_labels(parser, "data_labels")
    for name, (default, meaning) in {
        "diffusion": ("google/ddpm-cifar10-32", "an unconditional diffusers model: a Hub repo or a folder"),
        "steps": (12, "DPM-Solver steps"),
        "labeller": (
            "lipshiftv2_nano.cifar10",
            "a certified model or, with --data, any pretrained timm or Hub vision model",
        ),
        "keep": (0.5, "the share of sampled images to keep"),
        "batch_size": (64, "images sampled, and saved, at a time"),
        "seed": (0, "of the noise"),
    }.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--timesteps",
        metavar="T,T,...",
        type=values.timesteps,
        help="in place of --steps. With few steps, 650,400,200,60 is far better than even spacing",
    )
    parser.add_argument("--bfloat16", action="store_true", help="faster on hardware that has the type")
    parser.add_argument("--compile", action="store_true", help="faster on a GPU, after a minute or two")


def run(args: Namespace) -> int:
    from timm_lipshift.generate import Generation, generate
    from timm_lipshift.utils.terminal import command_line, printable

    settings = Generation(**{field.name: getattr(args, field.name) for field in fields(Generation)})
    if counts := generate(settings, args.output):
        fewest, most = min(counts.values()), max(counts.values())
        print(f"Kept {settings.count:,} model-labelled images, {fewest} to {most} a class")
        print(printable(f"Mix them in with: lipshift train --generated {command_line([str(args.output)])}"))
    return 0
