"""Everything that a card states, as data."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..errors import InputError
from .datasets import DATASETS

HIDDEN_PATH = "PATH"
"""What a card shows in place of a local path."""

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
"""Safe as it stands in code, in a command and in Markdown's backticks."""


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "its content"
            raise InputError(f"Cannot use {path}: {place}: {problem['msg']}") from None


class Certified(Part):
    """The share of images that are classified correctly, with a proven radius above `eps`."""

    eps: NonNegative
    vra: Share


class Accuracy(Part):
    split: Name
    images: Count
    clean: Share
    certified: tuple[Certified, ...]


class Tightness(Part):
    """Each image's proven radius, divided by the distance to the nearest adversarial example found."""

    model_config = ConfigDict(extra="ignore")

    images: Count
    median: NonNegative
    quartiles: tuple[NonNegative, NonNegative]


class Attack(Part):
    """The output of `lipshift attack --json`, less the keys that a card has no use for."""

    model_config = ConfigDict(extra="ignore")

    images: Count
    eps: NonNegative
    clean: Share
    vra: Share
    robust: Share
    broken_certificates: Annotated[int, Field(ge=0)]
    attacks: tuple[str, ...]
    certified_attacked: bool = True
    weights_sha256: Digest
    tightness: Tightness | None = None

    @field_validator("tightness", mode="before")
    @classmethod
    def _none_without_images(cls, value: Any) -> Any:
        return None if isinstance(value, dict) and value.get("images") == 0 else value


class Stage(Part):
    """One training run: a shipped recipe and what was changed in it, or else all of its settings."""

    seconds: NonNegative
    recipe: Name | None = None
    settings: dict[Name, Any] = {}


class CardRecord(Part):
    format_version: Literal[1] = 1
    name: Name
    """The architecture, with its tag if these weights ship in the package."""
    parameters: Count
    input_size: tuple[Count, Count, Count]
    value_range: tuple[float, float] | None = None
    classes: tuple[str, ...]
    license: Name
    lipschitz: NonNegative
    weights_sha256: Digest
    """Of the weights as loaded: `weights_digest`."""
    file_sha256: Digest
    dataset: str | None = None
    """A key of `DATASETS`. Any other data has only a local path for a name, and that stays off the card."""
    accuracy: Accuracy | None = None
    attack: Attack | None = None
    stages: tuple[Stage, ...] = ()
    hardware: str = ""
    note: str = ""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.dataset is not None and self.dataset not in DATASETS:
            raise ValueError(f"dataset must be one of {', '.join(DATASETS)}")
        return self

    def replace(self, **changes: Any) -> Self:
        """Unlike `model_copy`, this validates."""
        return type(self)(**{**dict(self), **changes})
