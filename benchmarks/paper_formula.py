"""For the same weights: proven VRA, VRA by the formula in the paper's code, and attacks beside both.

That formula is not an upper bound, and so lives here, where no certificate can reach it. It departs from the
proof in two ways that pull apart: it bounds each part alone, and it multiplies by 1 - p for dropout and
DropPath. The "discounted" figures apply only the second to the proven bound.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_lipshift.audit import autoattack_l2, minimum_norm_l2
from timm_lipshift.audit.figures import share_text
from timm_lipshift.audit.metrics import predict
from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.hub import markdown
from timm_lipshift.layers.blocks import Block, PatchEmbed, PatchMerge
from timm_lipshift.models import CertifiedModel, open_model
from timm_lipshift.proof import DEFAULT_EPS
from timm_lipshift.training import load_config

_ITERATIONS = 100


def paper_constant(model: CertifiedModel) -> float:
    """Multiply each part's own norm, up to the pooled features."""
    x, total = torch.zeros(1, model.in_chans, *model.img_size), _kept(model)
    for _, layer in model.trunk_steps():
        if isinstance(layer, Block):
            convolution = 1 + float(layer.conv.scale.abs().max()) * _power_iteration(layer.conv.weight, x)
            total *= 1 + _gain(layer.norm) * convolution * float(layer.scale.abs().max()) * _kept(layer)
        elif isinstance(layer, PatchEmbed | PatchMerge):
            total *= _gain(layer.norm) * float(torch.linalg.matrix_norm(layer.conv.weight.flatten(1), 2))
        else:
            total *= layer.lipschitz_constant(x.shape[1:])
        x = layer(x)
    return total * _gain(model.head.norm) / math.sqrt(x[0, 0].numel())


def discount(model: CertifiedModel) -> float:
    """Give the factor by which 1 - p would shrink the proven bound."""
    pairs = zip(model.trunk_steps(), model.layer_bounds(), strict=False)
    blocks = [(layer, bound.lipschitz) for (_, layer), bound in pairs if isinstance(layer, Block)]
    return _kept(model) * math.prod((1 + (bound - 1) * _kept(block)) / bound for block, bound in blocks)


def _kept(part: nn.Module) -> float:
    if isinstance(part, Block):
        return 1 - getattr(part.drop_path, "drop_prob", 0)
    return math.prod(1 - module.p for module in part.modules() if isinstance(module, nn.Dropout))


def _gain(norm: Any) -> float:
    return float(norm.weight.abs().max()) * len(norm.weight) / (len(norm.weight) - 1)


def _power_iteration(kernel: Tensor, like: Tensor) -> float:
    x = torch.ones_like(like)
    for _ in range(_ITERATIONS):
        x = F.conv_transpose2d(F.conv2d(x, kernel, padding=1), kernel, padding=1)
        x = x / x.norm()
    return float(F.conv2d(x, kernel, padding=1).norm())


def three_radii(model: CertifiedModel, images: ImageSet) -> tuple[Tensor, list[Tensor]]:
    """Give the labels, and the radii: proven, by the formula, and discounted."""
    (label, proven, _), logits = model.certify(images.images), predict(model, images)
    rows = F.normalize(model.get_parameter("head.fc.weight"))
    rates = paper_constant(model) * torch.cdist(rows, rows)[label]
    claimed = ((logits.amax(1, keepdim=True) - logits) / rates).scatter(1, label[:, None], math.inf).amin(1)
    return label, [proven, claimed, proven / discount(model)]


def compare(run: Path, data: str, attacked: int) -> list[str]:
    trained = load_config(run / "config.yaml").model.arguments()
    rates = {key: trained[key] for key in ("drop_rate", "drop_path_rate") if key in trained}
    model, test = open_model(run, **rates).requires_grad_(False), load_splits(data).test
    label, radii = three_radii(model, test)
    correct = label == test.labels
    cells = [markdown.text(run.name), _shares([correct]), _shares(_certified(correct, radii))]

    sample = test.subset(torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:attacked])
    x, (label, radii) = sample.images / 255, three_radii(model, sample)
    correct = label == sample.labels
    robust, examples = correct.clone(), autoattack_l2(model, x[correct], label[correct], DEFAULT_EPS)
    robust[correct] = model(examples).argmax(1) == label[correct]
    nearest = minimum_norm_l2(model, x, label)
    distance = (nearest - x).flatten(1).norm(dim=1).where(model(nearest).argmax(1) != label, math.inf)
    broken = " / ".join(str(int((distance < radius).sum())) for radius in radii)
    return [*cells, _shares(_certified(correct, radii)), _shares([robust]), broken]


def _certified(correct: Tensor, radii: list[Tensor]) -> list[Tensor]:
    return [correct & (radius > DEFAULT_EPS) for radius in radii]


def _shares(flags: list[Tensor]) -> str:
    return " / ".join(share_text(int(row.sum()) / len(row)).rstrip("%") for row in flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="finished runs of the paper's family")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--attacked", type=int, default=200, help="the size of the sample to attack")
    args = parser.parse_args()
    print("Triples are proven / by the formula / discounted.\n")
    print(markdown.table(["Run", "Clean", "VRA", "Sample's VRA", "Sample's AutoAttack", "Radii broken"]))
    for run in args.runs:
        print(f"| {' | '.join(compare(run, args.data, args.attacked))} |", flush=True)


if __name__ == "__main__":
    main()
