"""Load a config from a shipped recipe or a file, through its bases, and apply `key=value` overrides."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..errors import InputError
from .config import TrainConfig, check_format, flatten, validated
from .yaml_text import read_yaml

_MOST_BYTES = 64 * 1024
_IN_WHEEL = Path(__file__).parents[1] / "train_configs"
_FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "train_configs"


def shipped_configs() -> dict[str, Path]:
    """Map each shipped recipe's name to its file."""
    paths = (path for path in _FOLDER.rglob("*.yaml") if path.parent.name != "sweeps")
    return dict(sorted((path.stem, path) for path in paths))


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("sweeps/*.yaml"))}


def load_config(source: str | Path | TrainConfig, overrides: Iterable[str] = ()) -> TrainConfig:
    """Load a shipped recipe by name, or a YAML file, and apply overrides such as `optimizer.lr=1e-3`.

    A file's `base` names a recipe, or a file beside it, that gives the settings which it leaves out.
    """
    values = flatten(source.model_dump()) if isinstance(source, TrainConfig) else _read_with_bases(source)
    return validated(values | overridden(overrides))


def overridden(overrides: Iterable[str]) -> dict[str, str | None]:
    """Give the keys that these `key=value` words set, each with its text."""
    values: dict[str, str | None] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"Expected key=value, such as optimizer.lr=1e-3; got {override!r}")
        values[key] = None if text == "null" else text
    return values


def read_values(source: str | Path, shipped: Mapping[str, Path]) -> dict[str, Any]:
    """Read a YAML file, or one of the shipped ones by name, into dotted keys."""
    path = _path_of(source, shipped)
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is too large for a config (over {_MOST_BYTES // 1024} KiB)")
    values = read_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines")
    check_format(values)
    return values


def _read_with_bases(source: str | Path) -> dict[str, Any]:
    shipped, values = shipped_configs(), dict[str, Any]()
    chain = [_path_of(source, shipped)]
    while True:
        own = read_values(chain[-1], {})
        base = own.pop("base", None)
        values = own | values
        if base is None:
            return values
        chain.append(_path_of_base(base, chain[-1], shipped))
        if any(chain[-1].samefile(earlier) for earlier in chain[:-1]):
            raise InputError(f"The configs' bases form a cycle: {' -> '.join(map(str, chain))}")


def _path_of_base(base: object, child: Path, shipped: Mapping[str, Path]) -> Path:
    if not isinstance(base, str):
        raise InputError(f"In {child}, base must name one recipe or file; got {base!r}")
    path = shipped.get(base, child.parent / Path(base).expanduser())
    if not path.is_file():
        raise InputError(
            f"{child} has the base {base!r}, which is neither a shipped recipe nor a file beside it. "
            + _nearest_recipe(base, shipped)
        )
    return path


def _path_of(source: str | Path, shipped: Mapping[str, Path]) -> Path:
    path = shipped.get(str(source), Path(source).expanduser())
    if not path.is_file():
        hint = _nearest_recipe(str(source), shipped)
        raise InputError(f"No config file or shipped recipe is named {str(source)!r}. {hint}")
    return path


def _nearest_recipe(name: str, shipped: Mapping[str, Path]) -> str:
    nearest = get_close_matches(name, shipped, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Shipped: {', '.join(shipped)}"
