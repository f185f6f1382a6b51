"""SIGKILL a tiny run at random moments, resume it each time, and compare its end with an unbroken run's.

The runs use both families, dropout, crops, flips, generated images and a moving average. They save after
every step, so that many kills land inside a write. Exits with 1 if any run ends differently.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

# Forking from a process that has imported these saves seconds at each start.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["timm_lipshift.training", "sklearn.datasets", "torch._dynamo"])

COMMON = (
    "--data digits --epochs 2 batch_size=512 data.crop_padding=1 data.flip=true data.generated_ratio=0.5 "
    "model.depths=[1,1] model.drop_rate=0.2 checkpoint_seconds=0 runtime.threads=1"
)
FAMILIES = (
    "--config lipshift_t model.embed_dim=12",
    "--config lipshiftv2_pico model.widths=[16,32] optimizer.average_decay=0.5",
)


def lipshift(arguments: list[str], log: Path) -> None:
    from lipshift_cli import main

    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process leaks
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(arguments))


def run(arguments: list[str], log: Path, kill_after: float | None = None) -> float | None:
    """Give the seconds that the run took, or None if it was killed."""
    process = CONTEXT.Process(target=lipshift, args=(arguments, log))
    process.start()
    started = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode == -9 and kill_after is not None:
        return None
    if process.exitcode:
        raise SystemExit(f"A run exited with {process.exitcode}:\n{log.read_text()[-2000:]}")
    return time.monotonic() - started


def ending(output: Path) -> tuple[bytes, list[Any]]:
    results = json.loads((output / "results.json").read_text())
    figures = [results["vra"], results["lipschitz"], *(epoch["loss"] for epoch in results["history"])]
    return (output / "model" / "model.safetensors").read_bytes(), figures


def moment(output: Path) -> str:
    if (output / ".partial").exists():
        return "inside a write"
    if (output / "model").exists():
        return "after the export"
    return "between checkpoints" if (output / "checkpoint").exists() else "before the first checkpoint"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, moments, same = random.Random(args.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as name:
        generated, output, log = (Path(name) / part for part in ("generated.npz", "run", "log"))
        noise = np.random.default_rng(0).integers(256, size=(700, 8, 8, 1), dtype=np.uint8)
        np.savez(generated, image=noise, label=np.arange(700) // 70)
        for index, family in enumerate(FAMILIES):
            command = ["train", *f"{family} {COMMON}".split(), "--generated", str(generated)]
            command += ["--output", str(output)]
            seconds, unbroken = run(command, log) or 0, ending(output)
            for _ in range(index, args.kills, len(FAMILIES)):
                shutil.rmtree(output)
                while took := run(command, log, kill_after=rng.uniform(0, seconds)):  # it finished first
                    shutil.rmtree(output)
                    seconds = took
                moments[moment(output)] += 1
                run([*command, "--resume"], log)
                same += ending(output) == unbroken
            shutil.rmtree(output)
    print(f"{same} of {args.kills} killed runs ended with the same bits. Killed: {dict(moments)}")
    sys.exit(same != args.kills)


if __name__ == "__main__":
    main()
