"""Train a peer library's network on CIFAR-10 for a set wall time, and print its VRA along the way as JSON.

Each follows its own documentation, shrunk to suit a CPU. Both use schedule-free AdamW, as orthogonium's
recipe does, so their weights are at their best whenever they are read. Their VRA takes the networks to be
1-Lipschitz, as the libraries do; that is not proven for the stored weights.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from functools import partial

import psutil
import schedulefree
import torch
from torch import Tensor, nn

from timm_lipshift.data import Batches, ImageSet, load_splits
from timm_lipshift.proof import DEFAULT_EPS
from timm_lipshift.training.runtime import best_precision, keep_freed_memory

Recipe = tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]


def torchlip_recipe(width: int, temperature: float, offset: float) -> Recipe:
    """The layers of its multi-class tutorial (it documents no CIFAR-10 recipe), with its batch centring."""
    from deel import torchlip

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            torchlip.SpectralConv2d(inputs, outputs, (3, 3), padding="same", bias=False),
            torchlip.BatchCentering(outputs),
            torchlip.GroupSort2(),
            torchlip.ScaledL2NormPool2d((2, 2)),
        ]

    model = torchlip.Sequential(
        *stage(3, width),
        *stage(width, 2 * width),
        nn.Flatten(),
        torchlip.SpectralLinear(2 * width * 64, 4 * width),
        torchlip.GroupSort2(),
        torchlip.FrobeniusLinear(4 * width, 10, disjoint_neurons=True),
    )
    cross_entropy = torchlip.TauCrossEntropyLoss(1 / temperature)
    return model, lambda logits, labels: cross_entropy(logits - offset * torch.eye(10)[labels], labels)


def orthogonium_recipe(width: int, temperature: float, offset: float, staged: bool) -> Recipe:
    """The networks of its CIFAR-10 training script (staged) and notebook (patches), with their loss."""
    from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear
    from orthogonium.losses import LossXent
    from orthogonium.model_factory.classparam import ClassParam
    from orthogonium.model_factory.models_factory import PatchBasedExapandedCNN, StagedCNN

    if staged:
        model = StagedCNN(
            dim_repeats=[(width // 2, 1), (width, 0), (2 * width, 0), (4 * width, 0)],
            dim_nb_dense=(8 * width, 1),
            conv=ClassParam(
                AdaptiveOrthoConv2d, bias=True, padding_mode="circular", kernel_size=3, padding=1
            ),
            lin=ClassParam(OrthoLinear, bias=True),
            norm=None,
        )
    else:
        pool = {"groups": 2 * width, "kernel_size": 8, "stride": 8, "padding": 0, "bias": False}
        model = PatchBasedExapandedCNN(
            img_shape=(3, 32, 32),
            dim=4 * width,
            depth=2,
            kernel_size=3,
            patch_size=4,
            n_classes=10,
            skip=True,
            conv=ClassParam(AdaptiveOrthoConv2d, bias=True, padding="same", padding_mode="zeros"),
            pool=ClassParam(AdaptiveOrthoConv2d, in_channels=4 * width, out_channels=4 * width, **pool),
            lin=ClassParam(OrthoLinear, bias=True),
            norm=None,
        )
    return model, LossXent(10, offset=offset, temperature=temperature)


RECIPES: dict[str, Callable[[int, float, float], Recipe]] = {
    "torchlip": torchlip_recipe,
    "orthogonium-staged": partial(orthogonium_recipe, staged=True),
    "orthogonium-patches": partial(orthogonium_recipe, staged=False),
}


@torch.no_grad()
def measure(model: nn.Module, images: ImageSet) -> dict[str, float]:
    """Certify by the distance between the last layer's rows, which is as tight as our own formula."""
    with nn.utils.parametrize.cached():
        logits = torch.cat([model(pixels / 255 - 0.5) for pixels in images.images.split(250)])
    rows, own = model[-1].weight, images.labels[:, None]  # type: ignore[index]
    slack = logits.gather(1, own) - logits - DEFAULT_EPS * torch.cdist(rows, rows)[images.labels]
    return {
        "clean": float((logits.argmax(1) == images.labels).double().mean()),
        "vra": float((slack.scatter(1, own, 1).amin(1) > 0).double().mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=RECIPES)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--seconds", type=float, nargs="+", default=[600], help="wall times to report at")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--temperature", type=float, default=0.25)
    parser.add_argument("--eps-multiple", type=float, default=4)
    parser.add_argument("--tune", action="store_true", help="measure on a validation split, not the test set")
    args = parser.parse_args()

    keep_freed_memory()
    torch.manual_seed(0)
    splits = load_splits(args.data, validation_fraction=0.1 if args.tune else 0.02)
    batches = Batches(splits.train, batch_size=256, seed=0, flip=True)
    model, loss = RECIPES[args.peer](
        args.width, args.temperature, args.eps_multiple * math.sqrt(2) * DEFAULT_EPS
    )
    # Without a warm-up, the first step outruns torchlip's power iteration, and its weights become NaN.
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), args.lr, weight_decay=0, warmup_steps=30)
    # The clock starts with the process, and stops while measuring.
    started, step = psutil.Process().create_time(), 0
    for seconds in args.seconds:
        model.train()
        optimizer.train()
        while time.time() - started < seconds:
            x, labels = batches.batch(step)
            step += 1
            with torch.autocast("cpu", torch.bfloat16, enabled=best_precision("cpu") == "bf16"):
                logits = model(x - 0.5)
            loss(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        paused = time.time()
        optimizer.eval()
        with torch.no_grad():  # batch statistics and power iterations must catch up with the averaged weights
            for extra in range(10):
                model(batches.batch(extra)[0] - 0.5)
        figures = measure(model.eval(), splits.validation if args.tune else splits.test)
        print(
            json.dumps({"seconds": seconds, "epochs": step / batches.steps_per_epoch, **figures}), flush=True
        )
        started += time.time() - paused


if __name__ == "__main__":
    main()
