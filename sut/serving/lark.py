"""A request's `response_format` and `tool_choice` as a grammar, in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from sut.serving.families import CALLS, Family, Json, Spelling
from sut.serving.fields import Function, JsonSchema
from sut.serving.schemas import TYPES, alternatives, unwrapped

MOST_ARGUMENTS = 64  # the bits with which llguidance tracks those that were written
_SPACE = r"\x20|\n[\x20\t]{0,40}"  # with no bound, a model that is at a loss writes spaces for ever
_ANY = "(?s:.*)"
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OF_TEXTS = {"type", "minLength", "maxLength", "pattern", "nullable"}


class Wanted(NamedTuple):
    """All that decides a grammar."""

    answer: JsonSchema | None
    family: Family | None = None
    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the reasoning
    functions: tuple[Function, ...] = ()
    must_call: bool = False
    may_repeat: bool = False


class LarkWriter:
    """Its methods give expressions, and add the rules that those need."""

    def __init__(self, wanted: Wanted, marks: dict[str, int], eos: Collection[int]) -> None:
        """`marks` are the tokens that no text can hold."""
        self._wanted, self._eos, spelt = wanted, eos, repr(wanted.family)
        self._writes = wanted.family.writes if wanted.family else Spelling()
        self._marks = {name: token for name, token in marks.items() if name in spelt}
        self._mark = re.compile(f"({'|'.join(map(re.escape, self._marks)) or '(?!)'})")
        self._rules: list[str] = []

    def lark(self) -> str:
        ways, wanted = [], self._wanted
        if wanted.answer and not wanted.must_call:
            answer = self._json(wanted.answer.definition, wanted.answer.strict)
            ways.append(self._fill(self._writes.answer, text=answer))
        if wanted.family and wanted.functions:
            ways += self._calls(wanted.family, is_free=not (ways or wanted.must_call))
        return "\n".join([f"start: {self._thought()} ({' | '.join(ways)})", *self._rules])

    def _rule(self, body: str, name: str = "r", options: str = "") -> str:
        """A name in capitals makes it a terminal."""
        name += str(len(self._rules))
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._mark.split(text))
        return " ".join(
            f"<[{self._marks[each]}]>" if each in self._marks else _quoted(each) for each in pieces
        )

    def _fill(self, form: str, **parts: str) -> str:
        pieces = re.split(f"\\$({'|'.join(parts)})", form)
        return " ".join(
            parts[each] if place % 2 else self._literal(each) for place, each in enumerate(pieces)
        )

    def _json(self, schema: Json, is_strict: bool) -> str:
        options = {
            "whitespace_pattern": _SPACE,
            "json_allow_general_unicode_escapes": True,
            "lenient": not is_strict,
        }
        return self._rule(f"%json {_quoted(schema | {'x-guidance': options})}")

    def _text(self, without: str, shape: str = f"/{_ANY}/") -> str:
        """No text can hold a special token, but ordinary tokens could spell one, and mislead the parser."""
        return self._rule(f"{shape} & ~/{regex_to_lark(without)}/", "T")

    def _until(self, end: str, shape: str = f"/{_ANY}/", without: str = "") -> str:
        """A text and its end. The lexer never backs up, so the two are one terminal, as far as a mark."""
        plain, *marked = self._mark.split(end, maxsplit=1)
        text = self._text(without or _holding(marked[0] if marked else end.strip()), shape)
        ended = self._rule(f"{text} {_quoted(plain)}", "T") if plain else text
        return f"{ended} {self._literal(''.join(marked))}"

    def _thought(self) -> str:
        if not self._wanted.may_think:
            return ""
        opening, end = self._writes.thought.split("$text")
        rest = f"{self._until(end)} /\\n{{1,2}}/?"
        return rest if self._wanted.is_thinking else f"({self._literal(opening)} {rest})?"

    def _calls(self, family: Family, is_free: bool) -> list[str]:
        """If the model `is_free` to call nothing, it may write any text instead, or before its calls."""
        writes = self._writes
        call = self._rule(" | ".join(map(self._call, self._wanted.functions)))
        may_repeat = self._wanted.may_repeat and not family.one_call
        calls = f"{call} ({self._literal(writes.between)} {call})*" if may_repeat else call
        ends = [self._marks[each] for each in family.handover if each in self._marks]
        handover = "".join(f" <[{token}]>?" for token in ends if token not in self._eos)
        ways = [self._fill(form, calls=calls) + handover for form in writes.calls]
        if is_free:
            without = writes.no_text or _holding(family.fields[CALLS]["open"])
            ways.append(self._fill(writes.answer, text=self._text(without)))
            if not family.one_call:
                opening, rest = writes.calls[0].split("$calls")
                if not self._mark.search(opening or writes.call):
                    raise ValueError(
                        "the tokenizer has no token that opens a call, so tool_choice must ask for one"
                    )
                ways.append(
                    f"{self._until(opening, without=without)} {calls} {self._literal(rest)}{handover}"
                )
        return ways

    def _call(self, function: Function) -> str:
        schema, is_strict = {"type": "object"} | function.parameters, function.strict
        arguments = self._json(schema, is_strict) if not self._writes.value else self._tags(schema, is_strict)
        return self._fill(self._writes.call.replace("$name", _plain(function.name)), arguments=arguments)

    def _tags(self, schema: Json, is_strict: bool) -> str:
        """Arguments that are no JSON object, but are written one by one: in any order, and each once."""
        schema = unwrapped(schema)
        # To pass over a union would leave a call without its arguments.
        is_union = "properties" not in schema and not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf"))
        _require_known(schema, _OF_ARGUMENTS, is_strict or is_union)
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not (isinstance(properties, dict) and isinstance(required, list) and all(map(_is_text, required))):
            raise ValueError("its properties must be an object, and required a list of names")
        if len(names := list(dict.fromkeys([*required, *properties]))) > MOST_ARGUMENTS:
            raise ValueError(f"a tool of this model may have {MOST_ARGUMENTS} arguments")
        if not names:
            return ""
        tags = [self._tag(name, properties.get(name, {}), schema, is_strict) for name in names]
        rest, comma = f"rest{len(self._rules)}", self._literal(self._writes.comma)
        ways = [f"{comma} {tag} {rest}::set_bit({at}) %if bit_clear({at})" for at, tag in enumerate(tags)]
        end = f'"" %if is_ones([0:{len(set(required))}])' if required else '""'
        self._rule("\n  | ".join([end, *ways]), "rest", "::_ ")
        first = self._rule(" | ".join(f"{tag} {rest}::{1 << at:#x}" for at, tag in enumerate(tags)))
        return first if required else f"{first}?"

    def _tag(self, name: str, schema: Any, root: Json, is_strict: bool) -> str:
        writes, cases = self._writes, list(alternatives(schema, root))
        key = _quoted(name) if writes.comma and not re.fullmatch(r"\w+", name) else _plain(name)
        opening, end = writes.text.replace("$key", key).split("$value")
        ways, kinds = [], {kind for kind in TYPES if any(case.get("type", kind) == kind for case in cases)}
        # Where both are written alike, a text is never in quotes, and a value of no type is read as text.
        is_bare = writes.text == writes.value
        for case in cases:
            if case.get("type", "string") != "string":
                continue
            if "const" in case:
                ways.append(self._literal(opening + case["const"] + end))
            elif is_bare or case.keys() <= _OF_TEXTS | _NOTES:
                _require_known(case, _OF_TEXTS, is_strict)
                ways.append(f"{self._literal(opening)} {self._until(end, _shape(case))}")
            else:
                continue
            kinds.discard("string")
        if kinds and not (is_bare and all(case.get("type", "string") == "string" for case in cases)):
            value = self._json(_standing_alone(schema, root) | {"type": sorted(kinds)}, is_strict)
            ways.append(self._fill(writes.value.replace("$key", key), value=value))
        if not ways:
            raise ValueError(f"the argument {name!a} can have no value")
        return self._rule(" | ".join(ways))


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _holding(text: str) -> str:
    return _ANY + re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) + _ANY


def _plain(name: str) -> str:
    if not re.fullmatch(r'[^\s<>"{}\\]+', name):
        raise ValueError(f"the model's form of a call cannot hold the name {name[:80]!a}")
    return name


def _require_known(schema: Json, known: set[str], is_strict: bool) -> None:
    if is_strict and (unknown := schema.keys() - known - _NOTES):
        raise ValueError(f"{min(unknown)[:80]!a} has no equivalent in this model's form of a call")


def _shape(text: Json) -> str:
    least, most = text.get("minLength", 0), text.get("maxLength", "")
    if not re.fullmatch(r"\d+,\d*", lengths := f"{least},{most}"):
        raise ValueError("minLength and maxLength must be whole numbers")
    shape = rf"/[^\x01\x02]{{{lengths}}}/"  # transformers' parser keeps those two for itself
    if pattern := str(text.get("pattern", "")):
        before, after = (
            "" if tied else _ANY for tied in (pattern[0] == "^", re.search(r"(?<!\\)\$\Z", pattern))
        )
        inner = pattern[not before : len(pattern) - (not after)]
        shape += f" & /{before}(?:{regex_to_lark(inner, 'dw')}){after}/"
    return shape


def _standing_alone(schema: Any, root: Json) -> Json:
    """One argument's schema, with all that its references may point to."""
    if '"$ref":"#' not in _quoted(schema):
        return {"allOf": [schema]}
    whole = _quoted(
        {"allOf": [schema], "$defs": {"root": {key: root[key] for key in root if key in _OF_ARGUMENTS}}}
    )
    return json.loads(whole.replace('"$ref":"#', '"$ref":"#/$defs/root'))
