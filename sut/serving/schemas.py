"""What a tool's JSON Schema says of each argument's type, for models that write a text without quotes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any

from sut.serving.families import Json

MOST_CASES = 1024  # that are looked at. Unions within unions multiply
# In the order in which the parser tries them on a text.
TYPES = ("object", "array", "null", "integer", "number", "boolean", "string")
_OWN = ("properties", "required", "additionalProperties")
_TYPE_OF = dict(zip((dict, list, type(None), int, float, bool, str), TYPES, strict=True))


def alternatives(schema: Any, root: Json, followed: set[str] | None = None) -> Iterator[Json]:
    """Its cases, each with one `type` or none. pydantic nests a model or an enum by $ref."""
    followed = set() if followed is None else followed
    if not isinstance(schema, dict):
        yield {}
    elif isinstance(path := schema.get("$ref"), str):
        if path not in followed:
            followed.add(path)
            target = reduce(_child, path.split("/")[1:], root)
            yield from alternatives(_joined(schema, "$ref", target), root, followed)
    elif key := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
        for case in schema[key]:
            yield from alternatives(_joined(schema, key, case), root, followed)
    elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
        yield from alternatives(_joined(schema, "allOf", parts[0]), root, followed)
    elif isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        yield from ({"type": _TYPE_OF[type(value)], "const": value} for value in values)
    elif isinstance(kinds := schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in kinds)
    else:
        yield schema


def _child(node: Any, step: str) -> Any:
    if isinstance(node, list):
        node = {str(place): each for place, each in enumerate(node)}
    return node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None


def _joined(schema: Json, key: str, part: Any) -> Json:
    beside = {name: value for name, value in schema.items() if name != key}
    return beside | part if isinstance(part, dict) else beside


def unwrapped(parameters: Json) -> Json:
    """With its properties at the top. pydantic gives a recursive model as a $ref alone."""
    cases = list(islice(alternatives(parameters, parameters), 2))
    return cases[0] if len(cases) == 1 and parameters.keys().isdisjoint(_OWN) else parameters


def with_plain_types(function: Json) -> Json:
    """For transformers' parser, which types an argument by its schema, but follows no $ref or enum."""
    root, properties = unwrapped(function["parameters"]), {}
    for name, schema in dict(root.get("properties") or {}).items():
        cases = list(islice(alternatives(schema, root), MOST_CASES))
        stated = [case.get("type") for case in cases]
        kinds = [kind for kind in TYPES if kind in stated or (None in stated and kind in TYPES[:2])]
        properties[name] = {"type": kinds, "nullable": any(case.get("nullable") for case in cases)}
    return {"name": function["name"], "parameters": {"properties": properties}}
