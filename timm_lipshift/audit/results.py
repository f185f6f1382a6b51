"""What the run that trained a model says about how to measure it."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..data.listing import UNSPLIT
from ..data.sources import NAMES
from ..data.splits import HELD_OUT
from ..models.base import DEFAULT_EPS


class Run(BaseModel):
    """Part of a `results.json`. The first ones had no hash, absolute path or choice of labels."""

    data: str
    data_path: str | None = None
    labels: str | None = None
    eps: float
    split: str
    images: int
    history: list[dict[str, Any]]
    weights_sha256: str | None = None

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


def place_of(data: str | Path) -> str:
    """Give a named set's name, or else a path that means the same everywhere."""
    return str(data if data in NAMES else Path(data).expanduser().resolve())


def read_run(folder: Path) -> Run | None:
    try:
        return Run.model_validate(json.loads((folder / "results.json").read_bytes()))
    except (OSError, ValueError):
        return None


def run_of(source: str, sha256: str) -> Run | None:
    """Give the run around a `local-dir:` export, unless the folder has had other weights since."""
    prefix, _, folder = source.partition(":")
    run = read_run(Path(folder).resolve().parent) if prefix == "local-dir" else None
    return run if run and run.weights_sha256 in (None, sha256) else None


def default_eps(run: Run | None) -> float:
    return run.eps if run else DEFAULT_EPS
