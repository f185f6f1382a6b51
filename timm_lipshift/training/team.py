"""The processes of one run, and what they must agree on."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState

from . import runtime

Value = TypeVar("Value")

# The others wait while the main process proves, which takes long for the largest models.
_PATIENCE = timedelta(hours=2)


class Team:
    """Join the other processes, if a launcher started any. All must make the same calls in turn."""

    def __init__(self) -> None:
        if not dist.is_available() or not dist.is_initialized():
            AcceleratorState._reset_state(True)
            PartialState(cpu=runtime.device_type() == "cpu", timeout=_PATIENCE)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_main = self.rank == 0
        self._group = _host_group(dist.group.WORLD) if self.size > 1 else None

    def gather(self, value: Value) -> list[Value]:
        """Give every process's value, the main one's first."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def highest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all, and raise one's error in all: else the others would hang, or end in a traceback."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self.gather(error)
            raise
        failures: list[BaseException | None] = self.gather(None)
        for failure in failures:
            if failure:
                raise failure


@cache
def _host_group(world: Any) -> Any:
    """Talk between hosts, so that agreeing on a flag never waits for a GPU."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=_PATIENCE)
