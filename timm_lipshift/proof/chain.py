"""Bound layers that run in turn. Each states its own bound, and the bounds multiply."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..bounds import Rounding, WorstCase, product_up
from ..bounds.matrix import RowDistances
from ..errors import CertificationError
from .arguments import Size
from .cache import Frozen, FrozenStep
from .limits import require_affordable_size, require_affordable_work

_QUIET_SECONDS = 2


@dataclass(frozen=True)
class LayerBound:
    """One layer's proven l2 Lipschitz bound, at one input size."""

    lipschitz: float
    method: str
    output_size: Size
    rounding: Rounding = field(default=Rounding(), repr=False)
    name: str = ""
    worst_case: WorstCase | None = field(default=None, repr=False)
    """The proven float64 error of a layer that rounds."""


@dataclass(frozen=True)
class HeadBounds:
    """What a head, which is a pooling and then a matrix, proves about its outputs one by one."""

    rows: RowDistances
    pooling: float
    rounding: Rounding
    """The error of one output."""
    no_label: str = ""
    """Why the outputs are not the logits of one label, if they are not."""

    def class_count(self) -> int:
        if self.no_label:
            raise CertificationError(
                f"Cannot certify 'head': {self.no_label}. Its outputs have output_bounds"
            )
        return max(len(self.rows), 2)

    def margins(self, classes: Tensor) -> Tensor:
        """Bound `z_i - z_j` for each i of N classes and each j of all K: [N, K]."""
        if len(self.rows) == 1:  # its one margin is the logit itself
            return self.outputs().expand(classes.shape[0], 2)
        return self.rows.from_rows(classes) * self.pooling

    def outputs(self) -> Tensor:
        """Bound the outputs in each channel."""
        return self.rows.lengths * self.pooling

    @property
    def largest(self) -> float:
        return self.rows.largest * self.pooling


def prove_steps(steps: Sequence[FrozenStep], size: Size) -> list[LayerBound]:
    """Prove the cheap layers first, to learn each size. So what would take too long is refused at once."""
    require_affordable_size(size, "An input")
    sizes, work = [size], 0.0
    for name, frozen in _with_progress(steps):
        own = sizes[-1]
        flops = frozen.module.frequency_work(own) if frozen.built_in and len(own) == 3 else 0.0
        require_affordable_work(work := work + flops, size)
        sizes.append(own if flops else _prove_step(name, frozen, own).output_size)
        require_affordable_size(sizes[-1], f"At '{name}', an output")
    return [_prove_step(*step, own) for step, own in zip(_with_progress(steps), sizes[:-1], strict=True)]


def _prove_step(name: str, frozen: Frozen, size: Size) -> LayerBound:
    """Call a frozen layer's `prove`, and check what it states as far as that can be done."""

    def prove(layer: Any) -> LayerBound:
        if len(size) not in layer.input_ranks:  # forward would broadcast, and so escape the bound
            raise CertificationError(f"it does not take inputs of size {size}")
        bound = layer.prove(size)
        if bound.lipschitz < 0:
            raise CertificationError(f"its `prove` gives a negative constant, {bound.lipschitz}")
        stated = tuple(bound.output_size)
        if not frozen.built_in and (found := _output_shape(frozen, size)) != (2, *stated):
            raise CertificationError(
                f"its `prove` states an output_size of {stated}, but a batch of 2 leaves it as {found}"
            )
        return replace(bound, output_size=stated)

    return replace(frozen.derived(name, ("bound", size), prove), name=name)


def _output_shape(frozen: Frozen, size: Size) -> Size:
    like = next(iter(frozen.floating_weights()), torch.empty(0))
    try:
        return tuple(frozen.module(like.new_zeros(2, *size)).shape)
    except RuntimeError as error:
        raise CertificationError(f"it fails on inputs of size {size}: {error}") from error


def _with_progress(steps: Sequence[FrozenStep]) -> Iterator[FrozenStep]:
    """Even a hidden bar takes a lock that all threads share, so make none until it is due."""
    due = time.monotonic() + _QUIET_SECONDS
    for done, step in enumerate(steps):
        if time.monotonic() > due:
            yield from tqdm(steps[done:], "Proving the bound", len(steps), False, unit="layer", initial=done)
            return
        yield step


def total_bound(bounds: Sequence[LayerBound]) -> float:
    return require_finite(product_up(bound.lipschitz for bound in bounds))


def require_finite(bound: float) -> float:
    if not bound < math.inf:
        raise CertificationError("Cannot certify: the weights are so large that the bound overflows float64")
    return bound
