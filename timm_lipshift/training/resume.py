"""Refuse to continue a run as another one, and name the difference."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from .checkpoint import Progress
from .config import TrainConfig
from .config_files import flatten
from .team import Team

# These leave the weights alone, or are checked through the data's digest.
_FREE = (
    "log_with",
    "validate_every",
    "prove_every",
    "runtime.graph",
    "checkpoint_seconds",
    "data.source",
    "data.labels",
    "data.generated",
    "data.skip_corrupt",
)
_MOST_SHOWN = 4


def check_same_settings(config: TrainConfig, earlier: Progress | TrainConfig) -> None:
    before = earlier.config if isinstance(earlier, Progress) else earlier.model_dump()
    if changes := _changes(_settings(before), _settings(config.model_dump())):
        raise InputError(f"Cannot resume with other settings: {'; '.join(changes)}")


def check_same_images(
    digest: str, outline: dict[str, Any], earlier: Progress, output: Path, remedy: str = ""
) -> None:
    if digest != earlier.data_digest:
        changes = _changes(earlier.data_outline, outline) if earlier.data_outline else []
        how = "; ".join(changes[:_MOST_SHOWN]) or "their pixels, labels or order differ"
        raise InputError(
            f"Cannot resume: these are not the images that the run in {output} was started on: {how}"
            + (f". {remedy}" if remedy else "")
        )


def check_processes_agree(progress: Progress, team: Team) -> None:
    """A node that cannot see the checkpoint would otherwise start afresh beside those that resume."""
    own = {"the step": progress.step, **_settings(progress.config), "the data's hash": progress.data_digest}
    main, *others = team.gather(own)
    for rank, other in enumerate(others, 1):
        for key in (key for key in main if main[key] != other[key]):
            raise InputError(
                f"The processes disagree: {key} is {main[key]!r} in the first and {other[key]!r} in process "
                f"{rank}. Give every node the same arguments and images and, to resume, a shared --output"
            )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Validating fills in the keys that an earlier release lacked."""
    flat = flatten(TrainConfig.model_validate(config).model_dump())
    return {key: value for key, value in flat.items() if key not in _FREE}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    pairs = {key: (before.get(key, 0), now.get(key, 0)) for key in before | now}
    return [f"{key} was {old!r} and is now {new!r}" for key, (old, new) in pairs.items() if old != new]
