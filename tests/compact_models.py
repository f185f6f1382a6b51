"""Compact networks with weights like trained ones, and the full models that hold them."""

import timm

from timm_lipshift.layers import BatchCenter, InputFilter, PatchConv
from timm_lipshift.layers.conv import orthogonal_
from timm_lipshift.models.compact import CompactLipShiFT
from timm_lipshift.models.placement import placed


def trained_looking(widths, depths, **arguments):
    compact = CompactLipShiFT(widths, depths, num_classes=4, **arguments)
    for layer in compact.modules():
        if isinstance(layer, PatchConv):
            orthogonal_(layer.weight)
        elif isinstance(layer, BatchCenter):
            layer.bias.data.normal_(0, 0.1), layer.running_mean.normal_(0, 0.1)
        elif isinstance(layer, InputFilter):
            layer.damping.uniform_(0, 0.9)
    compact.head.fc.weight.data.normal_(0.3), compact.head.fc.bias.data.normal_(0, 0.01)
    return compact.eval()


def place(compact, **shape):
    arguments = {"in_chans": compact.in_chans, "img_size": compact.img_size, "num_classes": 4}
    arguments["input_filter"] = hasattr(compact.stem, "filter")
    model = timm.create_model("lipshift_t", **shape, **arguments)
    model.load_state_dict(placed(compact, model))
    return model.eval()
