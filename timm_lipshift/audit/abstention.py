"""When a model declines to answer. The rule is kept in its `config.json`, so it goes wherever that does."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, ValidationError, model_validator
from timm.models._hub import download_from_hf
from torch import Tensor, nn

from ..errors import InputError
from ..models import CertifiedModel
from ..models.hub_cache import or_cached
from ..models.identity import identity_of
from .figures import radius_text, share_text
from .inputs import ImageMap
from .records import IN_MEMORY, Record

# A check for images unlike the training set. It is a statistic, not a proof, and an attacker can fool it.

FEWEST_IMAGES = 12
_FALSE_ALARMS = 0.01
_GRID = 3
_STEPS = (1, 2, 4)
_LEVEL = 1 / 255


class NoveltyCheck(Record):
    """An image is unfamiliar if `whitening @ (description - mean)` is longer than `limit`."""

    limit: float
    mean: list[float]
    whitening: list[list[float]]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.whitening), *map(len, self.whitening)} != {len(self.mean)}:
            raise ValueError("its matrix does not fit its mean")
        return self


class Description(nn.Module):
    """Float64 images' colours on a coarse grid, and how much detail they have at three scales."""

    rows: Tensor
    columns: Tensor

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        coarse = ImageMap(size, (size[0], _GRID, _GRID))
        self.register_buffer("rows", coarse.rows)
        self.register_buffer("columns", coarse.columns.T.contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        parts = [(self.rows @ pixels @ self.columns).flatten(1)]
        for turned in (pixels, pixels.transpose(2, 3)):
            for step in (step for step in _STEPS if step < turned.shape[2]):
                detail = (turned[:, :, step:] - turned[:, :, :-step]).abs().mean((2, 3))
                parts.append((detail + _LEVEL).log())
        return torch.cat(parts, 1)


class NoveltyScore(nn.Module):
    """Each image's distance from the training set, over the check's limit: above 1 is unfamiliar."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, check: NoveltyCheck, size: Sequence[int]) -> None:
        super().__init__()
        self.description = Description(size)
        self.register_buffer("mean", torch.tensor(check.mean, dtype=torch.float64))
        self.register_buffer("whitening", torch.tensor(check.whitening, dtype=torch.float64).T / check.limit)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.of(self.description(pixels))

    def of(self, descriptions: Tensor) -> Tensor:
        whitened = (descriptions - self.mean) @ self.whitening
        return (whitened * whitened).sum(1).sqrt()


def fit_check(descriptions: Tensor) -> NoveltyCheck:
    """Fit a Gaussian to two thirds of the images, and take the limit from the distances of the others."""
    from sklearn.covariance import ledoit_wolf

    shuffled = np.random.default_rng(0).permutation(descriptions.numpy())
    others, fitted = np.split(shuffled, [len(shuffled) // 3])
    mean, spread = fitted.mean(0), fitted.std(0) + _LEVEL
    covariance = ledoit_wolf((fitted - mean) / spread)[0] + 1e-3 * np.eye(len(mean))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)) / spread
    distances = np.sort(np.linalg.norm((others - mean) @ whitening.T, axis=1))
    rank = min(math.ceil((1 - _FALSE_ALARMS) * (len(others) + 1)), len(others))
    limit = max(float(distances[rank - 1]), 1.0)
    return NoveltyCheck(limit=limit, mean=mean.tolist(), whitening=whitening.tolist())


def unrelated_crops(size: Sequence[int], count: int = 200) -> Iterator[Tensor]:
    """Parts of scikit-learn's two sample photographs, a temple and a flower, as a model sees them."""
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    random, sides = np.random.default_rng(0), (96, 192, 384)
    maps = [ImageMap((3, side, side), size) for side in sides]
    for index in range(count):
        photo, side = photos[index % 2], sides[index % 3]
        top, left = (random.integers(length - side) for length in photo.shape[1:])
        yield maps[index % 3](photo[:, top : top + side, left : left + side])


# The rule, and where it is stored.

CONFIG_KEY = "abstention"


class Abstention(Record):
    """Answer only above a radius of `threshold`, and only for images that pass the `novelty` check."""

    format_version: Literal[1] = 1
    model_sha256: str
    """Its `model_digest`."""
    eps: Annotated[float, Field(ge=0)]
    threshold: Annotated[float, Field(ge=0)]
    guaranteed_accuracy: float | None
    """None for a threshold that the user set."""
    images: int
    answered: int
    right: int
    novelty: NoveltyCheck | None


def rule_text(rule: Abstention) -> str:
    familiar = " that look familiar" if rule.novelty else ""
    found = f"It answered {rule.answered:,} of {rule.images:,} held-out images, {rule.right:,} rightly"
    promise = "Its accuracy is not guaranteed"
    if rule.guaranteed_accuracy is not None:
        least = share_text(rule.guaranteed_accuracy)
        promise = f"With 95% confidence, at least {least} of its answers are right"
        promise += ", on images drawn as those were"
    limit = radius_text(rule.threshold)
    return f"The model answers images{familiar} above a radius of {limit}. {found}. {promise}"


def model_digest(model: CertifiedModel) -> str:
    return hashlib.sha256(json.dumps(identity_of(model), sort_keys=True).encode()).hexdigest()


def stored_abstention(source: str, model: CertifiedModel) -> Abstention | None:
    """Give the rule kept with the `model` that the timm name `source` loads. One that is stale is refused."""
    kind, _, place = source.partition(":")
    if kind not in ("local-dir", "hf-hub", "hf_hub"):
        kind, place = "hf-hub", getattr(model, "pretrained_cfg", {}).get("hf_hub_id", "")
        if not place:
            return None
    folder = Path(place)
    if kind != "local-dir":
        folder = or_cached(place, lambda: Path(download_from_hf(place, "config.json")).parent, Path)
    content = json.loads((folder / "config.json").read_bytes()).get(CONFIG_KEY)
    if content is None:
        return None
    subject, remedy = f"The rule for abstaining in {source}", "Choose it again with `lipshift calibrate`"
    if isinstance(content, dict) and content.get("format_version", 1) != 1:
        raise InputError(f"{subject} has format {content['format_version']!r}; upgrade timm-lipshift")
    try:
        rule = Abstention.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(f"{subject} is damaged at {where}: {problem['msg']}. {remedy}") from None
    if rule.model_sha256 == model_digest(model):
        return rule
    if source == IN_MEMORY:  # it has been changed since it was loaded
        return None
    raise InputError(f"{subject} was chosen for other weights, classes or settings. {remedy}")
