"""Train the paper's family through its compact form: its shape, and its start from placed weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..layers import BatchCenter
from ..models import CertifiedModel, LipShiFT
from ..models.compact import CompactLipShiFT
from ..models.placement import check_fits, room_in
from .config import ModelConfig

_WIDTHS, _DEPTHS = (48, 128, 256, 448), (2, 2, 6, 2)
_DENSE_ONLY = ("drop_rate", "drop_path_rate", "branch_scale", "conv_scale")


def compact_for(dense: CertifiedModel, config: ModelConfig, trained: dict[str, Any]) -> CompactLipShiFT:
    """Build a compact network that fits `dense`. A `trained` shape comes before the config's."""
    if not isinstance(dense, LipShiFT):
        raise InputError(
            f"Only the paper's family has a compact form, not {config.name}; set model.form=dense"
        )
    for key in (key for key in _DENSE_ONLY if getattr(config, key)):
        raise InputError(
            f"model.{key} does not apply to the compact form; set it to null, or model.form=dense"
        )
    shape = {}
    for key, default, most in zip(("widths", "depths"), (_WIDTHS, _DEPTHS), room_in(dense), strict=True):
        given = getattr(config, f"compact_{key}")
        if given and trained and given != trained[key]:
            raise InputError(
                f"model.compact_{key} is {given}, but {config.name} was trained with {trained[key]}; "
                f"set model.compact_{key}=null"
            )
        shape[key] = trained.get(key) or given or _at_most(default, most)
    compact = CompactLipShiFT(
        **shape, in_chans=dense.in_chans, num_classes=dense.num_classes, img_size=dense.img_size
    )
    check_fits(compact, dense)
    return compact


@torch.no_grad()
def separate_means_from_biases(compact: CertifiedModel, pixels: Tensor) -> None:
    """Placing added each running mean into its bias. Take these images' out again, keeping the function."""

    def separate(layer: Any, inputs: tuple[Tensor]) -> None:
        mean = inputs[0].mean((0, 2, 3))
        layer.bias += mean - layer.running_mean
        layer.running_mean.copy_(mean)

    layers = [layer for layer in compact.modules() if isinstance(layer, BatchCenter)]
    hooks = [layer.register_forward_pre_hook(separate) for layer in layers]
    compact.eval()(pixels)
    compact.train()
    for hook in hooks:
        hook.remove()


def _at_most(default: Sequence[int], most: Sequence[int]) -> list[int]:
    return [min(default[min(index, len(default) - 1)], limit) for index, limit in enumerate(most)]
