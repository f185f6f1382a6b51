"""A chain of layers as it was at one moment: private copies, their proofs, and the means to run them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..bounds.allowance import Exact
from ..errors import CertificationError
from .arguments import Size
from .cache import Frozen, FrozenStep, copy_of, freeze, private_arithmetic
from .certifier import Certifier, ChainBounds
from .chain import LayerBound, prove_steps, require_finite, total_bound
from .devices import CPU, device_of_pass, in_float64
from .engine import Chunk, Proof, ProvenPass, Watch

Result = TypeVar("Result")

_MOST_RESULTS = 32  # each input size adds some, and they hold weights. The layers keep their proofs


class View:
    """Frozen layers, the head last. Nothing that any thread does to the model afterwards reaches it."""

    _kept: ClassVar[WeakKeyDictionary[nn.Module, Any]] = WeakKeyDictionary()

    def __init__(self, parts: list[FrozenStep]) -> None:
        self.parts = parts
        self.weights = [tensor for _, part in parts for tensor in part.floating_weights()]
        self.dtypes = {weight.dtype for weight in self.weights}
        self._results: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, model: nn.Module, steps: Sequence[tuple[str, nn.Module]]) -> Self:
        """Freeze a model's audited steps. The view is the last one again if no layer has changed."""
        parts, view = freeze(steps), cls._kept.get(model)
        if type(view) is not cls or view.parts != parts:
            view = cls(parts)
            if all(
                part.can_be_kept for _, part in parts
            ):  # another copy could refer to the model, and pin it
                cls._kept[model] = view
        return view

    def layer_bounds(self, size: Size) -> list[LayerBound]:
        return list(self.once(("layer bounds", size), lambda: prove_steps(self.parts, size)))

    def bounds(self, size: Size) -> ChainBounds:
        layers, (name, head) = self.layer_bounds(size), self.parts[-1]
        features = layers[-2].output_size if len(layers) > 1 else size
        of_head = head.derived(name, ("outputs", features), lambda head: head.prove_outputs(features))
        trunk = total_bound(layers[:-1])
        require_finite(trunk * of_head.largest)
        return ChainBounds(size, layers, trunk, of_head)

    def certifier(self, size: Size, exact: Exact = False) -> Certifier:
        def build() -> Certifier:
            device = CPU if exact else device_of_pass(exact, self.like())
            layers, sizes = zip(*self.runnable(size, None if exact is False else device), strict=True)
            return Certifier(self.bounds(size), layers, sizes, exact)

        return self.once(("certifier", size, exact), build)

    def runnable(self, size: Size, float64_on: torch.device | None) -> list[tuple[nn.Module, Size]]:
        """Give what computes each layer, and its output's size: in float64 on a device, or else as stored."""
        pairs = zip(self.parts, self.layer_bounds(size), strict=True)
        return [(converted_copy(*step, float64_on), bound.output_size) for step, bound in pairs]

    def like(self) -> Tensor:
        """Give a weight with the type and device that `model(x)` computes in."""
        if self.dtypes not in ({torch.float32}, {torch.float64}):
            raise CertificationError(
                f"Cannot certify a model that computes in {' and '.join(sorted(map(str, self.dtypes)))}: "
                "its rounding could change a label inside the radius. Certify and run model.float()"
            )
        return self.weights[0]

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        results = self._results
        if key not in results:
            if len(results) >= _MOST_RESULTS:
                results = self._results = {}
            with private_arithmetic():
                results[key] = compute()
        return results[key]


def converted_copy(name: str, part: Frozen, float64_on: torch.device | None) -> nn.Module:
    if float64_on is None:
        return part.module
    widen = partial(in_float64, device=float64_on)
    return part.derived(name, ("float64", float64_on), lambda layer: copy_of(layer, widen, {}))


class ChainProof(Proof):
    """A view at one input size. The view keeps all that is costly, and works it out when first asked."""

    def __init__(self, view: View, size: Size) -> None:
        self._view, self._size = view, size

    @cached_property
    def _bounds(self) -> ChainBounds:
        return self._view.bounds(self._size)

    def layer_bounds(self) -> list[LayerBound]:
        return self._view.layer_bounds(self._size)

    def class_count(self) -> int:
        return self._bounds.head.class_count()

    def margins(self, classes: Tensor) -> Tensor:
        return self._bounds.through_trunk(self._bounds.head.margins(classes))

    def like(self) -> Tensor:
        return self._view.like()

    def check_float32(self, device: torch.device) -> None:
        self._view.once(("float32", device), partial(super().check_float32, device))

    def chunks(self, pixels: Tensor, exact: Exact, watch: Watch) -> Iterator[Chunk]:
        return self._view.certifier(self._size, exact).chunks(pixels, watch)

    def remarks(self, result: ProvenPass) -> Iterator[str]:
        name, head = self._view.parts[-1]
        if head.derived(name, "fresh", lambda head: head.is_fresh()):
            yield (
                "This model's head is untrained: its certificates are true, and its labels mean nothing. "
                "Train it, or load it with pretrained=True and its own num_classes"
            )
