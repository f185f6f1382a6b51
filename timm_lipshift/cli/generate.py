"""Sample a diffusion model, label the images, and write a set for `train --generated`."""

from argparse import Namespace
from dataclasses import fields

from ..generate import Generation, generate
from ..terminal import command_line


def run(args: Namespace) -> int:
    settings = Generation(**{field.name: getattr(args, field.name) for field in fields(Generation)})
    if counts := generate(settings, args.output):
        fewest, most = min(counts.values()), max(counts.values())
        print(f"Kept {settings.count:,} model-labelled images, {fewest} to {most} a class")
        print(f"Mix them in with: lipshift train --generated {command_line([str(args.output)])}")
    return 0
