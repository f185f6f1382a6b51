"""Train a run for each value of some settings, and write their table and plots. Call again to resume."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..package import shipped_names


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sweep", metavar="NAME|FILE", help=f"a YAML file or one of: {', '.join(shipped_names('sweeps'))}"
    )
    parser.add_argument("--data", metavar="NAME|PATH")
    parser.add_argument("--output", metavar="DIR", type=Path, help="default: runs/<sweep>")
    parser.add_argument(
        "--figure", metavar="FILE", type=Path, help="also draw VRA against radius: .pdf, .svg or .png"
    )
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for every run, such as epochs=2")


def run(args: Namespace) -> int:
    from timm_lipshift.errors import InputError
    from timm_lipshift.training.runtime import keep_freed_memory
    from timm_lipshift.training.sweep import load_sweep, run_sweep
    from timm_lipshift.utils.terminal import printable_lines

    keep_freed_memory()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("A sweep runs in one process: start it with `lipshift sweep`, not a launcher")
    output = args.output or Path("runs") / Path(args.sweep).stem
    runs = load_sweep(args.sweep, [*([f"data.source={args.data}"] if args.data else []), *args.overrides])
    print(printable_lines(f"{run_sweep(runs, output, args.figure)}\nThe table and plots are in {output}"))
    return 0
