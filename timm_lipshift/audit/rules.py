"""The rules that `lipshift calibrate` chooses. They are kept in a model's `config.json`."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from timm.models._hub import download_from_hf

from ..errors import InputError
from ..models import CertifiedModel
from ..models.identity import identity_of
from .figures import radius_text, share_text
from .novelty import NoveltyCheck
from .records import IN_MEMORY, Record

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
        folder = Path(download_from_hf(place, "config.json")).parent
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
