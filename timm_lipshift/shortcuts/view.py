"""Choose what runs in place of each frozen layer."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from ..bounds.arithmetic import flushes_subnormals
from ..errors import CertificationError
from ..layers import InputFilter
from ..layers.blocks import Block
from ..proof import Size
from ..proof.cache import Frozen, refusal
from ..proof.certifier import PIXELS_PER_CHUNK
from ..proof.view import View, converted_copy
from .narrow import looks_narrow, narrowed
from .narrow_layers import Channels, Widen
from .prepared import overwrite_where_safe, prepared

_StandIn = tuple[nn.Module, Channels | None]
"""What computes a layer, and the channels that it gives if those are not all."""


class FastView(View):
    """A view that takes every short cut that its weights allow."""

    @cached_property
    def is_narrow(self) -> bool:
        parts = [part for _, part in self.parts]
        return all(part.built_in for part in parts) and any(looks_narrow(part.module) for part in parts)

    def runnable(self, size: Size, float64_on: torch.device | None) -> list[tuple[nn.Module, Size]]:
        device, layers, sizes = float64_on or self.like().device, [], [size]
        for bound, (layer, channels) in zip(
            self.layer_bounds(size), self._stand_ins(float64_on), strict=True
        ):
            layers.append(prepared(layer, sizes[-1], device))
            sizes.append((len(channels.held), *bound.output_size[1:]) if channels else bound.output_size)
        overwrite_where_safe(layers)
        return list(zip(layers, sizes[1:], strict=True))

    def narrow_trunk(self) -> nn.Module | None:
        """Give what computes the features from the channels in use alone, if the weights call for that."""

        def build() -> nn.Module:
            *trunk, _ = self._stand_ins(None)
            channels = trunk[-1][1] if trunk else None
            return _InChunks(*(layer for layer, _ in trunk), Widen(channels) if channels else nn.Identity())

        return self.once("narrow trunk", build) if self.is_narrow else None

    def _stand_ins(self, float64_on: torch.device | None) -> list[_StandIn]:
        def build() -> list[_StandIn]:
            dtype, device = (
                (torch.float64, float64_on) if float64_on else (self.like().dtype, self.like().device)
            )
            found: list[_StandIn] = []
            channels = None
            for name, part in self.parts:
                try:
                    narrow = narrowed(part.module, channels) if self.is_narrow else None
                except CertificationError as error:
                    raise refusal(name, part.module, error) from None
                if narrow:
                    layer, channels = narrow[0].to(dtype).to(device), narrow[1]
                else:
                    layer = _without_inactive_weights(part) or converted_copy(name, part, float64_on)
                    if channels:
                        layer, channels = nn.Sequential(Widen(channels).to(device), layer), None
                found.append((layer, channels))
            return found

        return self.once(("stand-ins", float64_on), build)


def narrow_trunk(model: nn.Module, x: Tensor, frozen_view: Callable[[], FastView]) -> nn.Module | None:
    """Give a frozen trunk of only the channels in use, where nobody could tell the difference on `x`."""
    plain = x.is_cpu and x.ndim == 4 and x.dtype in (torch.float32, torch.float64)
    if not plain or torch.is_autocast_enabled("cpu") or flushes_subnormals():
        return None
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
        return None
    stages = model.get_submodule("stages").children()
    if not any(looks_narrow(layer) for stage in stages for layer in stage.children()):
        return None
    if any(part.training or part._backward_hooks or part._backward_pre_hooks for part in model.modules()):
        return None
    try:
        view = frozen_view()
        return view.narrow_trunk() if view.dtypes == {x.dtype} and view.weights[0].is_cpu else None
    except CertificationError:  # such as for a hook, which is to see the layers themselves
        return None


class _InChunks(nn.Sequential):
    """A few images at a time stay in the cache."""

    def forward(self, x: Tensor) -> Tensor:
        count = max(1, PIXELS_PER_CHUNK // max(1, x.shape[2] * x.shape[3]))
        return torch.cat(list(map(super().forward, x.split(count))))


def _without_inactive_weights(part: Frozen) -> nn.Module | None:
    layer = part.module if part.built_in else None
    if isinstance(layer, Block) and layer.is_inactive():
        return layer.shift
    return nn.Identity() if isinstance(layer, InputFilter) and not layer.damping.any() else None
