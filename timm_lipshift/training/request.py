"""What a user asks for: settings, a folder, and which settings are left to be chosen."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..models.registry import is_architecture, is_ours
from .config import ModelConfig, TrainConfig, with_values
from .folder import CONFIG, holds_run
from .recipes import load_config, overridden, shipped_configs

DEFAULT_RECIPE = ModelConfig().name
_OF_EITHER_FORM = {"model.name", "model.input_filter", "model.filter_limit"}


@dataclass(frozen=True)
class Request:
    config: TrainConfig
    output: Path
    resume: bool = False
    given: frozenset[str] | None = None
    """The keys that the user set, if all others may be chosen to suit the data."""

    def is_open(self, key: str) -> bool:
        return self.given is not None and key not in self.given

    def choosing(self, values: Mapping[str, Any]) -> "Request":
        """Set those of these keys that are open."""
        chosen = {key: value for key, value in values.items() if self.is_open(key)}
        return replace(self, config=with_values(self.config, chosen))


def request_for(
    overrides: Sequence[str], recipe: str | None = None, output: Path | None = None, resume: bool = False
) -> Request:
    """Read a command. Without a recipe, the settings that it does not give are open."""
    if recipe:
        default = Path("runs", Path(recipe).name.removesuffix(".yaml"))
        return Request(load_config(recipe, overrides), output or default, resume)
    given = overridden(overrides)
    model = given.get("model.name") or DEFAULT_RECIPE
    output = output or Path("runs", model if is_architecture(model) else _tuned_name(model))
    if resume and (output / CONFIG).is_file():
        return Request(load_config(output / CONFIG, overrides), output, resume)
    # A run that was killed before it wrote anything starts again, if the command says what to train.
    if resume and not holds_run(output) and not given.keys() & {"data.source", "model.name"}:
        raise InputError(f"There is nothing to resume: {output} holds no run")
    recipe = model if is_ours(model) and model in shipped_configs() else DEFAULT_RECIPE
    if recipe.startswith("lipshift_") and not asks_for_dense(given):
        recipe = "lipshift_compact"
    return Request(load_config(recipe, overrides), output, resume, frozenset(given))


def asks_for_dense(given: Mapping[str, Any]) -> bool:
    """Say whether the settings that the user gave belong to the dense form of the paper's family."""
    if "model.form" in given:
        return given["model.form"] == "dense"
    keys = {key for key in given if key.startswith("model.")} - _OF_EITHER_FORM
    if any(key.startswith("model.compact_") for key in keys):
        return False
    return bool(keys) or given.get("optimizer.name") == "adamw"


def _tuned_name(model: str) -> str:
    parts = [part for part in re.split(r"[:/\\]", model) if part not in ("", ".", "..", "model")]
    return f"{parts[-1] if parts else 'model'}-tuned"
