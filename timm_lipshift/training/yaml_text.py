"""Read YAML with every scalar as the text that was written, and sections as dotted keys."""

from typing import Any

import yaml

from ..errors import InputError

_MOST_NESTING = 8


def read_yaml(text: str | bytes, what: str) -> Any:
    """Only `null` and its other spellings are interpreted. No object is ever constructed."""
    visited: set[yaml.Node] = set()
    too_deep = InputError(f"{what} uses YAML aliases, or nests deeper than {_MOST_NESTING} levels")

    def value_of(node: yaml.Node, depth: int) -> Any:
        if node in visited or depth > _MOST_NESTING:  # aliases can make a small file stand for a huge one
            raise too_deep
        visited.add(node)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        flat: dict[str, Any] = {}
        for key, item in node.value:
            name, value = str(value_of(key, depth + 1)), value_of(item, depth + 1)
            inner = {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
            for repeated in inner.keys() & flat.keys():
                raise InputError(f"{what}, line {key.start_mark.line + 1}: {repeated} is set twice")
            flat |= inner
        return flat

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise too_deep from None
    except yaml.YAMLError as error:
        raise InputError(f"{what} is not valid YAML: {' '.join(str(error).split())}") from None
    return value_of(root, 0) if root else None
