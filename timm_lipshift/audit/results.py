"""A run's `results.json`, and what it says about how to measure the run's model."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..data import HELD_OUT, NAMES, UNSPLIT
from ..errors import InputError
from ..proof import DEFAULT_EPS
from .records import Recall

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
"""Safe as it stands in code, in a command and in Markdown's backticks."""


class Teaching(BaseModel):
    name: str
    is_local: bool = True
    kept: int
    input_size: tuple[int, ...] | None = None


class RunResults(BaseModel):
    """What is read of a `results.json`. The first ones lacked the keys that default to None."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model: str
    data: str
    split: Name
    images: Count
    eps: NonNegative
    lipschitz: NonNegative
    clean: Share
    vra: Share
    training_seconds: NonNegative
    runtime: dict[str, Any] = {}
    history: list[dict[str, Any]] = []
    weights_sha256: str | None = None
    data_path: str | None = None
    labels: str | None = None
    groups: str | None = None
    group_count: Count | None = None
    recall: Recall | None = None
    fine_tuned_from: dict[str, Any] | None = None
    teacher: Teaching | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            # pydantic's own parser refuses the escapes of a path that is not UTF-8.
            return cls.model_validate(json.loads(path.read_bytes()))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            raise unusable(path, error) from None
        except ValueError as error:
            raise InputError(f"Cannot use {path}: its content: Invalid JSON: {error}") from None

    @property
    def source(self) -> str:
        """Where its images are, from any working directory."""
        return self.data_path if self.data_path and Path(self.data_path).exists() else self.data

    def was_on(self, data: str | Path) -> bool:
        return place_of(data) == place_of(self.source)

    def caveat(self, data: str | Path, split: str, images: int | None) -> str:
        """Say whether training images may be among those measured. A sample has no count of `images`."""
        is_own, advice = self.was_on(data), f"The run itself was measured with --split {self.split}"
        if split in ("train", UNSPLIT) and is_own:
            return f"Split '{split}' holds the run's training images, which flatter it. {advice}"
        if split in ("train", UNSPLIT) and self.data not in NAMES:
            return f"If these include training images, from {self.source}, they flatter the run. {advice}"
        if split == HELD_OUT and is_own and images not in (None, self.images):
            return (
                f"{images:,} images are held out now, and {self.images:,} were in the run. "
                "The data has changed, so some may be training images"
            )
        return ""


def unusable(path: Path, error: ValidationError) -> InputError:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"])) or "its content"
    return InputError(f"Cannot use {path}: {place}: {problem['msg']}")


def place_of(data: str | Path) -> str:
    """Give a named set's name, or else a path that means the same everywhere."""
    return str(data if data in NAMES else Path(data).expanduser().resolve())


def read_run(folder: Path) -> RunResults | None:
    try:
        return RunResults.read(folder / "results.json")
    except InputError:
        return None


def run_of(source: str, sha256: str) -> RunResults | None:
    """Give the run around a `local-dir:` export, unless the folder has had other weights since."""
    prefix, _, folder = source.partition(":")
    run = read_run(Path(folder).resolve().parent) if prefix == "local-dir" else None
    return run if run and run.weights_sha256 in (None, sha256) else None


def default_eps(run: RunResults | None) -> float:
    return run.eps if run else DEFAULT_EPS
