"""A model as it was at one moment: private copies of its layers, their proofs, and the means to run them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..bounds.allowance import Exact
from ..errors import CertificationError
from ..layers import LayerBound, LipschitzLayer
from ..layers.base import Size
from ..layers.container import Step, prove_steps, require_finite, total_bound
from .cache import Frozen, FrozenStep, copy_of, freeze, private_arithmetic, refusal
from .certifier import Certifier, Proof
from .inference import device_of_pass, require_true_float32
from .integrity import is_built_in
from .narrow import Channels, Narrowed, Widen

Result = TypeVar("Result")

_MOST_RESULTS = 32  # each input size adds some, and they hold weights. The layers keep their proofs


class View:
    """Nothing that happens to the model afterwards, in any thread, reaches this."""

    def __init__(self, parts: list[FrozenStep]) -> None:
        self.parts = parts
        self.built_in = all(part.built_in for _, part in parts)
        self.weights = [tensor for _, part in parts for tensor in part.floating_weights()]
        self.dtypes = {weight.dtype for weight in self.weights}
        self.is_narrow = self.built_in and any(part.module.looks_narrow() for _, part in parts)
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

    def certifier(self, size: Size, exact: Exact = False) -> Certifier:
        def build() -> Certifier:
            proof, layers, sizes = self.proof(size), [], [size]
            device = device_of_pass(exact, self.pixel_type(exact))
            stand_ins = self._layers(exact is not False, device)
            for bound, (layer, channels) in zip(proof.bounds, stand_ins, strict=True):
                if isinstance(layer, LipschitzLayer) and is_built_in(layer):
                    layer = _prepared(layer, sizes[-1], device)
                layers.append(layer)
                sizes.append((len(channels.held), *bound.output_size[1:]) if channels else bound.output_size)
            return Certifier(proof, layers, sizes[1:], exact)

        return self._once(("certifier", size, exact), build)

    def narrow_trunk(self) -> nn.Module | None:
        """Give what computes the features from the channels in use alone, if the weights call for that."""

        def build() -> nn.Module:
            *trunk, _ = self._layers(False, self.reference_weight().device)
            channels = trunk[-1][1] if trunk else None
            widen = Widen(channels) if channels else nn.Identity()
            return nn.Sequential(*(layer for layer, _ in trunk), widen)

        return self._once("narrow trunk", build) if self.is_narrow else None

    def require_true_float32(self, device: torch.device) -> None:
        """What the environment does to precision is settled when the process starts, so try it once."""
        self._once(("float32", device), lambda: require_true_float32(device))

    def head_is_fresh(self) -> bool:
        name, head = self.parts[-1]
        return head.derived(name, "fresh", lambda head: head.is_fresh())

    def pixel_type(self, exact: Exact) -> Tensor:
        """Give a tensor of the type and device to take pixels in: the model's, if `model(x)` is covered."""
        return torch.empty(0, dtype=torch.float64, device="cpu") if exact else self.reference_weight()

    def reference_weight(self) -> Tensor:
        """Give a weight with the type and device that `model(x)` computes in."""
        if self.dtypes not in ({torch.float32}, {torch.float64}):
            raise CertificationError(
                f"Cannot certify a model that computes in {' and '.join(sorted(map(str, self.dtypes)))}: "
                "its rounding could change a label inside the radius. Certify and run model.float()"
            )
        return self.weights[0]

    def _layers(self, in_float64: bool, device: torch.device) -> list[tuple[nn.Module, Channels | None]]:
        """Give what computes each part, and the channels that it gives if those are not all."""

        def build() -> list[tuple[nn.Module, Channels | None]]:
            dtype = torch.float64 if in_float64 else self.reference_weight().dtype
            layers: list[tuple[nn.Module, Channels | None]] = []
            channels = None
            for name, part in self.parts:
                if narrow := self.is_narrow and _narrowed(name, part, channels):
                    layer, channels = narrow[0].to(dtype).to(device), narrow[1]
                else:
                    layer = _wide(name, part, device if in_float64 else None)
                    if channels:
                        layer, channels = nn.Sequential(Widen(channels).to(device), layer), None
                layers.append((layer, channels))
            return layers

        return self._once(("layers", in_float64, device), build)

    def _once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        results = self._results
        if key not in results:
            if len(results) >= _MOST_RESULTS:
                results = self._results = {}
            with private_arithmetic():
                results[key] = compute()
        return results[key]


_VIEWS: WeakKeyDictionary[nn.Module, View] = WeakKeyDictionary()


def view_of(model: nn.Module, steps: Sequence[Step]) -> View:
    """Freeze a model's audited steps, the head last. The view is the last one again if no layer changed."""
    parts, view = freeze(steps), _VIEWS.get(model)
    if view is None or view.parts != parts:
        view = View(parts)
        if all(part.can_be_kept for _, part in parts):  # another copy could refer to the model, and pin it
            _VIEWS[model] = view
    return view


def _narrowed(name: str, part: Frozen, channels: Channels | None) -> Narrowed | None:
    try:
        return part.module.narrowed(channels)
    except CertificationError as error:
        raise refusal(name, part.module, error) from None


def _prepared(layer: LipschitzLayer, size: Size, device: torch.device) -> nn.Module:
    stand_in = layer.prepared(size)
    return layer if stand_in is layer else stand_in.to(device)


def _wide(name: str, part: Frozen, float64_on: torch.device | None) -> nn.Module:
    if part.built_in and (rest := part.module.at_rest()) is not None:
        return rest
    return _in_float64(name, part, float64_on) if float64_on else part.module


def _in_float64(name: str, part: Frozen, device: torch.device) -> nn.Module:
    def widen(tensor: Tensor) -> Tensor:
        moved = tensor.to(device)  # first: MPS has no float64, and one step for both can leave zeros
        return moved.double() if moved.is_floating_point() else moved

    return part.derived(name, ("float64", device), lambda layer: copy_of(layer, widen, {}))
