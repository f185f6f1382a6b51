"""What an engine proves of a model, and the guarantees that follow. Those are derived here alone.

An engine runs images, and says of each output, and of each margin between two logits, how far it can change
within a distance. Radii, possible classes, ranks and intervals need nothing else.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..bounds.allowance import Exact
from ..bounds.radius import Certificate, Change, interval, lowest_margins, pair_radii
from ..errors import CertificationError
from .arguments import DEFAULT_EPS, as_classes, as_eps, as_pixels, eps_for_each
from .cache import private_arithmetic
from .chain import LayerBound
from .devices import device_of_pass
from .inference import require_true_float32, strict_arithmetic

Watch = Callable[[], None] | None
"""Raises if the precision of float32 was lowered. An engine calls it after each operation that rounds."""


def as_class_logits(logits: Tensor) -> Tensor:
    """Give [N, K]. One logit z stands for the two logits 0 and z, so that its sign is the label."""
    logits = logits.flatten(1) if logits.ndim > 1 else logits[:, None]
    return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)


class Chunk(NamedTuple):
    """What an engine found for n images, on the CPU."""

    outputs: Tensor
    """Shaped as the model gives them."""
    logits: Tensor
    """The outputs again, or what they were before a last softmax or sigmoid."""
    room: Tensor
    """[n]: the changes hold below this distance, where nothing can overflow."""
    output_change: Callable[[], Change]
    margin_change: Callable[[Tensor], Change]
    """For one class i an image, that of `z_i - z_j` for every j."""
    widest_gap: float = math.inf
    """Logits that trail the largest by more than this may give equal outputs, as under a softmax."""

    def class_logits(self) -> Tensor:
        return as_class_logits(self.logits).double()

    def pair_radii(self, classes: Tensor) -> Tensor:
        logits, change, room = self.class_logits(), self.margin_change(classes), self.room
        if self.widest_gap < math.inf:
            raised = logits.scatter_add(1, classes[:, None], torch.full_like(logits, self.widest_gap))
            room = pair_radii(raised, classes, change, room).amin(1)
        return pair_radii(logits, classes, change, room)


class Proof(ABC):
    """All that is proven of one model at one input size. Nothing that happens to the model reaches it."""

    @abstractmethod
    def layer_bounds(self) -> list[LayerBound]: ...

    @abstractmethod
    def class_count(self) -> int:
        """Raise `CertificationError` if the outputs give no label."""

    @abstractmethod
    def margins(self, classes: Tensor) -> Tensor:
        """Give Lipschitz bounds on `z_i - z_j`, for each i of N classes and each j of all K: [N, K]."""

    @abstractmethod
    def like(self) -> Tensor:
        """Give a tensor of the type and on the device that `model(x)` computes in."""

    @abstractmethod
    def chunks(self, pixels: Tensor, exact: Exact, watch: Watch) -> Iterator[Chunk]:
        """Run the pixels a few images at a time. An empty batch gives one empty chunk."""

    def remarks(self, result: "ProvenPass") -> Iterator[str]:
        """Say why a true result may yet be useless."""
        return iter(())

    def check_float32(self, device: torch.device) -> None:
        """The environment settles this when the process starts, so an engine may remember the outcome."""
        require_true_float32(device)

    def run(self, images: Tensor, exact: Exact) -> "ProvenPass":
        # Where `model(x)` is covered, take the pixels as it would.
        like = torch.empty(0, dtype=torch.float64, device="cpu") if exact else self.like()
        pixels = as_pixels(images, like).to(device_of_pass(exact, like))
        with strict_arithmetic(like.device) as require_unchanged:
            if not exact:
                self.check_float32(like.device)
            watch = require_unchanged if exact is False else None
            return ProvenPass(self, list(self.chunks(pixels, exact, watch)))


class ProvenPass:
    """One pass over N images, and all that it proves. Every result is on the CPU.

    Each guarantee holds in real arithmetic, and for what the passes that `exact` covers compute.
    Where `classes` are asked for, give one for each image.
    """

    def __init__(self, proof: Proof, chunks: Sequence[Chunk]) -> None:
        self._proof, self._chunks = proof, chunks
        self._counts = [len(chunk.room) for chunk in chunks]

    @cached_property
    def logits(self) -> Tensor:
        """float64 [N, K], as this pass computed them."""
        self._proof.class_count()
        return torch.cat([chunk.class_logits() for chunk in self._chunks])

    @cached_property
    def label(self) -> Tensor:
        return self.logits.argmax(1)

    @cached_property
    def radius(self) -> Tensor:
        return self.certificate().radius

    def certificate(self, eps: float = DEFAULT_EPS) -> Certificate:
        eps, radii, possible = as_eps(eps), [], []
        with private_arithmetic():
            for chunk, label in zip(self._chunks, self.label.split(self._counts), strict=True):
                pairs = chunk.pair_radii(label)
                radii.append(pairs.amin(1))
                possible.append((pairs <= eps).scatter_(1, label[:, None], True))
        radius = torch.cat(radii)
        return Certificate(self.label, radius, radius > eps, torch.cat(possible))

    def pair_radii(self, classes: Tensor | Sequence[int]) -> Tensor:
        """Give float64 [N, K]: the distance below which each class stays under the image's given class.

        It is 0 for a class that is not under it now, and infinite for the given class itself.
        """
        with private_arithmetic():
            return torch.cat([chunk.pair_radii(own) for chunk, own in self._with_classes(classes)])

    def rivals(self, classes: Tensor | Sequence[int], eps: float | Tensor = DEFAULT_EPS) -> Tensor:
        """Give int64 [N]: how many other classes might reach or pass the given one within eps."""
        return (self.pair_radii(classes) <= eps_for_each(eps, sum(self._counts))[:, None]).sum(1)

    def lowest_margins(self, classes: Tensor | Sequence[int], eps: float | Tensor = DEFAULT_EPS) -> Tensor:
        """Give float64 [N, K]: a lower bound, within eps, on the given class's logit less each other.

        The given class's own entry is infinite, so that a row's minimum is over its rivals.
        """
        with private_arithmetic():
            parts = zip(self._with_classes(classes), self._split(eps), strict=True)
            return torch.cat(
                [
                    lowest_margins(chunk.class_logits(), own, chunk.margin_change(own), each, chunk.room)
                    for (chunk, own), each in parts
                ]
            )

    def output_bounds(self, eps: float | Tensor = DEFAULT_EPS) -> tuple[Tensor, Tensor]:
        """Give the lowest and highest value of each output within eps, in float64."""
        with private_arithmetic():
            parts = zip(self._chunks, self._split(eps), strict=True)
            ends = [interval(chunk.outputs, chunk.output_change(), each, chunk.room) for chunk, each in parts]
        low, high = map(torch.cat, zip(*ends, strict=True))
        return low, high

    def _split(self, eps: float | Tensor) -> Sequence[Tensor]:
        return eps_for_each(eps, sum(self._counts)).split(self._counts)

    def _with_classes(self, classes: Tensor | Sequence[int]) -> Iterator[tuple[Chunk, Tensor]]:
        chosen, images = as_classes(classes, self._proof.class_count()), sum(self._counts)
        if len(chosen) != images:
            raise CertificationError(f"Give one class for each of {images} images; got {len(chosen)}")
        return zip(self._chunks, chosen.split(self._counts), strict=True)
