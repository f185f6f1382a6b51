"""What this package depends on, as `pyproject.toml` declares it."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from .terminal import command_line

_NAME = "timm-lipshift"
_PROJECT_FILE = Path(__file__).parents[2] / "pyproject.toml"


def requirements(extra: str = "") -> list[Requirement]:
    """Give what a plain install needs, or what an `extra` adds. A bare copy of the package gives nothing."""
    # A checkout's own file is newer than an editable install's record.
    text = _PROJECT_FILE.read_text(encoding="utf-8") if _PROJECT_FILE.is_file() else ""
    if (project := tomllib.loads(text).get("project", {})).get("name") == _NAME:
        lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
        return list(map(Requirement, lines))
    recorded = map(Requirement, metadata.requires(_NAME) or []) if installed_version(_NAME) else []
    return [one for one in recorded if (one.marker.evaluate({"extra": extra}) if one.marker else not extra)]


def how_to_install(extra: str) -> str:
    """Name the extra's own packages: an index has nothing, or a stranger's package, under our name."""
    packages = [f"{one.name}{one.specifier}" for one in requirements(extra)] or [f".[{extra}]"]
    return f"Install the `{extra}` extra with: {command_line(['pip', 'install', *packages])}"


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
