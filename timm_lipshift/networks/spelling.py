"""Spell some calls otherwise before PyTorch takes them apart, so that the batch stays the first dimension."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import AvgPool, CenterNorm, NormalizedHead, NormalizedLinear
from .graph import call, kind_of, leaves, mapped, named_arguments
from .operations import ENTRYWISE, MIXES, aten

_LINEARS = (F.linear, aten.linear.default)
MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default)
_EINSUMS = (torch.einsum, torch.functional.einsum, aten.einsum.default)
_ADDCMULS = (torch.addcmul, Tensor.addcmul, aten.addcmul.default)
_LERPS = (torch.lerp, Tensor.lerp, aten.lerp.Scalar, aten.lerp.Tensor)
_OVER_MEMBERS = (
    *(aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.amin.default),
    *(aten._softmax.default, aten._log_softmax.default),
)


def respelled(func: Any, args: Sequence[Any], kwargs: dict[str, Any], varies: Callable[[Any], bool]) -> Any:
    """Make a call. Products with weights become one matrix on each row, and never a product of batches."""
    if func in _LINEARS and args:
        return func(args[0].contiguous(), *args[1:], **kwargs)
    if func in _ADDCMULS and len(args) == 3 and kwargs.keys() <= {"value"}:
        return torch.add(args[0], args[1] * args[2], alpha=kwargs.get("value", 1))
    if func in _LERPS and len(args) == 3 and not kwargs:
        return args[0] * (1 - args[2]) + args[1] * args[2]
    operands = [item for item in leaves(args) if isinstance(item, Tensor)]
    if (
        len(operands) == 2
        and sum(map(varies, operands)) == 1
        and all(value is None for value in kwargs.values())
    ):
        x, weight = operands if (is_first := varies(operands[0])) else operands[::-1]
        if func in MATMULS and weight.ndim <= 2 and (is_first or x.ndim > 2):
            rows = x if is_first else x.mT
            matrix = weight[:, None] if weight.ndim == 1 else weight if is_first else weight.T
            product = rows.contiguous() @ matrix
            return product.squeeze(-1) if weight.ndim == 1 else product if is_first else product.mT
        if func in _EINSUMS and isinstance(args[0], str) and "->" in args[0]:
            given, wanted = args[0].replace(" ", "").split("->")
            own, other = given.split(",")[:: 1 if is_first else -1]
            if (contracted := _contracted(x, own, weight, other, wanted)) is not None:
                return contracted
    return func(*args, **kwargs)


def _contracted(x: Tensor, own: str, weight: Tensor, other: str, wanted: str) -> Tensor | None:
    """Give an einsum in which each letter is either summed over both operands, or kept from one."""
    spare = "".join(sorted(set(string.ascii_letters) - set(own + other)))[
        : x.ndim - len(own.replace("...", ""))
    ]
    own, wanted = own.replace("...", spare), wanted.replace("...", spare)
    summed = [letter for letter in own if letter in other]
    kept = [letter for letter in own + other if letter not in summed]
    is_plain = len({*own}) == x.ndim == len(own) and len({*other}) == weight.ndim == len(other)
    if not (summed and is_plain and sorted(kept) == sorted(wanted)):
        return None
    product = torch.tensordot(x, weight, [[*map(letters.index, summed)] for letters in (own, other)])
    return product.permute([*map(kept.index, wanted)])


def pooled_first(head: NormalizedHead, x: Tensor, pre_logits: bool = False) -> Tensor:
    """Run a head with its CenterNorm as a matrix after the mean, where it fuses with those after it."""
    if not (type(head.norm) is CenterNorm and type(head.pool) is AvgPool):
        return NormalizedHead.forward(head, x, pre_logits)
    x, identity = head.pool(x), torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    matrix, bias = head.norm.linear_part(identity[:, :, None, None]).flatten(1).T, head.norm.bias
    if pre_logits or type(head.fc) is not NormalizedLinear:
        return F.linear(x, matrix, bias) if pre_logits else head.fc(F.linear(x, matrix, bias))
    rows = head.fc.unit_rows()
    return F.linear(x, rows @ matrix, rows @ bias + head.fc.bias)


class Stacked(Tensor):
    """Activations that were stacked along a new first dimension, as an ensemble's are before their mean.

    `by_image` holds them along the second, and each operation is passed on to it.
    """

    by_image: Tensor
    refuse: Callable[[str, str], Exception]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, inner: Tensor, refuse: Callable[[str, str], Exception]) -> Any:
        shape = (inner.shape[1], len(inner), *inner.shape[2:])
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=inner.dtype, device=inner.device)
        self.by_image, self.refuse = inner, refuse
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        named = named_arguments(func, args, kwargs or {})
        stack = next(item for item in leaves(named) if isinstance(item, Stacked))
        rank = stack.ndim

        def turned(item: Any) -> Any:
            if isinstance(item, Stacked):
                return item.by_image
            if not isinstance(item, Tensor) or item.ndim < rank - 1:
                return item
            return item.transpose(0, 1) if item.ndim == rank else item.unsqueeze(1)

        is_flat = all(item.ndim <= rank for item in leaves(named) if isinstance(item, Tensor))
        if func is aten.detach.default or (func in ENTRYWISE and is_flat):
            return Stacked(call(func, mapped(named, turned)), stack.refuse)
        if func not in _OVER_MEMBERS or named["dim"] in (None, []):
            raise stack.refuse(kind_of(func), f"{MIXES}. Stack along dimension 1")
        dims = mapped(named["dim"], lambda dim: {0: 1, 1: 0}.get(dim % rank, dim))
        output = call(func, named | {"self": stack.by_image, "dim": dims})
        return output if output.ndim < rank and 1 in dims else Stacked(output, stack.refuse)
