"""Compose layers, and their bounds, in the order that `forward` runs them."""

from collections.abc import Iterator, Sequence

from torch import nn
from tqdm.auto import tqdm

from ..bounds import product_up
from ..errors import CertificationError
from .audit import IDENTITIES_AT_INFERENCE, audit
from .base import LayerBound, LipschitzLayer, Size, as_size, provable

Step = tuple[str, LipschitzLayer]


@provable
class LipschitzSequential(nn.Sequential):
    """An `nn.Sequential` of Lipschitz layers, dropout and other such sequences, with a proven bound."""

    def layer_bounds(self, input_size: Sequence[int]) -> list[LayerBound]:
        """Prove each layer, on inputs of (channels, height, width)."""
        audit(self, "")
        return prove_steps(list(steps_of(self, "")), as_size(input_size))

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


def prove_steps(steps: Sequence[Step], size: Size) -> list[LayerBound]:
    bounds = []
    for name, layer in tqdm(steps, desc="Proving the bound", unit="layer", delay=2, leave=False):
        bounds.append(layer.proven(name, size))
        size = bounds[-1].output_size
    return bounds


def total_bound(bounds: Sequence[LayerBound]) -> float:
    total = product_up(bound.lipschitz for bound in bounds)
    if not total < float("inf"):
        raise CertificationError("Cannot certify: the weights are so large that the bound overflows float64")
    return total
