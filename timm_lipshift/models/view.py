"""A model as it was at one moment: private copies of its layers, their proofs, and the means to run them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import CertificationError
from ..layers import LayerBound
from ..layers.base import Size
from ..layers.cache import Frozen, FrozenStep, copy_of, freeze, private_arithmetic
from ..layers.container import Step, prove_steps, require_finite, total_bound
from .certifier import Certifier, Proof

Result = TypeVar("Result")


class View:
    """Nothing that happens to the model afterwards, in any thread, reaches this."""

    def __init__(self, parts: list[FrozenStep]) -> None:
        self.parts = parts
        self.built_in = all(part.built_in for _, part in parts)
        self.weights = [tensor for _, part in parts for tensor in part.floating_weights()]
        self.dtypes = {weight.dtype for weight in self.weights}
        self._results: dict[Hashable, Any] = {}

    def layer_bounds(self, size: Size) -> list[LayerBound]:
        return list(self._once(("bounds", size), lambda: prove_steps(self.parts, size)))

    def proof(self, size: Size) -> Proof:
        bounds, (name, head) = self.layer_bounds(size), self.parts[-1]
        features = bounds[-2].output_size if len(bounds) > 1 else size
        margins = head.derived(name, ("margins", features), lambda head: head.prove_margins(features))
        trunk = total_bound(bounds[:-1])
        require_finite(trunk * margins.largest)
        return Proof(size, bounds, trunk, margins)

    def certifier(self, size: Size, exact: bool = False) -> Certifier:
        def build() -> Certifier:
            proof = self.proof(size)
            layers = [_in_float64(name, part) if exact else part.module for name, part in self.parts]
            return Certifier(proof, layers, [bound.output_size for bound in proof.bounds], exact)

        return self._once(("certifier", size, exact), build)

    def head_is_fresh(self) -> bool:
        name, head = self.parts[-1]
        return head.derived(name, "fresh", lambda head: head.is_fresh())

    def reference_weight(self) -> Tensor:
        """Give a weight with the type and device that the fast path computes in."""
        if self.dtypes not in ({torch.float32}, {torch.float64}):
            raise CertificationError(
                f"Cannot certify a model that computes in {' and '.join(sorted(map(str, self.dtypes)))}: "
                "its rounding could change a label inside the radius. Certify and run model.float()"
            )
        return self.weights[0]

    def _once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            with private_arithmetic():
                self._results[key] = compute()
        return self._results[key]


_VIEWS: WeakKeyDictionary[nn.Module, View] = WeakKeyDictionary()


def view_of(model: nn.Module, steps: Sequence[Step]) -> View:
    """Freeze a model's audited steps, the head last. The view is the last one again if no layer changed."""
    parts, view = freeze(steps), _VIEWS.get(model)
    if view is None or view.parts != parts:
        view = View(parts)
        if all(part.can_be_kept for _, part in parts):  # another copy could refer to the model, and pin it
            _VIEWS[model] = view
    return view


def _in_float64(name: str, part: Frozen) -> nn.Module:
    def widen(tensor: Tensor) -> Tensor:
        moved = tensor.cpu()  # first: MPS has no float64, and one step for both can leave zeros
        return moved.double() if moved.is_floating_point() else moved

    return part.derived(name, "float64", lambda layer: copy_of(layer, widen, {}))
