"""The rules that `lipshift calibrate` chooses. They are kept in a model's `config.json`."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, ValidationError
from timm.models._hub import download_from_hf

from ..errors import InputError
from ..models.identity import identity_of
from ..models.loading import class_count
from ..proof import Certifiable
from .figures import radius_text, share_text
from .novelty import NoveltyCheck
from .records import IN_MEMORY, Record


class Rule(Record):
    format_version: Literal[1] = 1
    model_sha256: str
    """The `model_digest` of the model that it was chosen for."""
    eps: Annotated[float, Field(ge=0)]

    def is_for(self, model: Certifiable) -> bool:
        return self.model_sha256 == model_digest(model)


class Abstention(Rule):
    """Answer only above a radius of `threshold`, and only for images that pass the `novelty` check."""

    threshold: Annotated[float, Field(ge=0)]
    guaranteed_accuracy: float | None
    """None for a threshold that the user set."""
    images: int
    answered: int
    right: int
    novelty: NoveltyCheck | None
    one_per_group: bool = False
    """The counts are of one image from each group."""


class Coverage(Rule):
    """List each class whose logit trails the largest by no more than that class's `gap`."""

    coverage: Annotated[float, Field(gt=0, lt=1)]
    gaps: list[Annotated[float, Field(ge=0)] | None]
    """By label. A class with None is in every list."""
    group_counts: list[int]
    """By label: how many independent images each gap was chosen from."""
    mean_length: float
    """Of the lists, on the held-out images."""

    def is_for(self, model: Certifiable) -> bool:
        return super().is_for(model) and len(self.gaps) == len(self.group_counts) == class_count(model)


class Rules(NamedTuple):
    """Each is stored under its field's name."""

    abstention: Abstention | None = None
    coverage: Coverage | None = None

    def dump(self) -> dict[str, Any]:
        return {key: rule.model_dump() for key, rule in self._asdict().items() if rule}


_KINDS: dict[str, tuple[type[Rule], str]] = {
    "abstention": (Abstention, "abstaining"),
    "coverage": (Coverage, "candidates"),
}
_REMEDY = "Choose it again with `lipshift calibrate`"


def abstention_text(rule: Abstention) -> str:
    familiar = " that look familiar" if rule.novelty else ""
    images = "held-out images, one from each group" if rule.one_per_group else "held-out images"
    found = f"It answered {rule.answered:,} of {rule.images:,} {images}, {rule.right:,} rightly"
    promise = "Its accuracy is not guaranteed"
    if rule.guaranteed_accuracy is not None:
        least = share_text(rule.guaranteed_accuracy)
        promise = f"With 95% confidence, at least {least} of its answers are right"
        promise += ", on unaltered images drawn as those were"
    limit = radius_text(rule.threshold)
    return f"The model answers images{familiar} above a radius of {limit}. {found}. {promise}"


def coverage_text(rule: Coverage) -> str:
    return (
        f"For each class, the list of candidates holds the true class at least {100 * rule.coverage:g}% of "
        f"the time, also under any l2 change of up to {radius_text(rule.eps)}. That is a mean over held-out "
        f"sets, for new images drawn as those were. On those, a list has {rule.mean_length:.2f} classes on "
        "average"
    )


def model_digest(model: Certifiable) -> str:
    return hashlib.sha256(json.dumps(identity_of(model), sort_keys=True).encode()).hexdigest()


def stored_rules(
    source: str, model: Certifiable, on_error: Callable[[InputError], object] | None = None
) -> Rules:
    """Give the rules kept with the `model` that the timm name `source` loads.

    One that is stale or damaged is refused or, given `on_error`, reported to that and left out.
    """
    config, found = _config(source, model), {}
    for key, (kind, purpose) in _KINDS.items():
        if config.get(key) is None:
            continue
        subject = f"The rule for {purpose} in {source}"
        try:
            rule = _read(kind, config[key], subject)
            if rule.is_for(model):
                found[key] = rule
            elif source != IN_MEMORY:  # such a model has been changed since it was loaded
                raise InputError(f"{subject} was chosen for other weights, classes or settings. {_REMEDY}")
        except InputError as error:
            if on_error is None:
                raise
            on_error(error)
    return Rules(**found)


def _config(source: str, model: Certifiable) -> dict[str, Any]:
    kind, _, place = source.partition(":")
    if kind == "local-dir":
        return json.loads(Path(place, "config.json").read_bytes())
    if kind not in ("hf-hub", "hf_hub"):
        place = getattr(model, "pretrained_cfg", {}).get("hf_hub_id", "")
    return json.loads(Path(download_from_hf(place, "config.json")).read_bytes()) if place else {}


def _read(kind: type[Rule], content: object, subject: str) -> Any:
    if isinstance(content, dict) and content.get("format_version", 1) != 1:
        raise InputError(f"{subject} has format {content['format_version']!r}; upgrade timm-lipshift")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(f"{subject} is damaged at {where}: {problem['msg']}. {_REMEDY}") from None
