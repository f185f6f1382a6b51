"""Let several processes compute what one would on their batches together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ..layers import fused
from ..utils.distributed import World


class WholeBatch:
    """While `applied`, batch centring takes every process's mean, and dropout draws one process's masks."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._shared = world.size > 1
        self._swaps = [
            (parent, name, layer, _ShardedDropout(layer, world.rank, world.size))
            for parent in model.modules()
            for name, layer in parent.named_children()
            if self._shared and (isinstance(layer, DropPath) or (isinstance(layer, nn.Dropout) and layer.p))
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The layers go back afterwards, since a proof refuses any that it does not know."""
        for parent, name, _, sharded in self._swaps:
            setattr(parent, name, sharded)
        try:
            with fused.batch_across_processes(self._shared):
                yield
        finally:
            for parent, name, layer, _ in self._swaps:
                setattr(parent, name, layer)


class _ShardedDropout(nn.Module):
    """Draw the whole batch's mask, from a seed that all processes share, and keep this one's rows."""

    def __init__(self, layer: nn.Module, rank: int, processes: int) -> None:
        super().__init__()
        self.layer, self.rank, self.processes = layer, rank, processes

    def forward(self, x: Tensor) -> Tensor:
        sample = (1, 1, 1) if isinstance(self.layer, DropPath) else x.shape[1:]
        # Masks are filled in memory order, and training runs channels-last.
        ones = x.new_ones(len(x) * self.processes, *sample).contiguous(memory_format=torch.channels_last)
        return x * self.layer(ones)[self.rank :: self.processes]
