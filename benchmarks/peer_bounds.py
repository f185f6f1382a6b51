"""Prove the layers of four libraries, which their authors take to be 1-Lipschitz, and print each as JSON.

SLL and COMPARED are checkouts of github.com/araujoalexandre/Lipschitz-SLL-Networks and
github.com/berndprach/1LipschitzLayersCompared. It also needs
`pip install deel-torchlip==1.0.5 orthogonium==0.0.4 einops schedulefree`.

Each layer or network first takes ten steps of Adam on random images. `found` is the largest norm among its
dense Jacobians at four random inputs, so the true constant lies between that and `proven`.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from peers import RECIPES
from torch import nn
from torch.autograd.functional import jacobian

from timm_lipshift import CertificationError, certifiable

Makers = dict[str, Callable[[], nn.Module]]
CHANNELS, SIDE, FEATURES = 8, 6, 8 * 6 * 6


def dense(make: Callable[..., nn.Module], *sizes: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(nn.Flatten(), make(*sizes))


def sll_layers() -> Makers:
    layers, model = import_module("core.models.layers"), import_module("core.models.model")
    shape = SimpleNamespace(
        n_conv=4, n_dense=2, w=8, conv_inner_dim=16, dense_inner_dim=64, dataset="cifar10"
    )

    def network() -> nn.Module:
        """Without its last layer, whose rows have length 1 and whose norm is left free."""
        return model.LipschitzNetwork(shape, 10).model[:-1]

    return {
        "SDPBasedLipschitzConvLayer": partial(layers.SDPBasedLipschitzConvLayer, CHANNELS, 16),
        "SDPBasedLipschitzLinearLayer": dense(layers.SDPBasedLipschitzLinearLayer, FEATURES, 64),
        "PaddingChannels zero": partial(layers.PaddingChannels, 16, CHANNELS, "zero"),
        "PaddingChannels clone": partial(layers.PaddingChannels, 16, CHANNELS, "clone"),
        "PoolingLinear": dense(layers.PoolingLinear, FEATURES, 12),
        "network": network,
    }


def compared_layers() -> Makers:
    layers, models = import_module("models.layers"), import_module("models")
    names = ("AOLConv2d", "BCOP", "SLLConv2d", "CPLConv2d", "SOC", "CayleyConv", "LOT", "SandwichConv", "ECO")
    shape = {"base_width": 4, "nrof_blocks": 3, "nrof_layers_per_block": 2, "kernel_size": 3}
    return {
        **{name: partial(getattr(layers, name), CHANNELS, CHANNELS, 3) for name in names},
        **{
            name: dense(getattr(layers, name), FEATURES, 32)
            for name in ("CayleyLinear", "BnBLinear", "SandwichFc")
        },
        "MaxMin": layers.MaxMin,
        **{
            f"network of {name}": partial(
                models.SimplifiedConvNet,
                get_conv=getattr(layers, name),
                get_activation=layers.MaxMin,
                **shape,
            )
            for name in ("SLLConv2d", "CPLConv2d")
        },
    }


def torchlip_layers() -> Makers:
    lip = import_module("deel.torchlip")
    return {
        "SpectralConv2d": partial(lip.SpectralConv2d, CHANNELS, CHANNELS, 3, padding="same"),
        "SpectralConv1d": lambda: nn.Sequential(
            nn.Flatten(2), lip.SpectralConv1d(CHANNELS, CHANNELS, 3, padding=1)
        ),
        "SpectralConvTranspose2d": partial(lip.SpectralConvTranspose2d, CHANNELS, CHANNELS, 3, 2, 1),
        "SpectralLinear": dense(lip.SpectralLinear, FEATURES, 32),
        "HouseHolder": partial(lip.HouseHolder, CHANNELS, theta_initializer="normal"),
        "GroupSort2": lip.GroupSort2,
        "FullSort": lip.FullSort,
        "MaxMin": lip.MaxMin,
        "LPReLU": lip.LPReLU,
        "ScaledAvgPool2d": partial(lip.ScaledAvgPool2d, 2),
        "ScaledL2NormPool2d": partial(lip.ScaledL2NormPool2d, 2),
        "InvertibleUpSampling": partial(lip.InvertibleUpSampling, 2),
        "LayerCentering": partial(lip.LayerCentering, CHANNELS),
        "BatchCentering": partial(lip.BatchCentering, CHANNELS),
        "network": lambda: RECIPES["torchlip"](8, 0.25, 0.0)[0],
    }


def orthogonium_layers() -> Makers:
    layers, activations, residual, sll, aol, soc = (
        import_module(f"orthogonium.layers{name}")
        for name in (
            "",
            ".custom_activations",
            ".residual",
            ".conv.SLL.sll_layer",
            ".conv.AOL.aol",
            ".conv.adaptiveSOC",
        )
    )

    def conv(channels: int = CHANNELS) -> nn.Module:
        return layers.AdaptiveOrthoConv2d(channels, channels, 3)

    return {
        "AdaptiveOrthoConv2d": conv,
        "AdaptiveOrthoConvTranspose2d": partial(
            layers.AdaptiveOrthoConvTranspose2d, CHANNELS, CHANNELS, 3, 2
        ),
        "AdaptiveSOCConv2d": partial(soc.AdaptiveSOCConv2d, CHANNELS, CHANNELS, 3),
        "AOLConv2D": partial(aol.AOLConv2D, CHANNELS, CHANNELS, 3, padding=1),
        "OrthoLinear": dense(layers.OrthoLinear, FEATURES, 32),
        "SDPBasedLipschitzResBlock": partial(sll.SDPBasedLipschitzResBlock, CHANNELS, 2),
        "SDPBasedLipschitzDense": dense(sll.SDPBasedLipschitzDense, FEATURES, FEATURES, 64),
        "AOCLipschitzResBlock": partial(sll.AOCLipschitzResBlock, CHANNELS, 2, 3),
        "SLLxAOCLipschitzResBlock": partial(sll.SLLxAOCLipschitzResBlock, CHANNELS, CHANNELS, 2),
        "HouseHolder": partial(layers.HouseHolder, CHANNELS),
        "HouseHolder_Order_2": partial(layers.HouseHolder_Order_2, CHANNELS),
        "SoftHuber": activations.SoftHuber,
        "ConcatResidual": lambda: residual.ConcatResidual(conv(CHANNELS // 2)),
        "L2NormResidual": lambda: residual.L2NormResidual(conv()),
        "AdditiveResidual": lambda: residual.AdditiveResidual(conv()),
        "network staged": lambda: RECIPES["orthogonium-staged"](16, 0.25, 0.0)[0],
        "network patches": lambda: RECIPES["orthogonium-patches"](8, 0.25, 0.0)[0],
    }


def figures_of(net: nn.Module, size: tuple[int, int, int]) -> dict[str, object]:
    if weights := list(net.parameters()):
        optimizer = torch.optim.Adam(weights, 1e-2)
        for _ in range(10):
            output = net(torch.rand(4, *size) - 0.5)
            (output - torch.randn_like(output)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        net.eval()(torch.rand(2, *size))  # some layers work out their weights at this first call
    try:
        model = certifiable(net, size, mean=0.5).frozen()
    except CertificationError as error:
        return {"refused": str(error)}
    figures: dict[str, object] = {"proven": model.lipschitz_constant()}
    if size[0] == CHANNELS:
        wide, points = model.net.double(), torch.rand(4, 1, *size, dtype=torch.float64)
        matrices = (jacobian(wide, x, vectorize=True).reshape(-1, FEATURES) for x in points)
        figures["found"] = max(float(torch.linalg.matrix_norm(matrix, 2)) for matrix in matrices)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="SLL COMPARED", nargs=2)
    parser.add_argument("--only", default="", help="a part of the names to run")
    args = parser.parse_args()
    sys.path += args.folders
    warnings.simplefilter("ignore")
    for library in (sll_layers, compared_layers, torchlip_layers, orthogonium_layers):
        for layer, make in library().items():
            if args.only in (name := f"{library.__name__.removesuffix('_layers')}: {layer}"):
                torch.manual_seed(0)
                started = time.process_time()
                figures = figures_of(make(), (3, 32, 32) if "network" in layer else (CHANNELS, SIDE, SIDE))
                print(
                    json.dumps(
                        {"layer": name, **figures, "cpu_seconds": round(time.process_time() - started, 1)}
                    ),
                    flush=True,
                )


if __name__ == "__main__":
    main()
