"""Turn timm's `act_layer`, a name or a class, into a layer with a proven bound."""

from collections.abc import Callable
from functools import partial

import torch
from timm.layers import get_act_layer
from torch import nn

from ..errors import InputError
from ..layers import Activation, LipschitzLayer, MaxMin, PartialAbs
from ..layers.activation import ORDINARY

Factory = Callable[[], nn.Module]

ACTIVATIONS: dict[str, Factory] = {"abs": PartialAbs, "maxmin": MaxMin}
ACTIVATIONS |= {name: partial(Activation, name) for name in ORDINARY}


def resolve_activation(act_layer: str | Factory) -> tuple[str, Factory]:
    """Give the activation's name in a model's shape, and what builds it. Only a user's layer is not ours."""
    if isinstance(act_layer, str) and act_layer in ACTIVATIONS:
        return act_layer, ACTIVATIONS[act_layer]
    try:
        factory = get_act_layer(act_layer)
        layer = factory()
    except (KeyError, TypeError):
        layer = None
    for name, known in ACTIVATIONS.items():
        if _is_same(layer, known()):
            return name, known
    if isinstance(layer, LipschitzLayer):
        return f"{type(layer).__module__}.{layer!r}", factory
    raise InputError(
        f"act_layer must be one of {', '.join(ACTIVATIONS)}, PyTorch's class for one with its default "
        f"settings, or the class of a LipschitzLayer; got {act_layer!r}. Only the first two can be exported"
    )


def _is_same(layer: object, known: nn.Module) -> bool:
    """PyTorch and timm each have several classes and settings for one function, so compare the functions."""
    if isinstance(layer, LipschitzLayer) or not isinstance(known, Activation):
        return type(layer) is type(known) and repr(layer) == repr(known)
    is_stock = type(layer).__module__.startswith(("torch.nn.modules.activation", "timm.layers.activations"))
    if not (is_stock and isinstance(layer, nn.Module)) or layer.state_dict():
        return False
    x = torch.linspace(-30, 30, 241, dtype=torch.float64, device="cpu").exp2()
    x = torch.cat([x, -x])[None, :, None, None]
    return torch.allclose(layer(x.clone()), known(x), rtol=1e-12, atol=1e-12)
