"""What a layer must offer to take part in a proof."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..bounds import Enclosure
from ..errors import CertificationError
from ..proof import LayerBound, Size
from ..proof.arguments import as_size
from ..proof.cache import freeze
from ..proof.chain import prove_steps
from ..proof.integrity import require_provable

INACTIVE = "at rest"
"""The method for a layer whose weights have no effect. Stored certificates hold these very words."""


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
        require_provable(self, name)
        return prove_steps(freeze([(name, self)]), size)[0]

    def frequency_work(self, size: Size) -> float:
        """Count the operations that proving this layer frequency by frequency takes, if it keeps its size."""
        return 0.0

    def unread_weights(self) -> tuple[Tensor, ...]:
        """List weights whose values cannot affect the output in eval mode. Only built-in layers are asked."""
        return ()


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


def require_parts(module: nn.Module, **parts: type | tuple[type, ...]) -> None:
    """Refuse a fused bound whose formula was derived for other layers than these."""
    for name, kinds in parts.items():
        found = type(getattr(module, name, None))
        if found not in (kinds if isinstance(kinds, tuple) else (kinds,)):
            raise CertificationError(f"its bound does not hold with a {found.__name__} as '{name}'")
