"""What this package depends on, as `pyproject.toml` declares it."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_NAME = "timm-lipshift"


def requirements() -> list[Requirement]:
    """Give what a plain install needs. A checkout's own file is newer than an editable install's record."""
    path = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(path.read_text(encoding="utf-8")).get("project", {}) if path.is_file() else {}
    lines = project["dependencies"] if project.get("name") == _NAME else metadata.requires(_NAME) or []
    return [wanted for wanted in map(Requirement, lines) if not wanted.marker or wanted.marker.evaluate()]


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
