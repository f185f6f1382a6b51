"""Put a graph together, node by node.

Linear operations without weights get no rules of their own. One that copies entries is run on the entries'
numbers, and becomes a selection. One that acts along each axis apart is run on the identity, and becomes a
matrix for each axis. The graph then holds only those, so what is proven is what runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CertificationError
from ..proof.limits import require_affordable_size
from .graph import Constant, Node, Result, call, mapped, named_arguments
from .operations import MIXES, aten


class Builder:
    """Shapes and numbers here are for one image, unless they are said to be a batch's."""

    def __init__(self, x: Tensor, keeps_gradients: bool) -> None:
        self.images, self.dtype, self.device = len(x), x.dtype, x.device
        self.keeps_gradients = keeps_gradients
        self.nodes = [Node(None, {}, (1, *x.shape[1:]))]
        self.constants: list[Tensor] = []
        self.places = [""]

    def add(self, op: Any, args: dict[str, Any], shape: Sequence[int]) -> int:
        require_affordable_size(tuple(shape), "An output")
        self.nodes.append(Node(op, args, tuple(shape), self.places[-1]))
        return len(self.nodes) - 1

    def constant(self, tensor: Tensor, is_number: bool = True) -> Constant:
        """Unless it `is_number`, a tensor of whole numbers keeps its type."""
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise CertificationError("its weights are not a plain dense tensor")
        if not (self.keeps_gradients and tensor.requires_grad):
            dtype = self.dtype if is_number and not tensor.is_floating_point() else tensor.dtype
            tensor = tensor.detach().to(dtype, copy=True)
        self.constants.append(tensor)
        return Constant(len(self.constants) - 1)

    def for_one_image(self, batch: Tensor) -> Tensor:
        """Give the first image's rows of a tensor, which must be the same for all."""
        if not batch.ndim or len(batch) % self.images:
            raise CertificationError(MIXES)
        first, *others = batch.chunk(self.images)
        if not all(map(first.equal, others)):
            raise CertificationError(MIXES)
        return first

    def own_numbers(self, batch: Tensor, size: int) -> Tensor:
        """Take a batch's entries, numbered from 1 with `size` for each image, to one image's. 0 stays 0."""
        first = self.for_one_image(batch.sign() * ((batch - 1) % size + 1))
        owners = torch.arange(self.images, device="cpu")[:, None]
        each = batch.reshape(self.images, -1)
        if ((each > 0) & ((each - 1) // size != owners)).any():
            raise CertificationError(MIXES)
        return first

    def gathered(self, sources: Sequence[int], numbers: Tensor, offset: Tensor | None = None) -> int:
        """Pick entries of some nodes, numbered in turn from 1, or a zero for 0. Then add the offset."""
        flat, parts, start, width = numbers.flatten(), [], 0, 0
        index = torch.zeros_like(flat)
        for source in sources:
            is_own = (flat > start) & (flat <= start + self.nodes[source].size)
            if is_own.any():
                used, places = (flat[is_own] - start - 1).unique(return_inverse=True)
                parts.append(self._selected(self._flat(source), 1, used))
                index[is_own], width = width + places + 1, width + len(used)
            start += self.nodes[source].size
        if not parts:  # it still takes the size of the batch from somewhere
            parts, width = [self._selected(self._flat(sources[0]), 1, index.new_zeros(1))], 1
        node = parts[0] if len(parts) == 1 else self._spelled(aten.cat, (1, width), [*map(Result, parts)], 1)
        if index.all():
            index = index - 1
        else:
            node = self._spelled(aten.pad, (1, width + 1), Result(node), [1, 0])
        node = self.reshaped(self._selected(node, 1, index), numbers.shape)
        if offset is None or not offset.any():
            return node
        row = self.constant(offset.reshape(1, -1).to(self.dtype).to(self.device))
        added = self._spelled(aten.add.Tensor, (1, offset.numel()), Result(self._flat(node)), row)
        return self.reshaped(added, numbers.shape)

    def numbered_run(self, op: Any, args: dict[str, Any], inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Run an operation that copies entries, and give the numbers and offset for `gathered`."""
        sizes = [x.numel() // self.images for x in inputs]
        table = torch.arange(1, self.images * sum(sizes) + 1, device="cpu").view(self.images, -1).double()
        numbers = {
            id(x): part.reshape(x.shape) for x, part in zip(inputs, table.split(sizes, 1), strict=True)
        }

        def run(factor: int) -> Tensor:
            def fill(item: Any) -> Any:
                if id(item) in numbers or not isinstance(item, Tensor):
                    return numbers[id(item)] * factor if id(item) in numbers else item
                return item.detach().cpu().to(torch.float64 if item.is_floating_point() else None)

            return call(op, mapped(args, fill))

        if not (offset := run(0)).isfinite().all():
            raise CertificationError("it writes NaN or infinite values")
        return self.own_numbers((run(1) - offset).long(), sum(sizes)), self.for_one_image(offset)

    def separable(self, op: Any, args: dict[str, Any], node: int) -> int:
        """Apply a resize, or a running sum, as one matrix along each axis."""
        shape = self.nodes[node].shape
        if "dim" in args and not args["dim"] % len(shape):
            raise CertificationError(MIXES)
        for dim in [args["dim"] % len(shape)] if "dim" in args else range(2, len(shape)):
            require_affordable_size((shape[dim], shape[dim]), "A matrix")
            identity = torch.eye(shape[dim], dtype=self.dtype, device=self.device)
            matrix = (
                call(op, args | {"self": identity, "dim": 1})
                if "dim" in args
                else _resized(op, args, identity, dim - 2)
            )
            node = self._along(node, dim, matrix)
        return node

    def reshaped(self, node: int, shape: Sequence[int]) -> int:
        if self.nodes[node].shape == tuple(shape):
            return node
        return self._spelled(aten.reshape, shape, Result(node), [-1, *shape[1:]])

    def _along(self, node: int, dim: int, matrix: Tensor) -> int:
        """Multiply one axis by an [inputs, outputs] matrix."""
        if ((matrix == 1).sum(0) == 1).all() and matrix.count_nonzero() == matrix.shape[1]:
            return self._selected(node, dim, matrix.argmax(0).cpu())
        *others, side = self.nodes[turned := self._to_last(node, dim)].shape
        rows = self.reshaped(turned, (self.nodes[turned].size // side, side))
        product = self._spelled(
            aten.mm, (self.nodes[rows].shape[0], matrix.shape[1]), Result(rows), self.constant(matrix)
        )
        return self._to_last(self.reshaped(product, (*others, matrix.shape[1])), dim)

    def _to_last(self, node: int, dim: int) -> int:
        """Swap an axis with the last."""
        shape = list(self.nodes[node].shape)
        if dim == len(shape) - 1:
            return node
        shape[dim], shape[-1] = shape[-1], shape[dim]
        return self._spelled(aten.transpose.int, shape, Result(node), dim, -1)

    def _selected(self, node: int, dim: int, index: Tensor) -> int:
        shape = list(self.nodes[node].shape)
        if index.equal(torch.arange(shape[dim], device="cpu")):
            return node
        shape[dim] = len(index)
        return self._spelled(
            aten.index_select, shape, Result(node), dim, self.constant(index.to(self.device), False)
        )

    def _flat(self, node: int) -> int:
        return self.reshaped(node, (1, self.nodes[node].size))

    def _spelled(self, op: Any, shape: Sequence[int], *values: Any) -> int:
        op = getattr(op, "default", op)
        return self.add(op, named_arguments(op, values, {}), shape)


def _resized(op: Any, args: dict[str, Any], identity: Tensor, axis: int) -> Tensor:
    """Resize along one axis alone. The others keep two pixels, since PyTorch's antialiasing errs on one."""
    scales = [name for name in args if name.startswith("scales")]
    others = dict.fromkeys(scales[:axis] + scales[axis + 1 :])
    size = [side if index == axis else 2 for index, side in enumerate(args["output_size"])]
    probe = identity.expand(1, *[2] * len(others), -1, -1).movedim((-2, -1), (1, 2 + axis)).contiguous()
    resized = call(op, args | others | {"self": probe, "output_size": size})
    return resized[0].movedim(1 + axis, 1).reshape(len(identity), size[axis], -1)[..., 0].contiguous()
