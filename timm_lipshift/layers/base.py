"""What a layer must offer to take part in a proof."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TypeVar

from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase
from ..errors import CertificationError
from .audit import register
from .cache import remembered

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
        if len(size) not in self.input_ranks:  # forward would broadcast, and so escape the bound
            raise CertificationError(
                f"Cannot certify '{name}' ({type(self).__name__}) on inputs of size {size}"
            )
        return replace(remembered(self, name, size, self.prove), name=name)


def as_size(size: Sequence[int]) -> Size:
    if not (
        isinstance(size, Sequence)
        and len(size) in (1, 3)
        and all(isinstance(side, Integral) and side > 0 for side in size)
    ):
        raise CertificationError(f"input_size must be (channels, height, width), all positive; got {size!r}")
    return tuple(map(int, size))


def weights(tensor: Tensor, *shape: int) -> Enclosure:
    """Read weights for a proof. Any other shape could broadcast in `forward` and so escape the bound."""
    if tensor.shape != shape:
        raise CertificationError(
            f"it holds weights of shape {tuple(tensor.shape)} where {shape} fits its input"
        )
    return Enclosure.exact(tensor)


def require_parts(module: nn.Module, **parts: type | tuple[type, ...]) -> None:
    """Refuse a fused bound whose formula was derived for other layers than these."""
    for name, kinds in parts.items():
        found = type(getattr(module, name, None))
        if found not in (kinds if isinstance(kinds, tuple) else (kinds,)):
            raise CertificationError(f"its bound does not hold with a {found.__name__} as '{name}'")
