"""VRA against wall time on CIFAR-10: our runs and the peers', taking turns, each in a fresh process.

Every clock starts with its process. Ours also counts validation, the export, the proof and the test pass;
the peers' stops while they are measured.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import zip_longest
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Point = dict[str, Any]

DEFAULT, TUNED = "our default (bound proven)", "lipshiftv2_one_epoch (bound proven)"
# An epoch is 192 steps.
DEFAULT_RUNS = ["--epochs 1", "--epochs 2 max_steps=240", "--epochs 2", "--epochs 4"]
# The best of the settings that `peers.py --tune` tries.
PEERS = {
    "deel-torchlip (bound assumed)": "torchlip --width 16 --lr 2e-2 --temperature 0.5 --eps-multiple 3",
    "orthogonium (bound assumed)": "orthogonium-staged --width 16 --lr 1e-2 --temperature 1 --eps-multiple 4",
}


def ours(data: str, arguments: str) -> Point:
    with tempfile.TemporaryDirectory() as output:
        started = time.monotonic()
        command = ["-m", "timm_lipshift", "train", "--data", data, "--output", output, *arguments.split()]
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
        seconds, results = time.monotonic() - started, json.loads((Path(output) / "results.json").read_text())
    return {"seconds": seconds, "arguments": arguments, "clean": results["clean"], "vra": results["vra"]}


def peer(data: str, arguments: str, seconds: float) -> list[Point]:
    marks = [str(seconds * share) for share in (0.1, 0.25, 0.5, 1)]
    command = [
        str(Path(__file__).with_name("peers.py")),
        *arguments.split(),
        "--data",
        data,
        "--seconds",
        *marks,
    ]
    lines = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in lines.splitlines()]


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, points in curves.items():
        axes.plot([p["seconds"] for p in points], [100 * p["vra"] for p in points], marker="o", label=name)
    axes.set(xlabel="Wall time, with start-up (s)", ylabel="CIFAR-10 test VRA at 36/255 (%)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--seconds", type=float, default=600, help="for each peer")
    parser.add_argument("--plot", type=Path, default=Path("docs/race.png"), help="numbers go beside it")
    args = parser.parse_args()
    curves: dict[str, list[Point]] = {DEFAULT: [], TUNED: []}
    for arguments, name in zip_longest(DEFAULT_RUNS, PEERS):
        curves[DEFAULT].append(ours(args.data, arguments))
        if name:  # the shortest run is timed beside each peer, since a machine's speed drifts
            curves[TUNED].append(ours(args.data, "--config lipshiftv2_one_epoch"))
            curves[name] = peer(args.data, PEERS[name], args.seconds)
        args.plot.with_suffix(".json").write_text(json.dumps(curves, indent=1) + "\n")
    plot(curves, args.plot)


if __name__ == "__main__":
    main()
