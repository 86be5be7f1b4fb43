"""Turning rows of text into a tokenised dataset file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsl.chats import Chat, recorded_answers, refuse_blank
from qsl.dataset import Dataset
from qsl.errors import InputError
from qsl.files import format_suffix, user_path
from qsl.hub import read_hub_table
from qsl.loader import Columns, choose_column, column_names, load_dataset, written_prompts
from qsl.pickles import PICKLE_SUFFIXES, is_prepared, write_pickle
from qsl.readers import SUFFIXES, read_table
from qsl.table import REFERENCE_COLUMNS
from qsl.template import PromptTemplate
from qsl.tokenizer import Tokenizer, tokenise


def prepare(
    source: str,
    out: str | Path,
    tokenizer: Tokenizer,
    *,
    prompt: str | None,
    reference: str | None,
    chat_template: bool = True,
    split: str | None = None,
    subset: str | None = None,
    samples: int | None = None,
    overwrite: bool = False,
    trust_pickle: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Dataset:
    """`source` is a file or a hub dataset. `prompt` and `reference` default to the official columns."""
    out = _output_path(out)
    if out.exists() and user_path(source).exists() and out.samefile(user_path(source)):
        raise InputError(f"{out} is the source, whose other columns would be lost; choose another --out")
    if out.exists() and out.stat().st_size and not is_prepared(out):
        raise InputError(
            f"{out} is no prepared dataset, or was edited; move it away, or choose another --out"
        )
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists; pass --overwrite to replace it")
    if samples is not None and samples < 1:
        raise InputError(f"--samples must be at least 1, not {samples}")
    if prompt is not None:
        PromptTemplate(prompt)  # a mistake in it should not wait for a download
    columns = Columns(reference=reference, prompt=prompt)

    path = user_path(source)
    if path.is_file() or format_suffix(path) in SUFFIXES:
        if split or subset:
            raise InputError(f"{source} is a file; --split and --subset apply to hub datasets only")
        table = read_table(path, trust_pickle=trust_pickle, names=column_names(columns))
    else:
        table = read_hub_table(source, subset=subset, split=split, samples=samples)
    if samples is not None:
        table = table.head(samples)

    chats, notes = written_prompts(table, columns), table.notes
    reference_column = choose_column(table, reference, REFERENCE_COLUMNS)
    references = table.texts(reference_column) if reference_column else recorded_answers(chats)
    if references is None and any(chat.answer for chat in chats):
        notes += (f"{table.source}: not every chat ends with an answer, so no references are written.",)
    dataset = write_dataset(out, chats, references, tokenizer, chat_template=chat_template, progress=progress)
    return replace(dataset, notes=notes)


def write_dataset(
    path: str | Path,
    prompts: Sequence[str | Chat],
    references: list[str] | None,
    tokenizer: Tokenizer,
    *,
    chat_template: bool,
    progress: Callable[[int, int], None] | None = None,
) -> Dataset:
    """Write a pickle with the columns of the official llama2-70b dataset, replacing any file at `path`."""
    path = _output_path(path)
    if not prompts:
        raise InputError(f"{path}: there are no prompts to write")
    if references is not None and len(references) != len(prompts):
        raise InputError(
            f"{path}: prompts and references differ in number: {len(prompts)} and {len(references)}"
        )
    chats = [prompt if isinstance(prompt, Chat) else Chat.of(prompt) for prompt in prompts]
    refuse_blank(chats, str(path))
    tokens = tokenise(chats, tokenizer, chat_template=chat_template, progress=progress)
    columns: dict[str, list[Any]] = {
        "input": [chat.turns[-1] for chat in chats],
        "tok_input": tokens,
        "tok_input_length": [len(ids) for ids in tokens],
    }
    if references is not None:
        columns["output"] = references
    write_pickle(path, columns)
    del tokens, columns  # or the tokens would be in memory twice, at 40 bytes each
    return load_dataset(path)


def _output_path(name: str | Path) -> Path:
    path = user_path(name)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the .pkl file to write")
    if format_suffix(path) not in PICKLE_SUFFIXES:
        raise InputError(f"{path}: a prepared dataset is a pickle, so its name must end in .pkl or .pkl.gz")
    return path
