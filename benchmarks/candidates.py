"""Calibrate lists of candidates on half of a test set, and measure them on the other half, attacked too."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from timm_lipshift.audit import Calibration, Predictor, pgd_l2
from timm_lipshift.audit.coverage import ListTally
from timm_lipshift.data import load_splits
from timm_lipshift.hub import export_model, store_coverage


def lists_text(predict: Predictor, images: Tensor, labels: Tensor) -> str:
    tally = ListTally()
    for answer, label in zip(predict(list(images)), labels.tolist(), strict=True):
        tally.add(predict.classes[label], answer.candidates or ())
    return tally.text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="lipshiftv2_nano.cifar10")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--coverage", type=float, default=0.9)
    parser.add_argument("--attacked", type=int, default=1000, help="how many images to attack")
    args = parser.parse_args()
    test = load_splits(args.data).test
    held_out, new = map(test.subset, np.array_split(np.random.default_rng(0).permutation(len(test)), 2))
    with TemporaryDirectory() as folder:
        data = Path(folder, "held-out.npz")
        np.savez(data, image=held_out.images.numpy(), label=held_out.labels.numpy(), classes=test.classes)
        calibration = Calibration(args.model, data)
        export_model(calibration.model, model := Path(folder, "model"))
        store_coverage(model, calibration.coverage_rule(args.coverage))
        predict = Predictor(model)
    print("Unaltered:", lists_text(predict, new.images, new.labels), flush=True)
    images, labels = new.images[: args.attacked] / 255, new.labels[: args.attacked]
    network, batches = (
        predict.model.requires_grad_(False),
        zip(images.split(100), labels.split(100), strict=True),
    )
    attacked = torch.cat([pgd_l2(network, *batch, predict.eps, steps=5) for batch in batches])
    print("Attacked:", lists_text(predict, attacked, labels))


if __name__ == "__main__":
    main()
