"""Compose layers, and their bounds, in the order that `forward` runs them."""

from collections.abc import Iterator, Sequence

from torch import nn

from ..errors import CertificationError
from ..proof import LayerBound, provable
from ..proof.arguments import as_size
from ..proof.cache import freeze
from ..proof.chain import prove_steps, total_bound
from ..proof.integrity import IDENTITIES_AT_INFERENCE, require_provable
from .base import LipschitzLayer

Step = tuple[str, LipschitzLayer]


@provable
class LipschitzSequential(nn.Sequential):
    """An `nn.Sequential` of Lipschitz layers, dropout and other such sequences, with a proven bound."""

    def layer_bounds(self, input_size: Sequence[int]) -> list[LayerBound]:
        """Prove each layer, on inputs of (channels, height, width)."""
        require_provable(self, "")
        return prove_steps(freeze(list(steps_of(self, ""))), as_size(input_size))

    def lipschitz_constant(self, input_size: Sequence[int]) -> float:
        """Give a proven l2 Lipschitz bound, in eval mode, on inputs of (channels, height, width)."""
        return total_bound(self.layer_bounds(input_size))


def steps_of(module: nn.Module, name: str) -> Iterator[Step]:
    """Flatten nested sequences into the layers that run at inference."""
    if type(module) in (nn.Sequential, LipschitzSequential):
        # `named_children` would list a layer that runs twice only once.
        for key, child in module._modules.items():
            yield from steps_of(child, f"{name}.{key}" if name else key)  # type: ignore[arg-type]
    elif isinstance(module, LipschitzLayer):
        yield name, module
    elif type(module) not in IDENTITIES_AT_INFERENCE:
        raise CertificationError(
            f"Cannot certify '{name}' ({type(module).__name__}): it has no known Lipschitz bound here"
        )
