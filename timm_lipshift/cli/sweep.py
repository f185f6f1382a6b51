"""Train a run for each value of some settings, and write their table and plots. Call it again to resume."""

import os
from argparse import Namespace
from pathlib import Path

from ..errors import InputError
from ..training.runtime import keep_freed_memory
from ..training.sweep import load_sweep, run_sweep


def run(args: Namespace) -> int:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("A sweep runs in one process: start it with `lipshift sweep`, not a launcher")
    output = args.output or Path("runs") / Path(args.sweep).stem
    runs = load_sweep(args.sweep, [*([f"data.source={args.data}"] if args.data else []), *args.overrides])
    keep_freed_memory()
    print(run_sweep(runs, output), f"The table and plots are in {output}", sep="\n")
    return 0
