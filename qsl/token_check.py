"""Whether a file's tokens are those of a model's tokenizer, judged by the text beside them."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsl.errors import InputError
from qsl.table import TEXT_COLUMNS, Table, spelling

CHECKED_ROWS = 8
_END = 2000  # tokens or characters compared at each end of a long prompt
_GRAM = 12  # characters: a few tokens, which another vocabulary does not give by chance
_OPENING = 48  # characters


def check_tokens(
    table: Table,
    prompts: Sequence[NDArray[np.int32]],
    tokenizer_file: Path,
    text_column: str | None,
    load_tokenizer: Callable[[], Any] | None,
) -> tuple[str, ...]:
    """Refuses tokens that do not spell their rows' text. Returns a note if that cannot be known."""
    columns = [name for name in table.columns if name == text_column or spelling(name) in TEXT_COLUMNS]
    texts = {}
    for row in np.linspace(0, len(table) - 1, CHECKED_ROWS, dtype=int).tolist():
        cells = [table.columns[name][row] for name in columns]
        if written := [cell for cell in cells if isinstance(cell, str) and cell.strip()]:
            texts[row] = written
    if not texts:
        return ()

    from tokenizers import Tokenizer  # transformers would take seconds to import

    try:
        tokenizer: Any = Tokenizer.from_file(str(tokenizer_file))
    except Exception:  # it has no narrower type
        try:  # transformers makes one from the older files
            tokenizer = load_tokenizer().backend_tokenizer if load_tokenizer else None
        except (InputError, AttributeError):
            tokenizer = None
    if tokenizer is None:
        return (f"{table.source}: its tokens are not checked, since the model has no tokenizer that loads.",)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    decoded = {row: _decoded(tokenizer, prompts[row]) for row in texts}
    wrong = [row for row in texts if not any(_spells(tokenizer, decoded[row], text) for text in texts[row])]
    # Another tokenizer spoils every row, so one odd row is no evidence.
    if 2 * len(wrong) < len(texts):
        return ()
    row, brief = wrong[0], reprlib.Repr()
    brief.maxstring = 70
    raise InputError(
        f"{table.source} was tokenised for another model: with this one's tokenizer, row {row} reads "
        f"{brief.repr(decoded[row])}, but its text is {brief.repr(texts[row][0])}. Make it again with "
        f"`sut prepare`. If column {columns[0]!r} is not the prompts' text, rename it."
    )


def _decoded(tokenizer: Any, ids: NDArray[np.int32]) -> str:
    ends = np.concatenate([ids[:_END], ids[_END:][-_END:]])
    return tokenizer.decode(ends[ends >= 0].tolist(), skip_special_tokens=False)


def _spells(tokenizer: Any, decoded: str, text: str) -> bool:
    """Loosely, since the tokens may add a template, BOS or padding to the text, or be cut short."""
    ends = (text[:_END] + text[_END:][-_END:]).encode(errors="ignore").decode()
    # Through the tokenizer and back, so that what it normalises or does not know is the same on both sides.
    ids = np.array(tokenizer.encode(ends, add_special_tokens=False).ids, dtype=np.int32)
    expected, found = ("".join(each.split()) for each in (_decoded(tokenizer, ids), decoded))
    if expected[:_OPENING] in found or (found and expected.startswith(found)):
        return True
    grams = [{each[at : at + _GRAM] for at in range(len(each) - _GRAM + 1)} for each in (expected, found)]
    return 2 * len(grams[0] & grams[1]) > min(map(len, grams))
