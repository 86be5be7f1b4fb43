"""How a model writes its reasoning and its calls, which its chat template shows. The forms are in YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import yaml

Json = dict[str, Any]
REASONING, CALLS, CONTENT = "reasoning_content", "tool_calls", "content"
LONGEST_HEAD = 512  # characters. It is looked for anew after each token


@dataclass(frozen=True)
class Spelling:
    """The one way in which a constrained answer is written. families.yaml explains the fields."""

    thought: str = "<think>$text</think>"
    answer: str = "$text"
    no_text: str = ""
    calls: Sequence[str] = ("$calls",)
    between: str = ""
    call: str = ""
    text: str = ""
    value: str = ""
    comma: str = ""

    def written(self, calls: list[tuple[str, Json]]) -> str:
        """Calls by name and arguments, in a family that writes those as JSON."""
        before, after = self.call.split("$arguments")
        each = (
            before.replace("$name", name) + json.dumps(given, ensure_ascii=False) + after
            for name, given in calls
        )
        # Templates drop all that precedes this mark, and JSON has another way to spell it.
        return self.calls[0].replace("$calls", self.between.join(each)).replace("</think>", r"<\/think>")


@dataclass(frozen=True)
class Family:
    name: str
    marks: list[str]
    fields: dict[str, Json]
    call: Json
    writes: Spelling
    thought: str | None = None
    handover: tuple[str, ...] = ()
    history: str = REASONING
    one_call: bool = False
    lists_tools: bool = True

    def answer_template(self, reasons: bool, calls: bool) -> Json:
        """It leaves each call as text, so that one which is malformed cannot stop the parser."""
        wanted = {REASONING: reasons, CALLS: calls, CONTENT: True}
        return _template({name: field for name, field in self.fields.items() if wanted[name]})

    def call_template(self) -> Json:
        shape = {"function": {"name": "{name}", "arguments": "{content}"}}
        return _template({"call": self.call | {"transform": shape}})

    def call_head(self, text: str) -> re.Match[str] | None:
        """The start of a call, once that holds the tool's whole `name`."""
        return re.match(self.call["open_pattern"], text[:LONGEST_HEAD])

    def has_whole_markup(self, rest: str, is_closed: bool) -> bool:
        """Of what follows a call's head. The parser would pass over an unfinished tag in silence."""
        if not (end := re.search(self.call.get("close_pattern", r"\Z"), rest)):
            return False
        if self.call["content"] == "json":  # which shows by itself whether it is whole
            return True
        tag = self.call["content_args"]["tag_pattern"]
        return is_closed and not re.sub(tag, "", rest[: end.start()], flags=re.DOTALL).strip()

    def spelling(self, reasons: bool, calls: bool) -> str:
        """A text that holds each special token which the parser must see."""
        templates = [self.answer_template(reasons, calls), self.call if calls else {}]
        return json.dumps(templates, ensure_ascii=False).replace("\\", "")


def _template(fields: dict[str, Json]) -> Json:
    return {"start_anchor_pattern": r"\A", "fields": fields}


@cache
def families() -> list[Family]:
    text = resources.files("sut.serving").joinpath("families.yaml").read_text("utf-8")
    return [Family(**entry | {"writes": Spelling(**entry["writes"])}) for entry in yaml.safe_load(text)]


def family_of(chat_template: str) -> Family | None:
    """Not by the model's type, since a distilled model is of one family and writes like another."""
    unescaped = chat_template.replace("\\", "")
    return next((each for each in families() if all(mark in unescaped for mark in each.marks)), None)
