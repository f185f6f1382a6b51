"""Certify four ReLU networks that others trained, and print their certified accuracy as JSON.

FOLDER is a checkout of github.com/thomasdeltort/SDP-CROWN. Only its weights and test images are read.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from timm_lipshift import certifiable

CIFAR_MEAN, CIFAR_STD = (125.3 / 255, 123.0 / 255, 113.9 / 255), 0.225
# The stride and padding of each convolution. All else follows from the weights' shapes.
CONVOLUTIONS = {
    "cifar10_cnn_a": [(2, 1), (2, 1)],
    "cifar10_convsmall": [(2, 0), (2, 0)],
    "cifar10_convdeep": [(2, 1), (1, 1), (1, 1), (2, 1)],
    "mnist_mlp": [],
}


def network(file: Path, convolutions: list[tuple[int, int]]) -> nn.Module:
    state, layers = torch.load(file, "cpu", weights_only=True), list[nn.Module]()
    for index, weight in enumerate(tensor for name, tensor in state.items() if name.endswith("weight")):
        outputs, inputs, *kernel = weight.shape
        if index == len(convolutions):
            layers.append(nn.Flatten())
        layer = (
            nn.Conv2d(inputs, outputs, kernel[0], *convolutions[index])
            if kernel
            else nn.Linear(inputs, outputs)
        )
        layers += [layer, nn.ReLU()]
    net = nn.Sequential(*layers[:-1])
    net.load_state_dict(state)
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    folder = parser.parse_args().folder
    for name, convolutions in CONVOLUTIONS.items():
        data, eps, mean, std = (
            ("cifar", 24 / 255, CIFAR_MEAN, CIFAR_STD) if convolutions else ("mnist", 1.0, 0, 1)
        )
        x, labels = (
            torch.from_numpy(np.load(folder / f"datasets/sdp/{data}/{part}_sdp.npy")) for part in "Xy"
        )
        x, started = x.permute(0, 3, 1, 2), time.process_time()
        model = certifiable(network(folder / f"models/{name}.pth", convolutions), x.shape[1:], mean, std)
        figures = {"network": name, "eps": eps, "lipschitz": model.lipschitz_constant()}
        for path in ("fast", "exact"):
            label, _, certified = model.certify(x, eps, exact=path == "exact")
            figures[f"vra_{path}"] = float(((label == labels) & certified).double().mean())
        print(json.dumps(figures | {"cpu_seconds": round(time.process_time() - started, 1)}), flush=True)


if __name__ == "__main__":
    main()
