"""Compose layers, and their bounds, in the order that `forward` runs them."""

import math
import time
from collections.abc import Iterator, Sequence

from torch import nn
from tqdm.auto import tqdm

from ..bounds import product_up
from ..errors import CertificationError
from ..proof.cache import FrozenStep, freeze
from ..proof.integrity import IDENTITIES_AT_INFERENCE, audit
from ..proof.limits import require_affordable_size, require_affordable_work
from .base import LayerBound, LipschitzLayer, Size, as_size, proof_of, provable, work_of

Step = tuple[str, LipschitzLayer]

_QUIET_SECONDS = 2


@provable
class LipschitzSequential(nn.Sequential):
    """An `nn.Sequential` of Lipschitz layers, dropout and other such sequences, with a proven bound."""

    def layer_bounds(self, input_size: Sequence[int]) -> list[LayerBound]:
        """Prove each layer, on inputs of (channels, height, width)."""
        audit(self, "")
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


def prove_steps(steps: Sequence[FrozenStep], size: Size) -> list[LayerBound]:
    """Prove the cheap layers first, to learn each size. So what would take too long is refused at once."""
    require_affordable_size(size, "An input")
    sizes, work = [size], 0.0
    for name, frozen in _with_progress(steps):
        own = sizes[-1]
        flops = work_of(frozen, own)
        require_affordable_work(work := work + flops, size)
        sizes.append(own if flops else proof_of(name, frozen, own).output_size)
        require_affordable_size(sizes[-1], f"At '{name}', an output")
    return [proof_of(*step, own) for step, own in zip(_with_progress(steps), sizes[:-1], strict=True)]


def _with_progress(steps: Sequence[FrozenStep]) -> Iterator[FrozenStep]:
    """Even a hidden bar takes a lock that all threads share, so make none until it is due."""
    due = time.monotonic() + _QUIET_SECONDS
    for done, step in enumerate(steps):
        if time.monotonic() > due:
            yield from tqdm(steps[done:], "Proving the bound", len(steps), False, unit="layer", initial=done)
            return
        yield step


def total_bound(bounds: Sequence[LayerBound]) -> float:
    return require_finite(product_up(bound.lipschitz for bound in bounds))


def require_finite(bound: float) -> float:
    if not bound < math.inf:
        raise CertificationError("Cannot certify: the weights are so large that the bound overflows float64")
    return bound
