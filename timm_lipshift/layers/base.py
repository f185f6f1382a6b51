"""What a layer must offer to take part in a proof."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase
from ..errors import CertificationError
from ..proof.cache import Frozen, freeze
from ..proof.integrity import audit, register
from ..proof.limits import require_affordable_work
from ..proof.narrow import Channels, Narrowed

Size = tuple[int, ...]
"""One sample's shape: (channels, height, width), or (features,) after pooling."""

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@dataclass(frozen=True)
class LayerBound:
    """One layer's proven l2 Lipschitz bound, at one input size."""

    lipschitz: float
    method: str
    output_size: Size
    rounding: Rounding = field(default=Rounding(), repr=False)
    name: str = ""
    worst_case: WorstCase | None = field(default=None, repr=False)
    """What the exact path needs of a layer that rounds."""


def provable(cls: type[ModuleT]) -> type[ModuleT]:
    """Vouch that a class's `prove` bounds its `forward` in eval mode. Subclasses do not inherit this."""
    register(cls)
    return cls


class LipschitzLayer(nn.Module):
    """A layer with a proven bound. Subclasses define `forward` and `prove`, and are marked `@provable`."""

    input_ranks: Size = (3,)

    def prove(self, size: Size) -> LayerBound:
        """Bound this layer on inputs of (channels, height, width). Callers want `lipschitz_constant`."""
        raise NotImplementedError

    def lipschitz_constant(self, input_size: Sequence[int]) -> float:
        """Give a proven l2 Lipschitz bound, in eval mode, on inputs of (channels, height, width)."""
        return self.proven(type(self).__name__, as_size(input_size)).lipschitz

    def proven(self, name: str, size: Size) -> LayerBound:
        """Give `prove(size)` under the layer's name: audited, and remembered while the layer is unchanged."""
        audit(self, name)
        steps = freeze([(name, self)])
        require_affordable_work(work_of(steps[0][1], size), size)
        return proof_of(*steps[0], size)

    def frequency_work(self, size: Size) -> float:
        """Count the operations that proving this layer frequency by frequency takes, if it keeps its size."""
        return 0.0

    # Short cuts that the weights allow. Only built-in layers are asked for them.

    def unread_weights(self) -> tuple[Tensor, ...]:
        """List weights whose values cannot reach the output in eval mode."""
        return ()

    def at_rest(self) -> nn.Module | None:
        """Give a part without weights that computes all that this layer does, if there is one."""
        return None

    def prepared(self, size: Size) -> nn.Module:
        """Give a stand-in for eval mode at this size, which does once what each pass would repeat."""
        return self

    def looks_narrow(self) -> bool:
        """Guess, from a few weights, whether this layer makes it worth running its model `narrowed`."""
        return False

    def narrowed(self, channels: Channels | None) -> Narrowed | None:
        """Give a float64 stand-in that takes only these channels (all, for None), if there is one."""
        return None


def work_of(frozen: Frozen, size: Size) -> float:
    return frozen.module.frequency_work(size) if frozen.built_in and len(size) == 3 else 0.0


def proof_of(name: str, frozen: Frozen, size: Size) -> LayerBound:
    """Prove a frozen layer, and check what it states as far as that can be done."""

    def prove(layer: LipschitzLayer) -> LayerBound:
        if len(size) not in layer.input_ranks:  # forward would broadcast, and so escape the bound
            raise CertificationError(f"it does not take inputs of size {size}")
        bound = layer.prove(size)
        if bound.lipschitz < 0:
            raise CertificationError(f"its `prove` gives a negative constant, {bound.lipschitz}")
        stated = tuple(bound.output_size)
        if not frozen.built_in and (found := _output_shape(frozen, size)) != (2, *stated):
            raise CertificationError(
                f"its `prove` states an output_size of {stated}, but a batch of 2 leaves it as {found}"
            )
        return replace(bound, output_size=stated)

    return replace(frozen.derived(name, ("bound", size), prove), name=name)


def _output_shape(frozen: Frozen, size: Size) -> Size:
    like = next(iter(frozen.floating_weights()), torch.empty(0))
    try:
        return tuple(frozen.module(like.new_zeros(2, *size)).shape)
    except RuntimeError as error:
        raise CertificationError(f"it fails on inputs of size {size}: {error}") from error


def as_size(size: Sequence[int]) -> Size:
    if not (
        isinstance(size, Sequence)
        and len(size) in (1, 3)
        and all(isinstance(side, Integral) and side > 0 for side in size)
    ):
        raise CertificationError(f"input_size must be (channels, height, width), all positive; got {size!r}")
    return tuple(map(int, size))


def weights(tensor: Tensor, *shape: int) -> Enclosure:
    """Read weights for a proof."""
    require_shape(tensor, *shape)
    return Enclosure.exact(tensor)


def require_shape(tensor: Tensor, *shape: int) -> None:
    """Any other shape could broadcast in `forward` and so escape the bound."""
    if tensor.shape != shape:
        raise CertificationError(
            f"it holds weights of shape {tuple(tensor.shape)} where {shape} fits its input"
        )


def given_channels(channels: Channels | None, width: int) -> Channels:
    if channels and channels.width != width:
        raise CertificationError(f"it takes {width} channels, and gets {channels.width}")
    return channels or Channels.every(width)


def require_parts(module: nn.Module, **parts: type | tuple[type, ...]) -> None:
    """Refuse a fused bound whose formula was derived for other layers than these."""
    for name, kinds in parts.items():
        found = type(getattr(module, name, None))
        if found not in (kinds if isinstance(kinds, tuple) else (kinds,)):
            raise CertificationError(f"its bound does not hold with a {found.__name__} as '{name}'")
