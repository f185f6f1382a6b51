"""Train an architecture of your own, with a layer of your own: `python examples/own_architecture.py`.

For the commands: `LIPSHIFT_IMPORT=examples/own_architecture.py lipshift train --model foldnet --data digits`.
"""

import math

import torch
from timm.models import build_model_with_cfg, register_model
from torch import nn

from timm_lipshift import CertifiedModel, LayerBound, layers
from timm_lipshift.bounds import Rounding, WorstCase
from timm_lipshift.training import load_config, register_estimate, train


@layers.provable
class LeakyFold(layers.LipschitzLayer):
    """Multiply negative values by a slope that is learnt."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(-0.9))

    def forward(self, x):
        return torch.where(x < 0, self.slope * x, x)

    def prove(self, size):
        gain = max(abs(self.slope.item()), 1.0)
        return LayerBound(
            gain, "slope", size, Rounding.of(math.prod(size), gain), worst_case=WorstCase(1, gain)
        )


@register_estimate(LeakyFold)  # only for a layer that has weights and is not affine
def leaky_fold_estimate(layer, size, estimate):
    return layer.slope.abs().clamp_min(1)


def stage(inputs, width, patch):
    return layers.LipschitzSequential(
        layers.PatchConv(inputs, width, patch), layers.BatchCenter(width), LeakyFold()
    )


@layers.provable
class FoldNet(CertifiedModel):
    def __init__(self, in_chans=3, num_classes=10, img_size=32, widths=(32, 64)):
        super().__init__(
            stem=layers.LipschitzSequential(layers.PixelNorm()),
            stages=[stage(in_chans, widths[0], 4), stage(widths[0], widths[1], 2)],
            head=layers.NormalizedHead(widths[1], num_classes, center=False),
            widths=widths,
            first_reduction=4,
            in_chans=in_chans,
            num_classes=num_classes,
            img_size=img_size,
        )


default_cfgs = {
    "foldnet": {"input_size": (3, 32, 32), "mean": (0, 0, 0), "std": (1, 1, 1), "num_classes": 10}
}


@register_model
def foldnet(pretrained=False, **kwargs):
    return build_model_with_cfg(FoldNet, "foldnet", pretrained, **kwargs)


if __name__ == "__main__":
    settings = ["model.name=foldnet", "data.source=digits", "data.flip=false", "batch_size=128", "epochs=5"]
    results = train(load_config("lipshiftv2_pico", settings), "runs/foldnet", resume=True)
    print(f"Correct and certified: {results['vra']:.1%}")
