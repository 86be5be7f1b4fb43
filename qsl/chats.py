"""Prompts as people write them: a text, or a chat as MT-bench, OpenAI or ShareGPT lay it out."""

from __future__ import annotations

import ast
import json
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from qsl.errors import InputError
from qsl.files import format_suffix, read_text
from qsl.readers import SUFFIXES, read_table
from qsl.table import CHAT_COLUMNS, PROMPT_COLUMNS, TOKEN_COLUMNS, Table, row_error, spelling
from qsl.wording import counted

_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model"], "assistant"),
    "system": "system",
    "developer": "developer",
}
_MOST_FAULTS = 0.1  # of the conversations. Without more, the rest would be other traffic
# These often hold a part of the prompt, though never all of it.
_PART_COLUMNS = (
    "instruction",
    "context",
    "system",
    "system_prompt",
    "question",
    "query",
    "passage",
    "article",
    "document",
    "choices",
    "options",
)


class ChatMessage(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    messages: tuple[ChatMessage, ...]  # they end with the user's
    answer: str | None = None  # the recorded reply to the last of them

    @classmethod
    def of(cls, turns: str | Sequence[str]) -> Chat:
        return cls(
            tuple(ChatMessage("user", turn) for turn in ([turns] if isinstance(turns, str) else turns))
        )

    @property
    def turns(self) -> list[str]:
        return [content for role, content in self.messages if role == "user"]

    def replayed(self, answers: Sequence[str]) -> Chat:
        """With these answers in place of the recorded ones, up to the first turn that has none."""
        messages: list[ChatMessage] = []
        turn = 0
        for message in self.messages:
            if message.role != "assistant" or not turn:
                messages.append(message)
            if message.role == "user":
                if turn == len(answers):
                    break
                messages.append(ChatMessage("assistant", answers[turn]))
                turn += 1
        return Chat(tuple(messages))


def read_chats(path: Path, *, trust_pickle: bool = False) -> tuple[list[Chat], tuple[str, ...]]:
    """Chats to replay, and notes on how the file was read. A text file has a prompt on each line."""
    if format_suffix(path) in (".yaml", ".yml"):
        raise InputError(f"{path}: prompts are not read from YAML. Use JSON, or text with one on each line.")
    if format_suffix(path) not in SUFFIXES:
        return [Chat.of(line.strip()) for line in read_text(path).split("\n") if line.strip()], ()
    table = read_table(path, trust_pickle=trust_pickle)
    if not (column := table.find("turns", *PROMPT_COLUMNS)):
        raise table.lacks(f"column of prompts or chats ({', '.join(PROMPT_COLUMNS)})")
    chats, notes = chats_in(table, column), table.notes
    refuse_unread_columns(table, column, chats)
    refuse_blank(chats, table.source, table.lines)
    return chats, notes + _notes_on_answers(path, chats)


def read_conversations(path: Path, *, trust_pickle: bool = False) -> tuple[list[Chat], tuple[str, ...]]:
    """A dataset's chats, if any has several turns. Logs of real ones have a few that nobody could replay."""
    table = read_table(path, trust_pickle=trust_pickle)
    if table.find(*TOKEN_COLUMNS) or not (column := table.find(*PROMPT_COLUMNS)):
        return [], ()
    chats, faults = {}, []
    for row, cell in enumerate(table.cells(column)):
        try:
            chat = _chat(table, column, row, cell)
            if not all(turn.strip() for turn in chat.turns):
                raise table.cell_error(row, column, "has an empty turn")
            chats[row] = chat
        except InputError as error:
            faults.append(error)
    if all(len(chat.turns) == 1 for chat in chats.values()):
        return [], ()
    if len(faults) > _MOST_FAULTS * len(table):
        raise InputError(f"{faults[0]} ({len(faults):,} of {len(table):,} rows cannot be replayed)")
    kept = {name: [cells[row] for row in chats] for name, cells in table.columns.items()}
    refuse_unread_columns(replace(table, columns=kept, lines=()), column, list(chats.values()))
    notes = [f"{counted(len(faults), 'conversation')} left out. The first: {fault}." for fault in faults[:1]]
    return list(chats.values()), (*table.notes, *notes, *_notes_on_answers(path, chats.values()))


def _notes_on_answers(path: Path, chats: Iterable[Chat]) -> tuple[str, ...]:
    recorded = any(role == "assistant" for chat in chats for role, _ in chat.messages[1:])
    return (f"{path}: the model's own answers take the place of the recorded ones.",) * recorded


def chats_in(table: Table, column: str) -> list[Chat]:
    """A cell of plain text is a chat of one turn."""
    return [_chat(table, column, row, cell) for row, cell in enumerate(table.cells(column))]


def prompts_in(table: Table, column: str) -> list[Chat]:
    """Chats that each make one prompt."""
    chats = chats_in(table, column)
    for row, chat in enumerate(chats):
        if len(chat.turns) > 1 and all(role != "assistant" for role, _ in chat.messages):
            raise table.cell_error(
                row, column, "has several turns and no answers, which only `sut generate --prompts-file` runs"
            )
    return chats


def holds_chats(table: Table, column: str) -> bool:
    return _is_chat(column, table.columns[column][0])


def recorded_answers(chats: Sequence[Chat]) -> list[str] | None:
    """The references of a file of chats, if each ends with an answer."""
    answers = [chat.answer for chat in chats if chat.answer is not None]
    return answers if len(answers) == len(chats) else None


def refuse_unread_columns(table: Table, column: str, chats: Sequence[Chat]) -> None:
    """`column` was chosen by its name. Another that looks like a prompt must add nothing to its `chats`."""
    others = [
        name
        for name in table.columns
        if name != column
        and spelling(name) in PROMPT_COLUMNS + _PART_COLUMNS
        and _adds_to(chats, table, name)
    ]
    if others:
        listed = " and ".join(map(repr, others))
        template = "\\n\\n".join(f"{{{name}}}" for name in table.columns if name in (*others, column))
        raise InputError(
            f"{table.source}: prompts from column {column!r} would leave out {listed}. "
            f"Say what a prompt is made of, as in `sut prepare FILE --prompt '{template}'`, and use the file "
            "that this writes. Or rename the columns that are no part of it."
        )


def _adds_to(chats: Sequence[Chat], table: Table, column: str) -> bool:
    for row, (chat, cell) in enumerate(zip(chats, table.cells(column), strict=True)):
        try:
            parts: list[Any] = [content for _, content in _chat(table, column, row, cell).messages]
        except InputError:  # it is missing, a count, or neither a text nor a chat
            parts = [part for part in _items(cell) or [cell] if isinstance(part, str | dict | list)]
        prompt = "\n".join(content for _, content in chat.messages)
        if not isinstance(cell, Number) and any(str(part).strip() not in prompt for part in parts if part):
            return True
    return False


def refuse_blank(chats: Sequence[Chat], source: str, lines: Sequence[int] = ()) -> None:
    """Done on the text, because a BOS or a chat template would hide a blank prompt among the tokens."""
    for row, chat in enumerate(chats):
        if not (chat.turns and all(turn.strip() for turn in chat.turns)):
            raise row_error(source, row, " is an empty prompt", lines)


def _is_chat(column: str, cell: Any) -> bool:
    """Some datasets keep their messages under the name `prompt`."""
    return spelling(column) in CHAT_COLUMNS or any(isinstance(item, dict) for item in _items(cell))


def _chat(table: Table, column: str, row: int, cell: Any) -> Chat:
    if not _is_chat(column, cell):
        return Chat.of(table.text(cell, row, column))
    if not (items := _items(_parsed(cell) if isinstance(cell, str) else cell)):
        raise table.cell_error(
            row, column, f"must be a list of messages, or such JSON text: {reprlib.repr(cell)}"
        )
    messages = [_message(table, column, row, item) for item in items]
    turns = [index for index, message in enumerate(messages) if message.role == "user"]
    if not turns:
        raise table.cell_error(row, column, "has no message from the user")
    prompt, replies = messages[: turns[-1] + 1], messages[turns[-1] + 1 :]
    if any(role != "assistant" for role, _ in replies):
        raise table.cell_error(row, column, "has a system message after the user's last")
    return Chat(tuple(prompt), "\n".join(content for _, content in replies) if replies else None)


def _parsed(text: str) -> Any:
    """CSV has no lists, so they are written as JSON or, by pandas, as Python prints them."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        value = ast.literal_eval(text)
        return value if repr(value) == text else None  # NumPy prints ['a' 'b'], which would be read as ['ab']
    return None


def _message(table: Table, column: str, row: int, item: Any) -> ChatMessage:
    if not isinstance(item, dict):
        return ChatMessage("user", table.text(item, row, column))
    speaker, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise table.cell_error(
            row,
            column,
            f"has a message that is not the user's, assistant's or system's: {reprlib.repr(item)}",
        )
    # OpenAI's content may be a list of parts. One without text, such as an image, is refused.
    parts = [
        part.get("text", part) if isinstance(part, dict) else part for part in _items(content) or [content]
    ]
    return ChatMessage(role, "\n".join(table.text(part, row, column) for part in parts))


def _items(cell: Any) -> list[Any]:
    """Empty unless the cell is a list. Parquet gives arrays."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return list(cell) if isinstance(cell, list | tuple) else []
