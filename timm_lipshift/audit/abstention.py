"""When a model declines to answer. The rule is kept in its `config.json`, so it goes wherever that does."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from timm.models._hub import download_from_hf

from ..errors import InputError
from ..models import CertifiedModel, weights_digest
from .novelty import NoveltyCheck
from .records import Record

CONFIG_KEY = "abstention"


class Abstention(Record):
    """Answer only above a radius of `threshold`, and only for images that pass the `novelty` check."""

    format_version: Literal[1] = 1
    weights_sha256: str
    input_size: list[int]
    eps: Annotated[float, Field(ge=0)]
    threshold: Annotated[float, Field(ge=0)]
    guaranteed_accuracy: float | None
    """None for a threshold that the user set."""
    images: int
    answered: int
    right: int
    novelty: NoveltyCheck | None


def stored_abstention(source: str, model: CertifiedModel) -> Abstention | None:
    """Give the rule kept with the `model` that the timm name `source` loads. One that is stale is refused."""
    kind, _, place = source.partition(":")
    if kind not in ("local-dir", "hf-hub", "hf_hub"):
        return None
    path = Path(place, "config.json") if kind == "local-dir" else Path(download_from_hf(place, "config.json"))
    content = json.loads(path.read_bytes()).get(CONFIG_KEY)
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
    if (rule.weights_sha256, rule.input_size) != (weights_digest(model), [model.in_chans, *model.img_size]):
        raise InputError(f"{subject} was chosen for other weights or another input size. {remedy}")
    return rule
