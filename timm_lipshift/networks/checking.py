"""Test a user's rule, or a layer's `prove`, before any certificate rests on it."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CertificationError, CheckFailedError, InputError
from ..proof.cache import private_arithmetic
from ..proof.inference import strict_arithmetic
from .attack import steepest_slope
from .calls import ModuleCall, Size
from .graph import Constant
from .recording import record
from .state import private_copy

_NOISES = (0.0, 0.3, 3.0)


class RuleCheck(NamedTuple):
    """A bound that held, with the weights as they are."""

    name: str
    stated: float
    found: float
    """The steepest slope that was found. Far below `stated`, it shows a loose rule or a weak test."""


class _Holder(nn.Module):
    def __init__(self, net: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


def check_rule(target: Callable[[Tensor], Tensor], input_size: Sequence[int]) -> list[RuleCheck]:
    """Test each registered rule, and each layer's `prove`, that a module or a function of one tensor uses.

    Each is tested against its dense Jacobians (on inputs of up to 512 numbers) and an attack, for jumps, for
    mixing images, and for its float32 rounding. That is done with its weights as they are, and moved at
    random, since a rule must follow them. Raises `CheckFailedError` with what is wrong. A pass is no proof.

    Args:
        target: Such as `MyLayer(8)` or `torch.sin`. It is left as it is.
        input_size: The shape of one input, without the batch.
    """
    if isinstance(target, type) or not callable(target):
        raise InputError(
            f"check_rule takes a module, not its class, or a function of a tensor; got {target!r}"
        )
    if not (
        isinstance(input_size, Sequence)
        and input_size
        and all(isinstance(n, Integral) and n > 0 for n in input_size)
    ):
        raise InputError(f"input_size must be the shape of one input, such as (8, 4, 4); got {input_size!r}")
    with private_arithmetic(), strict_arithmetic(torch.device("cpu")):
        graph = record(
            private_copy(_Holder(target)).cpu().float(), torch.zeros(2, *input_size, dtype=torch.float32)
        )
        checks = [
            _checked(
                node.op,
                [graph.constants[item.index] for item in node.args["weights"]],
                graph.nodes[node.inputs[0]].shape[1:],
            )
            for node in graph.nodes
            if isinstance(node.op, ModuleCall)
        ]
    if not checks:
        raise InputError(
            "There is no rule to check. Register one with @register_rule, or mark a LipschitzLayer @provable"
        )
    return checks


def _checked(call: ModuleCall, weights: list[Tensor], size: Size) -> RuleCheck:
    stream, results = torch.Generator().manual_seed(0), []
    # Buffers stay: they hold what training does not move freely, such as a variance.
    places: list[object] = [place for part in call.template.modules() for place in part._parameters.values()]
    parameters = {place.index for place in places if isinstance(place, Constant)}
    for seed, noise in enumerate(_NOISES if parameters else _NOISES[:1]):
        moved = [
            item + noise * (item.abs().mean() + 0.1) * torch.randn(item.shape, generator=stream)
            if item.is_floating_point() and index in parameters
            else item
            for index, item in enumerate(weights)
        ]
        try:
            bound = call.bound(moved, size)
        except CertificationError:
            if noise:  # a rule may refuse weights that it does not cover
                continue
            raise
        try:
            results.append(
                RuleCheck(call.name, bound.lipschitz, steepest_slope(call, moved, size, bound, True, seed))
            )
        except CertificationError as error:
            when = ", once its weights are moved at random" if noise else ""
            raise CheckFailedError(f"The rule for {call.name} is wrong{when}: {error}") from None
    return results[0]
