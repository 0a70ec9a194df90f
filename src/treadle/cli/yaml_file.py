"""Reads YAML, without three of its traps."""

from typing import Any, Self

import yaml

from treadle.errors import ConfigError


class _WrittenFloat(float):
    """As text it is what the file says, so that a revision such as 1.10 does not become 1.1."""

    _text: str

    def __new__(cls, value: float, text: str) -> Self:
        number = super().__new__(cls, value)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would silently take the last of two equal keys."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def integer(self, node: yaml.ScalarNode) -> int | str:
        """A key or a commit such as 0123456 is not an octal number."""
        return node.value if len(node.value) > 1 and node.value.startswith("0") else self.construct_yaml_int(node)

    def real(self, node: yaml.ScalarNode) -> float:
        return _WrittenFloat(self.construct_yaml_float(node), node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.real)


def parse_yaml(text: str, file_name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file_name} is not valid YAML{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file_name} is not valid YAML: {error}") from None
