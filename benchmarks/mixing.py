"""What each source of extra images adds to a small real set, for `lipshiftv2_pico` at equal steps.

The first images of each class are trained on, and the last are scored, so the test set stays unread.
"""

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


def of_each_class(images: ImageSet, places: slice) -> ImageSet:
    labels = images.labels
    return images.subset(torch.cat([(labels == label).nonzero()[places, 0] for label in labels.unique()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generated", nargs="+", help="as for --generated; `none` and `real` are yardsticks")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--per-class", type=int, default=500, help="real images to keep")
    parser.add_argument("--scored", type=int, default=1000, help="real images of each class to score")
    parser.add_argument("--ratio", type=float, default=1, help="extra images for each real one")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    real = load_splits(args.data, validation_fraction=0).train
    if (needed := 2 * args.per_class + args.scored) > real.labels.bincount().min():
        parser.error(f"--per-class and --scored need {needed} training images of each class")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (data := folder / "data").mkdir()
        save(of_each_class(real, slice(args.per_class)), data / "train.npz")
        save(of_each_class(real, slice(-args.scored, None)), data / "test.npz")
        save(of_each_class(real, slice(args.per_class, 2 * args.per_class)), folder / "real.npz")
        common = [f"data.source={data}", "data.validation_fraction=0", "data.crop_padding=2", "prove_every=0"]
        common += [f"epochs={args.steps}", f"max_steps={args.steps}", f"data.generated_ratio={args.ratio}"]
        for seed in args.seeds:
            for index, source in enumerate(args.generated):
                path = {"none": "null", "real": folder / "real.npz"}.get(source, source)
                config = load_config("lipshiftv2_pico", [*common, f"seed={seed}", f"data.generated={path}"])
                results = train(config, folder / f"{index}-{seed}")
                assert results
                figures = f"{share_text(results['clean'])} | {share_text(results['vra'])}"
                print(f"| {source} | {seed} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
