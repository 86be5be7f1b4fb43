"""Choosing a file's columns and loading them as a Dataset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from qsl.chats import (
    Chat,
    chats_in,
    holds_chats,
    prompts_in,
    recorded_answers,
    refuse_blank,
    refuse_unread_columns,
)
from qsl.dataset import Dataset, flatten
from qsl.errors import InputError
from qsl.files import reading, sha256_of, user_path
from qsl.readers import read_table
from qsl.table import PROMPT_COLUMNS, REFERENCE_COLUMNS, TOKEN_COLUMNS, Table
from qsl.template import PromptTemplate
from qsl.token_check import check_tokens
from qsl.tokenizer import Tokenizer, tokenise


@dataclass(frozen=True)
class Columns:
    """Which columns to read. None means the first of the official names that the file has."""

    tokens: str | None = None
    text: str | None = None
    reference: str | None = None
    kind: str | None = None  # has no default: only some benchmarks mix tasks
    prompt: str | None = None  # a template over several columns, in place of `text`


_OFFICIAL = Columns()


def load_dataset(
    path: str | Path,
    columns: Columns = _OFFICIAL,
    *,
    tokenizer: Callable[[], Tokenizer] | None = None,
    chat_template: bool = False,
    max_prompt_tokens: int | None = None,
    trust_pickle: bool = False,
    tokenizer_file: Path | None = None,
) -> Dataset:
    """`tokenizer` is a factory, called only if prompts are read as text.

    Tokens that have their text beside them are checked against `tokenizer_file`, a model's tokenizer.json.
    """
    path = user_path(path)
    table = read_table(path, trust_pickle=trust_pickle, names=column_names(columns))
    asks_for_text = (columns.text or columns.prompt) and not columns.tokens
    token_column = None if asks_for_text else choose_column(table, columns.tokens, TOKEN_COLUMNS)
    text_column = choose_column(table, columns.text, PROMPT_COLUMNS)
    reference_column = choose_column(table, columns.reference, REFERENCE_COLUMNS)

    if token_column is not None:
        with reading(path):
            prompts = table.token_ids(token_column)
        notes = check_tokens(table, prompts, tokenizer_file, text_column, tokenizer) if tokenizer_file else ()
    else:
        if not (columns.prompt or text_column):
            raise table.lacks(
                f"column of tokens ({', '.join(TOKEN_COLUMNS)}) or text ({', '.join(PROMPT_COLUMNS)}), "
                "which `sut prepare FILE --prompt '{column}'` makes from others"
            )
        chats, notes = written_prompts(table, columns), ()
        if tokenizer is None:
            raise InputError(f"{path} has text but no tokens, so it needs a model's tokenizer")
        tokenised = tokenise(chats, tokenizer(), chat_template=chat_template)
        name = text_column or "prompt"
        prompts = replace(table, columns={name: tokenised}).token_ids(name)
    prompts = [prompt[:max_prompt_tokens] for prompt in prompts]

    try:
        references, reference_error = _references(table, reference_column, text_column), ""
    except InputError as error:
        references, reference_error = None, str(error)
    with reading(path):
        kinds = _kinds(table, columns)
        return Dataset(
            path, sha256_of(path), *flatten(prompts), references, reference_error, kinds, table.notes + notes
        )


def load_references(
    path: str | Path, columns: Columns = _OFFICIAL, *, trust_pickle: bool = False
) -> list[str]:
    return load_answer_key(path, columns, trust_pickle=trust_pickle)[0]


def load_answer_key(
    path: str | Path, columns: Columns = _OFFICIAL, *, trust_pickle: bool = False
) -> tuple[list[str], list[str] | None]:
    """Each row's reference and, if `columns` names one, its kind."""
    table = read_table(user_path(path), trust_pickle=trust_pickle, names=column_names(columns))
    reference_column = choose_column(table, columns.reference, REFERENCE_COLUMNS)
    chat_column = None if reference_column else choose_column(table, columns.text, PROMPT_COLUMNS)
    return _references(table, reference_column, chat_column), _kinds(table, columns)


def load_row_ids(path: str | Path, *, trust_pickle: bool = False) -> list[str] | None:
    """The column `id`, if there is one. A row that has none gets an empty one."""
    table = read_table(user_path(path), trust_pickle=trust_pickle, names=["id"])
    column = table.find("id")
    return [cell if isinstance(cell, str) else "" for cell in table.cells(column)] if column else None


def column_names(columns: Columns) -> list[str | None]:
    in_template = PromptTemplate(columns.prompt).names if columns.prompt else []
    return [columns.tokens, columns.text, columns.reference, columns.kind, *in_template]


def choose_column(table: Table, given: str | None, official: tuple[str, ...]) -> str | None:
    return table.find(*official) if given is None else table.require(given)


def written_prompts(table: Table, columns: Columns) -> list[Chat]:
    """Each row's prompt before it is tokenised."""
    if columns.prompt:
        chats = [Chat.of(text) for text in PromptTemplate(columns.prompt).fill(table)]
    elif column := choose_column(table, columns.text, PROMPT_COLUMNS):
        chats = prompts_in(table, column)
        if not columns.text:
            refuse_unread_columns(table, column, chats)
    else:
        raise table.lacks(f"text column ({', '.join(PROMPT_COLUMNS)}), so it needs --prompt '{{column}}'")
    refuse_blank(chats, table.source, table.lines)
    return chats


def _kinds(table: Table, columns: Columns) -> list[str] | None:
    return table.texts(table.require(columns.kind)) if columns.kind else None


def _references(table: Table, column: str | None, chat_column: str | None) -> list[str]:
    if column is not None:
        return table.texts(column)
    chats = chats_in(table, chat_column) if chat_column and holds_chats(table, chat_column) else []
    if answers := recorded_answers(chats):
        return answers
    raise table.lacks(f"column of reference answers ({', '.join(REFERENCE_COLUMNS)})")
