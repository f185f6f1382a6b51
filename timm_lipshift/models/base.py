"""What both families share: timm's model interface, around a stem, stages and a head."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from timm.models import checkpoint
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ..errors import CertificationError, InputError
from ..layers import LipschitzSequential, NormalizedHead, fused
from ..layers.container import Step, steps_of
from ..proof import Certifiable, Size
from ..proof.inference import without_cudnn
from ..proof.integrity import require_provable, users_layers
from ..proof.view import ChainProof
from ..shortcuts import FastView, narrow_trunk

# The proof walks the stem, the stages and the head in turn, as these do.
_PROVEN_METHODS = (
    "forward",
    "forward_features",
    "_eval_features",
    "_layer_by_layer",
    "forward_head",
    "trunk_steps",
)


class CertifiedModel(Certifiable):
    """A stem, stages and a normalised head, all with proven bounds. It takes pixels in [0, 1]."""

    def __init__(
        self,
        stem: LipschitzSequential,
        stages: Sequence[LipschitzSequential],
        head: NormalizedHead,
        *,
        widths: Sequence[int],
        first_reduction: int,
        in_chans: int,
        num_classes: int,
        img_size: int | Sequence[int],
    ) -> None:
        super().__init__()
        sides = tuple(img_size) if isinstance(img_size, Sequence) else (img_size, img_size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
            raise InputError(f"img_size must be a positive integer or (height, width); got {img_size!r}")
        self.img_size = (int(sides[0]), int(sides[1]))
        self.in_chans = in_chans
        self.num_classes = num_classes
        self.num_features = self.head_hidden_size = widths[-1]
        self.grad_checkpointing = False
        self.feature_info = [
            {"num_chs": width, "reduction": first_reduction * 2**index, "module": f"stages.{index}"}
            for index, width in enumerate(widths)
        ]
        self.stem = stem
        self.stages = LipschitzSequential(*stages)
        self.head = head

    def forward_features(self, x: Tensor) -> Tensor:
        if not self.training and fused.applies(x):
            return self._eval_features(x)
        return self._layer_by_layer(x)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            for stage in self.stages:
                x = _checkpointed(stage, x)
            return x
        return self.stages(x)

    @torch.jit.unused
    def _eval_features(self, x: Tensor) -> Tensor:
        """Round no more than a radius allows for, and leave out the channels that are always zero."""
        if x.is_cuda:
            with without_cudnn(x):
                return self._layer_by_layer(x)
        return (self.narrow_trunk(x) or self._layer_by_layer)(x)

    @torch.jit.unused
    def narrow_trunk(self, x: Tensor) -> nn.Module | None:
        return narrow_trunk(self, x, self.frozen_view)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def _proof(self, size: Size) -> ChainProof:
        return ChainProof(self.frozen_view(), size)

    @property
    def trusted_rules(self) -> tuple[str, ...]:
        return users_layers(self)

    def frozen_view(self) -> FastView:
        """Audit the model, and give private copies of its layers as they are now. All proofs are of these."""
        head, steps = self.head, self.trunk_steps()
        for name in _PROVEN_METHODS:
            if getattr(type(self), name) is not getattr(CertifiedModel, name):
                raise CertificationError(
                    f"Cannot certify 'model' ({type(self).__name__}): it overrides '{name}', and the proof "
                    "covers only its stem, stages and head. Make the change a layer in one of those"
                )
        return FastView.of(self, [*steps, ("head", head)])

    def trunk_steps(self) -> list[Step]:
        """List the named layers that run before the head, after checking that nothing else does."""
        require_provable(self, "")
        if type(self.head) is not NormalizedHead:
            raise CertificationError(
                f"Cannot certify 'head' ({type(self.head).__name__}): not a NormalizedHead"
            )
        return [*steps_of(self.stem, "stem"), *steps_of(self.stages, "stages")]

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"stem": r"^stem", "blocks": r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.(\d+)"}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        like = next(self.parameters())
        self.head.reset(num_classes, global_pool, like.device, like.dtype)
        self.num_classes = num_classes

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Give the outputs of the chosen stages, after the final features unless `intermediates_only`.

        The last norm belongs to the head, so `norm` changes nothing.
        """
        assert output_fmt == "NCHW", "Output shape must be NCHW."
        taken, last = feature_take_indices(len(self.stages), indices)
        intermediates = []
        x = self.stem(x)
        for index, stage in enumerate(self.stages):
            if index <= last or not stop_early:
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    x = _checkpointed(stage, x)
                else:
                    x = stage(x)
                if index in taken:
                    intermediates.append(x)
        if intermediates_only:
            return intermediates
        return x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop the stages after the last one chosen. The head's norm goes with the head or its stage."""
        taken, last = feature_take_indices(len(self.stages), indices)
        if prune_norm or prune_head or last + 1 < len(self.stages):
            self.head.norm = nn.Identity().train(self.training)
        del self.stages[last + 1 :]
        self.num_features = self.head_hidden_size = self.head.in_features = self.feature_info[last]["num_chs"]
        if prune_head:
            self.reset_classifier(0, "")
        return taken


def _checkpointed(stage: nn.Module, x: Tensor) -> Tensor:
    """timm's `checkpoint_seq` would run a repeated block only once, and so part from the proof."""
    for block in stage if isinstance(stage, nn.Sequential) else [stage]:
        x = checkpoint(block, x)
    return x
