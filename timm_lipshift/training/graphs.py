"""Launch a training step as one CUDA graph."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Optimiser state, workspaces and compiled kernels all appear on first use, which a graph cannot hold.
_EAGER_CALLS = 2


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: Tensor


class CudaGraphed:
    """Call a function of CUDA tensors and Nones, which never waits for the device, through graphs of it.

    At our sizes launches, not arithmetic, set an eager step's speed.
    Each call takes effect once. Shapes must stay the same, and each pattern of Nones gets its own graph.
    If a capture fails, `on_failure` gets the error, and all later calls run eagerly.
    """

    def __init__(self, function: Callable[..., Tensor], on_failure: Callable[[Exception], None]) -> None:
        self._function, self._stream = function, torch.cuda.Stream()
        self._on_failure, self._has_failed = on_failure, False
        self._calls = Counter[tuple[bool, ...]]()
        self._captures: dict[tuple[bool, ...], _Capture] = {}

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        if self._has_failed:
            return self._function(*inputs)
        kind = tuple(tensor is None for tensor in inputs)
        self._calls[kind] += 1
        if self._calls[kind] <= _EAGER_CALLS:
            return self._eagerly(inputs)
        if kind not in self._captures:
            try:
                self._captures[kind] = self._capture(inputs)
            except RuntimeError as error:  # a capture computes nothing, so the call can be made again
                self._has_failed = True
                self._on_failure(error)
                return self._function(*inputs)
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
        with (
            _undone_on_failure() as pool,
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = self._function(*places)
        return _Capture(graph, places, output)


@contextmanager
def _undone_on_failure() -> Iterator[Any]:
    """Give a memory pool for a capture, and put back what a failed one leaves behind.

    Its stream stays current. Up to torch 2.11 the generator and the allocator also go on capturing, and the
    next random draw raises.
    """
    device, stream = torch.cuda.current_device(), torch.cuda.current_stream()
    generator, pool = torch.cuda.default_generators[device], torch.cuda.graph_pool_handle()
    state = generator.clone_state()
    try:
        yield pool
    except BaseException:
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(state)
        with suppress(RuntimeError):  # later versions have ended it themselves
            torch._C._cuda_endAllocateToPool(device, pool)
        raise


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
