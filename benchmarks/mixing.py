"""What generated images add to a small real set: `lipshiftv2_pico` with and without, at equal steps."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from timm_lipshift.audit.figures import share_text
from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.training import load_config, train


def save(images: ImageSet, path: Path) -> None:
    np.savez(path, image=images.images.permute(0, 2, 3, 1), label=images.labels, classes=images.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generated")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--per-class", type=int, default=100, help="real images to keep")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    splits = load_splits(args.data, validation_fraction=0)
    labels = splits.train.labels
    rows = torch.cat([(labels == label).nonzero()[: args.per_class, 0] for label in labels.unique()])
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data"
        data.mkdir()
        save(splits.train.subset(rows), data / "train.npz")
        save(splits.test, data / "test.npz")
        common = [f"data.source={data}", "data.validation_fraction=0", "data.crop_padding=2", "prove_every=0"]
        common += [f"epochs={args.steps}", f"max_steps={args.steps}"]
        for seed in args.seeds:
            for name, mixing in (("real", []), ("mixed", [f"data.generated={args.generated}"])):
                config = load_config("lipshiftv2_pico", [*common, f"seed={seed}", *mixing])
                results = train(config, Path(folder) / f"{name}-{seed}")
                assert results
                print(f"| {name} | {seed} | {share_text(results['clean'])} | {share_text(results['vra'])} |")


if __name__ == "__main__":
    main()
