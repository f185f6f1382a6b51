"""What each choice in the `lipshiftv2_pico` recipe is worth: short runs, measured on a validation split.

Each argument is one run: config overrides, separated by spaces. `stem=frequency` and `stem=whitening` fix
the first layer instead of training it. The test set is never measured.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from timm_lipshift.training import load_config
from timm_lipshift.training.run import prepare
from timm_lipshift.training.runtime import keep_freed_memory

COMMON = ["epochs=2", "data.validation_fraction=0.1", "runtime.compile=false"]


def frequency_stem(images: Tensor, patch: int) -> Tensor:
    """The orthonormal DCT of each colour's patch."""
    index = torch.arange(patch)
    cosines = F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / patch), dim=1)
    return torch.kron(torch.eye(images.shape[1]), torch.kron(cosines, cosines))


def whitening_stem(images: Tensor, patch: int) -> Tensor:
    """Principal components of patches. To stay within a bound of 1 it can only damp the strong ones."""
    patches = F.unfold(images[:5000] / 255, patch, stride=patch).transpose(0, 1).flatten(1)
    variances, directions = torch.linalg.eigh(patches.cov())
    return (directions * (1 + variances / variances.mean()).rsqrt()).T


STEMS = {"stem=frequency": frequency_stem, "stem=whitening": whitening_stem}


def measure(data: str, choices: list[str]) -> str:
    overrides = [choice for choice in choices if choice not in STEMS]
    config = load_config("lipshiftv2_pico", [f"data.source={data}", *COMMON, *overrides])
    with tempfile.TemporaryDirectory() as output:
        trainer = prepare(config, Path(output))
        for stem in STEMS.keys() & set(choices):
            weight = trainer.model.get_parameter("stages.0.0.conv.weight").requires_grad_(False)
            matrix = STEMS[stem](trainer.plan.splits.train.images, weight.shape[2])
            weight.copy_((weight.flatten(1) @ matrix).view_as(weight))
        trainer.fit()
    last = trainer.progress.history[-1]
    return f"{100 * last['clean']:.1f} | {100 * last['vra']:.1f}"


def main() -> None:
    keep_freed_memory()  # as `lipshift train` does
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("runs", nargs="*", default=[""])
    args = parser.parse_args()
    for run in args.runs:
        print(f"| `{run}` | {measure(args.data, run.split())} |", flush=True)


if __name__ == "__main__":
    main()
