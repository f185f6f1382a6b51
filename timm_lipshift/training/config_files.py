"""Read a config from YAML and `key=value` overrides, and say plainly what is wrong with one."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from .config import TrainConfig
from .yaml_values import is_text, parse, typed

_MOST_BYTES = 64 * 1024
_PACKAGE = Path(__file__).parent.parent


def shipped_configs() -> dict[str, Path]:
    """Map each shipped recipe's name to its file, in a wheel or a checkout."""
    folder = _PACKAGE / "train_configs"
    folder = folder if folder.is_dir() else _PACKAGE.parent / "train_configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path | TrainConfig, overrides: Iterable[str] = ()) -> TrainConfig:
    """Load a shipped recipe by name, or a YAML file, and apply overrides such as `optimizer.lr=1e-3`."""
    values = (
        flatten(source.model_dump())
        if isinstance(source, TrainConfig)
        else read_values(source, shipped_configs())
    )
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"Expected key=value, such as optimizer.lr=1e-3; got {override!r}")
        as_written = is_text(key) and text != "null"
        values[key] = text if as_written else typed(key, parse(text, f"The value of {key}"))
    return _validate(values)


def with_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """Give a checked copy with these dotted keys changed."""
    return _validate({**flatten(config.model_dump()), **values})


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn sections into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        for repeated in inner.keys() & flat.keys():
            raise InputError(f"The config sets {repeated} twice")
        flat |= inner
    return flat


def read_values(source: str | Path, shipped: Mapping[str, Path]) -> dict[str, Any]:
    """Read a YAML file, or one of the shipped ones by name, into dotted keys."""
    path = shipped.get(str(source), Path(source).expanduser())
    if not path.is_file():
        nearest = get_close_matches(str(source), shipped, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Shipped: {', '.join(shipped)}"
        raise InputError(f"No config file or shipped recipe is named {str(source)!r}. {hint}")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is too large for a config (over {_MOST_BYTES // 1024} KiB)")
    values = parse(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines")
    # A sweep lists a key's values under `vary`.
    return {key: typed(key.removeprefix("vary."), value) for key, value in flatten(values).items()}


def _validate(values: dict[str, Any]) -> TrainConfig:
    if values.get("format_version", 1) != 1:
        raise InputError(f"This config has format {values['format_version']!r}; upgrade timm-lipshift")
    known = flatten(TrainConfig().model_dump())
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key in known:
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        elif not (value is None and key in TrainConfig.model_fields):  # an empty section is fine
            raise InputError(f"Unknown config key {key!r}. Did you mean {_nearest_key(key, known)}?")
    try:
        return TrainConfig.model_validate(nested)
    except ValidationError as error:
        raise InputError(f"Bad config: {'; '.join(_problems(error, known))}") from None


def _nearest_key(key: str, known: Mapping[str, Any]) -> str:
    key = {"learning_rate": "lr"}.get(key.rpartition(".")[2], key)
    inside = [name for name in known if name.startswith(f"{key}.")]
    by_last_part = {name.rpartition(".")[2]: name for name in known}
    nearest = inside or get_close_matches(key, known, n=1, cutoff=0.8)
    return (
        nearest[0]
        if nearest
        else by_last_part[get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0)[0]]
    )


def _problems(error: ValidationError, known: Mapping[str, Any]) -> Iterator[str]:
    for problem in error.errors():
        place = [str(part) for part in problem["loc"]]
        message = problem["msg"].removeprefix("Value error, ")
        if place:
            key = place[0] if place[0] in known else ".".join(place[:2])
            message = f"{key} is {problem['input']!r}, but {message[0].lower()}{message[1:]}"
        yield message
