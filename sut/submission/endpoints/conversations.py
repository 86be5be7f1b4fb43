"""Recorded conversations, which the client replays turn by turn. The file has a row for each message."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.readers import read_table
from sut.workloads.demo import demo_rows

Row = dict[str, Any]
OPENING_TURNS = 2  # the second has a call and its result in its history
MADE_UP, MADE_UP_TURNS = 8, 3
_ASKING = ("user", "tool")  # the client sends a request after each such row
_WITH_TEXT = ("system", "content", "reasoning_content", "tool_results", "tool_calls", "function", "arguments")
_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_BASH = {"type": "function", "function": {"name": "bash", "description": "Runs it.", "parameters": _COMMAND}}


@dataclass(frozen=True)
class Conversations:
    recorded: list[list[Row]]

    @classmethod
    def read(cls, path: Path) -> Conversations:
        table = read_table(path, trust_pickle=False) if path.suffix == ".jsonl" else None
        if table is None or not {"conversation_id", "turn", "role"} <= table.columns.keys():
            raise InputError(
                f"{path} holds no recorded conversations. They are a .jsonl file with a row for each "
                "message, which has a conversation_id, a turn and a role."
            )
        by_id: dict[str, list[Row]] = {}
        for cells in zip(*table.columns.values(), strict=True):
            row = {key: cell for key, cell in zip(table.columns, cells, strict=True) if cell is not None}
            if "conversation_id" in row:  # the others describe the file
                by_id.setdefault(str(row["conversation_id"]), []).append(row)
        if not (found := cls(list(by_id.values()))).turns:
            raise InputError(f"{path} has no row whose role is user.")
        return found

    @classmethod
    def made_up(cls) -> Conversations:
        def rows(name: str, task: str, output: str) -> Iterator[Row]:
            yield {"role": "user", "system": "Use the shell.", "content": task, "tools": [_BASH]}
            for step in range(MADE_UP_TURNS):
                function = {"name": "bash", "arguments": json.dumps({"command": f"cat {name}.py"})}
                call = {"id": f"call{step}", "type": "function", "function": function}
                yield {"role": "assistant", "tool_calls": [call]}
                yield {"role": "tool", "tool_results": [{"tool_call_id": call["id"], "content": output}]}

        recorded = []
        for number, (task, output) in enumerate(demo_rows()[:MADE_UP]):
            *answered, _ = enumerate(rows(name := f"task{number}", task, output), 1)
            recorded.append([{"conversation_id": name, "turn": turn, **row} for turn, row in answered])
        return cls(recorded)

    @property
    def turns(self) -> int:
        return sum(row.get("role") in _ASKING for rows in self.recorded for row in rows)

    @property
    def opening(self) -> Conversations:
        """The first turns of one that begins with a call, if any does."""
        return Conversations([max(self.recorded, key=_begins_with_call)[: 2 * OPENING_TURNS]])

    @property
    def begins_with_call(self) -> bool:
        return any(map(_begins_with_call, self.recorded))

    @property
    def longest_prompt(self) -> str:
        """Its text, without what a chat template adds. The rules have earlier reasoning kept."""

        def text(rows: list[Row]) -> str:
            end = max((at for at, row in enumerate(rows, 1) if row.get("role") in _ASKING), default=0)
            return "\n".join(_texts(rows[:end]))

        return max(map(text, self.recorded), key=len)

    def lines(self) -> str:
        return "".join(json.dumps(row) + "\n" for rows in self.recorded for row in rows)


def _begins_with_call(rows: list[Row]) -> bool:
    return any(row.get("tool_calls") for row in rows[:2])


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, list):
        return [text for each in cell for text in _texts(each)]
    if isinstance(cell, dict):
        return _texts([cell.get(key) for key in _WITH_TEXT])
    return [cell] if isinstance(cell, str) else []
