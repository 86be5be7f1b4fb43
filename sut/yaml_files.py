"""Reading a user's YAML file against its schema."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from qsl import InputError
from qsl.files import MAX_SETTINGS_BYTES, read_text, reading
from sut.redaction import remember

MAX_DEPTH = 32
MAX_VALUES = 20_000
MOST_ERRORS = 10
# Values stay text until the schema gives their type. To YAML 2.10 is 2.1, 0600 is 384 and no is False.
_IMPLICIT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "merge")}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


Schema = TypeVar("Schema", bound=Section)


class _Loader(yaml.SafeLoader):
    """Holds a file to the limits as it is parsed, and refuses a key that would replace an earlier one."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[Any, int] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return tag if kind is not yaml.ScalarNode or tag in _IMPLICIT_TAGS else self.DEFAULT_SCALAR_TAG

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        if self._depth == MAX_DEPTH:
            raise _error(f"it is nested deeper than the limit of {MAX_DEPTH} levels", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias counts as all that it stands for. One inside its own anchor has no size yet, and no end.
        self._values += self._sizes.get(node, MAX_VALUES + 1) if isinstance(event, yaml.AliasEvent) else 1
        self._sizes[node] = self._values - before
        if self._values > MAX_VALUES:
            raise _error(f"it has more than the limit of {MAX_VALUES:,} values", event.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                raise _error(f"{key.value} is already set on line {lines[key.value]}", key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


def read_yaml(path: Path, schema: type[Schema], kind: str) -> Schema:
    text = read_text(path, MAX_SETTINGS_BYTES)
    with reading(path):
        try:
            loader = _Loader(text)
            root = loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise InputError(f"{path} is no valid {kind}: the file must hold `key: value` lines.")
            remember(content := loader.construct_document(root))
            return schema.model_validate(content)
        except yaml.MarkedYAMLError as error:
            parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
            causes = (f"line {mark.line + 1}: {cause}" if mark else cause for cause, mark in parts if cause)
            raise InputError(f"{path} cannot be read as YAML: {', '.join(causes)}.") from error
        except ValidationError as error:
            errors = (
                f"{_place(root, problem['loc'])}: {problem['msg']}"
                for problem in error.errors()[:MOST_ERRORS]
            )
            raise InputError(f"{path} is no valid {kind}. {'; '.join(errors)}.") from error


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _place(node: yaml.Node | None, keys: Sequence[int | str]) -> str:
    """The dotted name, after the line of as much of it as the file has."""
    line = ""
    for wanted in keys:
        if isinstance(node, yaml.MappingNode):
            named = [(key, value) for key, value in node.value if key.value == wanted]
        elif isinstance(node, yaml.SequenceNode):
            named = [(item, item) for index, item in enumerate(node.value) if index == wanted]
        else:
            named = []
        if not named:
            break
        key, node = named[-1]
        line = f"line {key.start_mark.line + 1}, "
    return line + (".".join(map(str, keys)) or "the file")
