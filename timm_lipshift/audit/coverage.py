"""Lists of candidates that hold the true class with a stated probability, also under attack.

This is split conformal prediction, class by class. A class's score is how far its logit trails the largest.
Each held-out image gives the widest gap that its true class can have within `eps`, which the proof bounds
(Massena et al. 2025). A new image's widest gap is as likely to fall at any rank among those, and no change
within `eps` takes its gap further.
"""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..models.loading import class_count
from ..proof import Certifiable
from .inputs import Inputs
from .intervals import group_numbers, one_from_each
from .metrics import batch_size_for
from .rules import Coverage, model_digest

_MOST_LOGITS = 2**24


class Candidates(nn.Module):
    """Turn float64 logits into a mask of the classes to list. The predicted class is always among them."""

    gaps: Tensor

    def __init__(self, gaps: Sequence[float | None]) -> None:
        super().__init__()
        widths = [math.inf if gap is None else gap for gap in gaps]
        self.register_buffer("gaps", torch.tensor(widths, dtype=torch.float64))

    def forward(self, logits: Tensor) -> Tensor:
        return ~(logits.amax(1, keepdim=True) - logits > self.gaps)  # so that a NaN lists the class


def likeliest_first(listed: Tensor, logits: Tensor, classes: Sequence[str]) -> tuple[str, ...]:
    """Name one image's candidates."""
    order = logits.argsort(descending=True, stable=True)
    return tuple(classes[label] for label in order[listed[order]].tolist())


def groups_needed(coverage: float) -> int:
    """A class with fewer independent images is in every list."""
    share = Fraction(str(coverage))
    return math.ceil(share / (1 - share))


def conformal_gap(widest: np.ndarray, coverage: float) -> float | None:
    """Give the least gap that a new draw stays within with probability `coverage`. None is no limit."""
    rank = math.ceil(Fraction(str(coverage)) * (len(widest) + 1))
    gap = float(np.sort(widest)[rank - 1]) if rank <= len(widest) else math.inf
    return gap if gap < math.inf else None


def choose_coverage(model: Certifiable, inputs: Inputs, coverage: float, eps: float) -> Coverage:
    """Take one pass over labelled images that the model has not seen."""
    labels, groups, parts, logits = list[int | None](), list[int | None](), [], []
    stride = math.ceil(len(inputs) * class_count(model) / _MOST_LOGITS)
    with tqdm(total=len(inputs), desc="Bounding scores", unit="image", delay=2, leave=False) as bar:
        for batch, pixels in inputs.batches(batch_size_for(model, model.img_size)):
            # The default pass, since its allowance also covers answers that are computed in float32.
            proven, truth = model.proven_pass(pixels), [item.true_label for item in batch]
            radii = pixels.new_tensor([item.image_map.covering_radius(eps) for item in batch])
            parts.append(-proven.lowest_margins(torch.tensor(truth), radii).amin(1))
            logits.append(proven.logits[-len(labels) % stride :: stride].clone())
            labels += truth
            groups += [item.group for item in batch]
            bar.update(len(batch))
    widest, numbers, classes = torch.cat(parts).clamp_min(0).numpy(), group_numbers(groups), np.array(labels)
    members = (classes == label for label in range(class_count(model)))
    samples = [widest[own][one_from_each(numbers[own])] for own in members]
    gaps = [conformal_gap(sample, coverage) for sample in samples]
    return Coverage(
        model_sha256=model_digest(model),
        eps=eps,
        coverage=coverage,
        gaps=gaps,
        group_counts=list(map(len, samples)),
        mean_length=float(Candidates(gaps)(torch.cat(logits)).sum(1).double().mean()),
    )


class ListTally:
    """Count how long lists of candidates are, and how often they hold the true class."""

    def __init__(self) -> None:
        self.images = self.candidates = 0
        self.labelled, self.held = Counter[str](), Counter[str]()

    def add(self, true_class: str | None, candidates: Sequence[str]) -> None:
        self.images += 1
        self.candidates += len(candidates)
        if true_class is not None:
            self.labelled[true_class] += 1
            self.held[true_class] += true_class in candidates

    @property
    def mean_length(self) -> float:
        return self.candidates / self.images

    def text(self) -> str:
        line = f"The lists of candidates have {self.mean_length:.2f} classes on average"
        if self.labelled:
            name = min(self.labelled, key=lambda name: self.held[name] / self.labelled[name])
            line += f", and hold the true one for {self.held.total():,} of {self.labelled.total():,} image(s)"
            line += f"; least often for {name}, {self.held[name]:,} of {self.labelled[name]:,}"
        return line
