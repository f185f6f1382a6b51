"""The processes of one job, and how they agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState

from ..errors import InputError
from .device import best_device

Value = TypeVar("Value")

# The others wait while the main process proves, which takes long for the largest models.
_PATIENCE = timedelta(hours=2)
# Marks an error that every process is raising, so that none waits to hear of it.
_KNOWN_TO_ALL = "is_known_to_all"


class World:
    """Join the other processes, if a launcher started any. All must make the same calls in turn."""

    def __init__(self) -> None:
        if not dist.is_available() or not dist.is_initialized():
            AcceleratorState._reset_state(True)
            with _gloo_explained():
                PartialState(cpu=best_device().type == "cpu", timeout=_PATIENCE)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_main = self.rank == 0
        self._group = _host_group(dist.group.WORLD) if self.size > 1 else None
        self.device: torch.device = PartialState(cpu=best_device().type == "cpu").device

    def alone(self) -> "World":
        """Give a world of this process alone, for work in which the others take no part."""
        solo = copy(self)
        solo.rank, solo.size, solo.is_main = 0, 1, True
        return solo

    def gather(self, value: Value) -> list[Value]:
        """Give every process's value, the main one's first."""
        return self._exchange("value", value)

    def decided(self, decide: Callable[[], Value]) -> Value:
        """Let the main process decide for all, where each would round in its own way."""
        with self.together():
            return self._exchange("decision", decide() if self.is_main else None)[0]

    def _exchange(self, kind: str, value: Any) -> list[Any]:
        """If one process has failed, or has come here for another `kind` of call, all raise."""
        if self.size == 1:
            return [value]
        entries = [(kind, value)] * self.size
        dist.all_gather_object(entries, (kind, value), group=self._group)
        errors = [value] if kind == "error" else [each for its_kind, each in entries if its_kind == "error"]
        if not errors and all(its_kind == kind for its_kind, _ in entries):
            return [each for _, each in entries]
        error = (
            errors[0]
            if errors
            else InputError(
                "The processes disagree on what to do. Give every node the same arguments and images and, to "
                "resume, a shared --output"
            )
        )
        setattr(error, _KNOWN_TO_ALL, True)
        raise error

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
            if not hasattr(error, _KNOWN_TO_ALL):
                self._exchange("error", error)
            raise
        self._exchange("done", None)


@cache
def _host_group(world: Any) -> Any:
    """Talk between hosts, so that agreeing on a flag never waits for a GPU."""
    with _gloo_explained():
        return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=_PATIENCE)


@contextmanager
def _gloo_explained() -> Iterator[None]:
    """Gloo picks its network interface by the host's name, which in a container may lead nowhere."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"The processes cannot reach each other through Gloo: {cause}. Set GLOO_SOCKET_IFNAME to the "
            "network interface that they share, such as lo on one machine, or eth0"
        ) from error
