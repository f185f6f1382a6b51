"""What both families share: timm's model interface, and the certificate."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from timm.models import checkpoint
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ..bounds import Certificate
from ..bounds.arithmetic import flushes_subnormals
from ..errors import CertificationError, InputError
from ..layers import LayerBound, LipschitzLayer, LipschitzSequential, NormalizedHead, fused
from ..layers.base import Size, as_size
from ..layers.container import Step, steps_of, total_bound
from ..proof.certifier import PIXELS_PER_CHUNK
from ..proof.inference import device_of_pass, strict_arithmetic, without_cudnn
from ..proof.integrity import audit
from ..proof.limits import MOST_NUMBERS, require_within
from ..proof.view import View, view_of
from .pixels import as_pixels

DEFAULT_EPS = 36 / 255

# The proof walks the stem, the stages and the head in turn, as these do.
_PROVEN_METHODS = (
    "forward",
    "forward_features",
    "_features_on_gpu",
    "_wide_features",
    "forward_head",
    "trunk_steps",
)


class CertifiedModel(nn.Module):
    """A stem, stages and a normalised head, all with proven bounds. It takes pixels in [0, 1]."""

    shape_arguments: tuple[str, ...] = ()
    # The measured values that pixels of 0 and 1 stand for. Files are scaled by it; tensors never are.
    value_range: tuple[float, float] | None = None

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
            features = self._features_on_gpu(x) if x.is_cuda else self._narrow_features(x)
            if features is not None:
                return features
        return self._wide_features(x)

    def _wide_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            for stage in self.stages:
                x = _checkpointed(stage, x)
            return x
        return self.stages(x)

    @torch.jit.unused
    def _features_on_gpu(self, x: Tensor) -> Tensor | None:
        with without_cudnn(x):
            return self._wide_features(x)

    @torch.jit.unused
    def _narrow_features(self, x: Tensor) -> Tensor | None:
        trunk = self.narrow_trunk(x)
        if trunk is None:
            return None
        count = max(1, PIXELS_PER_CHUNK // max(1, x.shape[2] * x.shape[3]))  # so that it stays in cache
        return torch.cat([trunk(chunk) for chunk in x.split(count)])

    @torch.jit.unused
    def narrow_trunk(self, x: Tensor) -> nn.Module | None:
        """Give a frozen trunk of only the channels in use, where nobody could tell the difference on `x`."""
        plain = x.is_cpu and x.ndim == 4 and x.dtype in (torch.float32, torch.float64)
        if not plain or torch.is_autocast_enabled("cpu") or flushes_subnormals():
            return None
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters()):
            return None
        layers = (layer for stage in self.stages.children() for layer in stage.children())
        if not any(isinstance(layer, LipschitzLayer) and layer.looks_narrow() for layer in layers):
            return None
        if any(part.training or part._backward_hooks or part._backward_pre_hooks for part in self.modules()):
            return None
        try:
            view = self.frozen_view()
            return view.narrow_trunk() if view.dtypes == {x.dtype} and view.weights[0].is_cpu else None
        except CertificationError:  # such as for a hook, which is to see the layers themselves
            return None

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def certify(self, x: Tensor, eps: float = DEFAULT_EPS, exact: bool | None = None) -> Certificate:
        """Predict each image's class, and prove an l2 radius within which the prediction cannot change.

        `x` is NCHW or CHW, of any size: floats in [0, 1], or uint8. Radii are in [0, 1] pixels, and are
        about the model in eval mode. Raises `CertificationError` where a certificate could be false.

        The logits are computed in float64, and the allowance for their rounding is proven. A second, tested
        allowance covers a float32 `model(x)`. `exact=True` leaves the second out, and runs on the CPU.
        `exact=False` computes in float32, with the tested allowance alone, which crafted weights can defeat.
        """
        radius_wanted, view = as_eps(eps), self.frozen_view()
        exact = None if exact is None else bool(exact)
        like = view.pixel_type(exact)
        pixels = as_pixels(x, self.in_chans, like)
        certifier = view.certifier(tuple(pixels.shape[1:]), exact)
        with strict_arithmetic(like.device) as require_unchanged:
            view.require_true_float32(like.device)
            watch = require_unchanged if exact is False else None
            label, radius = certifier(pixels.to(device_of_pass(exact, like)), watch)
        if pixels.shape[2:] != self.img_size:
            warnings.warn(
                f"These images are {pixels.shape[2]}x{pixels.shape[3]}, and the model is made for "
                f"{self.img_size[0]}x{self.img_size[1]}: the certificates are true, but fewer labels may be "
                "right. Resize with timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
                stacklevel=2,
            )
        if view.head_is_fresh():
            warnings.warn(
                "This model's head is untrained: its certificates are true, and its labels mean nothing. "
                "Train it, or load it with pretrained=True and its own num_classes",
                stacklevel=2,
            )
        device = "cpu" if x.device.type == "mps" else x.device  # it has no float64
        return Certificate(label.to(device), radius.to(device), (radius > radius_wanted).to(device))

    def lipschitz_constant(self, input_size: int | Sequence[int] | None = None) -> float:
        """Give a proven l2 Lipschitz bound from [0, 1] pixels to logits.

        `input_size` is a side, (height, width) or (channels, height, width); the model's own by default.
        """
        return total_bound(self.layer_bounds(input_size))

    def margin_lipschitz(
        self, input_size: int | Sequence[int] | None = None, classes: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """Give proven Lipschitz bounds on each `z_i - z_j`: float64 [K, K]. Radii rest on these.

        With N `classes`, such as a batch's labels, only their rows are computed: [N, K].
        """
        proof = self.frozen_view().proof(self._size(input_size))
        count = len(proof.margins.distances)
        rows = as_classes(classes, count)
        require_within(len(rows) * count, MOST_NUMBERS, "Ask for fewer `classes`. Too many bounds")
        table = torch.empty(len(rows), count, dtype=torch.float64, device="cpu")
        for part, chosen in zip(table.split(256), rows.split(256), strict=True):
            part.copy_(proof.through_trunk(proof.margins.rows(chosen)))
        return table.scatter_(1, rows[:, None], 0.0)

    def layer_bounds(self, input_size: int | Sequence[int] | None = None) -> list[LayerBound]:
        """Give each layer's proven bound, in order, the head last. Their product is `lipschitz_constant`."""
        return self.frozen_view().layer_bounds(self._size(input_size))

    def frozen_view(self) -> View:
        """Audit the model, and give private copies of its layers as they are now. All proofs are of these."""
        head, steps = self.head, self.trunk_steps()
        for name in _PROVEN_METHODS:
            if getattr(type(self), name) is not getattr(CertifiedModel, name):
                raise CertificationError(
                    f"Cannot certify 'model' ({type(self).__name__}): it overrides '{name}', and the proof "
                    "covers only its stem, stages and head. Make the change a layer in one of those"
                )
        return view_of(self, [*steps, ("head", head)])

    def trunk_steps(self) -> list[Step]:
        """List the named layers that run before the head, after checking that nothing else does."""
        audit(self, "")
        if type(self.head) is not NormalizedHead:
            raise CertificationError(
                f"Cannot certify 'head' ({type(self.head).__name__}): not a NormalizedHead"
            )
        return [*steps_of(self.stem, "stem"), *steps_of(self.stages, "stages")]

    def _size(self, input_size: int | Sequence[int] | None) -> Size:
        sides = self.img_size if input_size is None else input_size
        sides = tuple(sides) if isinstance(sides, Sequence) else (sides, sides)
        size = as_size(sides if len(sides) == 3 else (self.in_chans, *sides))
        if len(size) != 3 or size[0] != self.in_chans:
            raise CertificationError(f"The model takes images of {self.in_chans} channel(s), not size {size}")
        return size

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


def as_classes(classes: Tensor | Sequence[int] | None, count: int) -> Tensor:
    if classes is None:
        return torch.arange(count, device="cpu")
    rows = torch.as_tensor(classes, device="cpu")
    whole = not (rows.is_floating_point() or rows.dtype == torch.bool) or not rows.numel()
    if not (rows.ndim == 1 and whole and ((rows.long() >= 0) & (rows.long() < count)).all()):
        raise CertificationError(f"classes must be a list of whole numbers from 0 to {count - 1}")
    return rows.long()


def as_eps(eps: object) -> float:
    if isinstance(eps, Tensor) and eps.numel() == 1:
        eps = eps.item()
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise CertificationError(f"eps must be a finite number, zero or more, such as 36 / 255; got {eps!r}")
    return float(eps)
