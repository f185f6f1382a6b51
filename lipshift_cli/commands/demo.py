"""Train on handwritten digits, certify the test images, and attack the certificates."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from .train import summary

if TYPE_CHECKING:
    from torch import Tensor

_SHADES = " .:+#@"
_SHOWN_DIGITS = 4


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", metavar="DIR", type=Path, help="default: a new folder under runs/")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="as for `lipshift train`")


def run(args: Namespace) -> int:
    from timm_lipshift.audit import pgd_l2
    from timm_lipshift.audit.figures import radius_text
    from timm_lipshift.hub import load_model
    from timm_lipshift.training import load_config, train
    from timm_lipshift.training.plan import read_splits

    output = args.output or next(path for n in count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    config = load_config("demo", args.overrides)
    results = train(config, output)
    if not results:
        return 0
    model = load_model(output / "model")
    pixels = read_splits(config.data, (model.in_chans, *model.img_size)).test.images / 255
    label, radius, certified = model.certify(pixels, config.eps)

    order = radius.argsort(descending=True)
    shown = [
        int(order[round(rank * (len(order) - 1) / (_SHOWN_DIGITS - 1))]) for rank in range(_SHOWN_DIGITS)
    ]
    columns = [
        [
            *_drawing(pixels[index]),
            f"reads as {int(label[index])}",
            f"radius {radius_text(float(radius[index]))}",
            "certified" if certified[index] else "not certified",
        ]
        for index in shown
    ]
    print("\nTest images, from the most robust to the least:\n")
    for row in zip(*columns, strict=True):
        print("    ".join(cell.ljust(2 * pixels.shape[3]) for cell in row).rstrip())

    attacked = pgd_l2(model, pixels, label, radius)
    broken = int(((model(attacked).argmax(1) != label) & (radius > 0)).sum())
    print(f"\nAn l2 attack inside each image's radius changed {broken} of {len(pixels)} predictions.")
    print(summary(results, output, config.data.skip_corrupt))
    return int(broken > 0)


def _drawing(image: Tensor) -> list[str]:
    levels = (image.mean(0) * (len(_SHADES) - 1)).round().long()
    return ["".join(2 * _SHADES[level] for level in row) for row in levels.tolist()]
