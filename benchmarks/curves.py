"""Draw the README's plot: proven VRA against radius, for the shipped CIFAR-10 weights."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from timm_lipshift.data import load_splits
from timm_lipshift.models import open_model
from timm_lipshift.proof import DEFAULT_EPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--plot", type=Path, default=Path("docs/vra.png"))
    args = parser.parse_args()
    test, radii = load_splits(args.data).test, torch.linspace(0, 1.25, 126)
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name in ("lipshiftv2_nano.cifar10", "lipshift_t.cifar10"):
        label, radius, _ = open_model(name).certify(test.images)
        verified = (label == test.labels) & (radius > radii[:, None])
        axes.plot(radii, 100 * verified.double().mean(1), label=name)
    axes.axvline(DEFAULT_EPS, color="grey", linestyle=":", label="36/255")
    axes.set(
        xlabel="l2 radius, in [0, 1] pixels", ylabel="CIFAR-10 test VRA (%)", xlim=(0, None), ylim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
