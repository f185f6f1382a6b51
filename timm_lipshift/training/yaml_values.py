"""Read YAML values as the key that they are for means them.

YAML 1.1 guesses from the spelling alone: `0100` is 64, `1:30` is 90, a folder named `no` is false, and `1e4`
is text.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, get_args, get_origin

import yaml

from ..errors import InputError
from .config import TrainConfig

_MOST_NESTING = 8
_MOST_DIGITS = 18


@dataclass(frozen=True)
class _Guess:
    """A scalar that YAML takes for something other than text."""

    text: str
    value: Any

    def __repr__(self) -> str:
        return self.text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets the last of two equal keys win in silence."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_guess(self, node: yaml.ScalarNode) -> _Guess | str:
        text = self.construct_scalar(node)
        if ":" in text or node.tag.endswith("timestamp"):
            return text
        if re.fullmatch(r"[-+]?[0-9][0-9_]*", text):
            return _Guess(text, int(text.replace("_", "")))
        return _Guess(text, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_guess)


def parse(text: str | bytes, what: str) -> Any:
    """Give a document whose values must each pass through `typed`."""
    try:
        depth = 0
        for event in yaml.parse(text, Loader=_Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MOST_NESTING or isinstance(event, yaml.AliasEvent):
                raise InputError(f"{what} uses YAML aliases, or nests deeper than {_MOST_NESTING} levels")
        return yaml.load(text, Loader=_Loader)
    except InputError:
        raise
    except yaml.reader.ReaderError:
        raise InputError(f"{what} is not plain text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{what}{where} is not valid YAML: {getattr(error, 'problem', error)}") from None


def typed(key: str, value: Any) -> Any:
    """Keep text as it was written, and take any spelling of a whole number for a count."""
    if isinstance(value, list):
        return [typed(key, item) for item in value]
    if not isinstance(value, _Guess | str):
        return value
    types, text = _types(key), str(value)
    if str in types:
        return text
    if int in types:
        with suppress(ArithmeticError):
            number = Decimal(text)
            if number.is_finite() and number.adjusted() < _MOST_DIGITS and number == int(number):
                return int(number)
    return value.value if isinstance(value, _Guess) else value


def is_text(key: str) -> bool:
    """Say whether a key of the config takes one piece of free text."""
    return _types(key) & {str, list} == {str}


def _types(key: str) -> set[Any]:
    """Give every type in a dotted key's annotation. Keys that the config lacks hold text."""
    annotation: Any = TrainConfig
    for part in key.split("."):
        field = getattr(annotation, "model_fields", {}).get(part)
        annotation = field.annotation if field else str
    return _types_in(annotation)


def _types_in(annotation: Any) -> set[Any]:
    own = get_origin(annotation) or annotation
    return ({own} if isinstance(own, type) else set()).union(*map(_types_in, get_args(annotation)))
