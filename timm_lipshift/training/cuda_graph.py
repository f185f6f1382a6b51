"""Launch a whole step as one CUDA graph. At our sizes launches, not arithmetic, set an eager step's speed."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Optimiser state, workspaces and compiled kernels all appear on first use, which a graph cannot hold.
_EAGER_CALLS = 2


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: Tensor


class Replayed:
    """Call a function of CUDA tensors and Nones, which never waits for the device, through graphs of it.

    Each call takes effect once. Shapes must stay the same, and each pattern of Nones gets its own graph.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._stream = function, torch.cuda.Stream()
        self._calls = Counter[tuple[bool, ...]]()
        self._captures: dict[tuple[bool, ...], _Capture] = {}

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        kind = tuple(tensor is None for tensor in inputs)
        self._calls[kind] += 1
        if self._calls[kind] <= _EAGER_CALLS:
            return self._eagerly(inputs)
        if kind not in self._captures:
            self._captures[kind] = self._capture(inputs)
        graph, places, output = self._captures[kind]
        for place, tensor in zip(places, inputs, strict=True):
            if tensor is not None:
                place.copy_(tensor)
        graph.replay()
        return output.clone()

    def _eagerly(self, inputs: Sequence[Tensor | None]) -> Tensor:
        gc.collect()  # an earlier backward pass that lingers would tie the gradients to its stream
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output.clone()

    def _capture(self, inputs: Sequence[Tensor | None]) -> _Capture:
        graph, places = torch.cuda.CUDAGraph(), [None if each is None else each.clone() for each in inputs]
        # A tracker's or a progress bar's thread may touch CUDA meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = self._function(*places)
        return _Capture(graph, places, output)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def side_by_side(tasks: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Run independent tasks. In a graph they become parallel branches, since each is too small for a GPU."""
    if not is_capturing(device):
        for task in tasks:
            task()
        return
    trunk, branches = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in tasks]
    for branch, task in zip(branches, tasks, strict=True):
        branch.wait_stream(trunk)
        with torch.cuda.stream(branch):
            task()
    for branch in branches:
        trunk.wait_stream(branch)
