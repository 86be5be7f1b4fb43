"""An entry's bytes as token ids. LoadGen logs whatever the SUT handed it and records no type."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accuracy.log import Entry
from qsl.errors import InputError
from qsl.wording import counted

TOKEN_DTYPES: dict[str, np.dtype] = {"int32": np.dtype("<i4"), "int64": np.dtype("<i8")}
_OTHER_TYPES = {"<f4": "a float", "<f8": "a double", "<i2": "int16", "<i4": "int32", "<i8": "int64"}

# An int32 answer could alternate with id 0 by chance, but not this many times from start to end.
_CONVINCING_TOKENS = 8


def find_token_dtype(entries: Sequence[Entry], forced: str | None, path: Path) -> str:
    if forced is not None and forced not in TOKEN_DTYPES:
        raise InputError(f"the token type must be int32 or int64, not {forced!r}")
    witnesses: dict[str, Entry] = {}
    for entry in entries:
        if len(entry.data) % 4:
            raise InputError(
                f"{path}: {entry} has {counted(len(entry.data), 'byte')}, which is no whole number of tokens"
            )
        if dtype := _evident_dtype(entry):
            witnesses.setdefault(dtype, entry)
    if len(witnesses) > 1:
        raise InputError(
            f"{path} mixes token types or is damaged: {witnesses['int32']} reads as int32, "
            f"but {witnesses['int64']} as int64"
        )
    if not witnesses:  # a few short answers, every other word of them zero, or only empty ones
        return forced or ("int64" if any(entry.data for entry in entries) else "int32")
    ((dtype, witness),) = witnesses.items()
    if forced not in (None, dtype):
        raise InputError(f"{path} holds {dtype} tokens, as {witness} shows, not {forced}; leave out --dtype")
    return dtype


def token_ids(entry: Entry, dtype: str, vocab_size: int, path: Path) -> NDArray[np.integer]:
    ids = np.frombuffer(entry.data, TOKEN_DTYPES[dtype])
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if not outside.size:
        return ids
    as_floats = np.frombuffer(entry.data, "<f4")
    if ((as_floats >= 0) & (as_floats < vocab_size)).all() and (as_floats == np.floor(as_floats)).all():
        raise InputError(f"{path}: {entry} holds floats; the SUT must report token ids as int32 or int64")
    raise InputError(
        f"{path}: {entry} has token id {outside[0]}, outside the tokenizer's vocabulary of {vocab_size}. "
        "Is the log from another model?"
    )


def reporting_warnings(entries: Sequence[Entry], dtype: str) -> list[str]:
    """Errors in what the SUT told LoadGen. They leave the scores alone but fail the compliance test."""
    return list(filter(None, [count_violation(entries, dtype), first_token_violation(entries, dtype)]))


def count_violation(entries: Sequence[Entry], dtype: str) -> str | None:
    width = TOKEN_DTYPES[dtype].itemsize
    miscounted = [entry for entry in entries if entry.token_count not in (None, len(entry.data) // width)]
    if not miscounted:
        return None
    entry = miscounted[0]
    return (
        f"token_count disagrees with the data in {_share(miscounted, entries)}: "
        f"{entry} claims {counted(entry.token_count or 0, 'token')} and holds {len(entry.data) // width}."
    )


def first_token_violation(entries: Sequence[Entry], dtype: str) -> str | None:
    width = TOKEN_DTYPES[dtype].itemsize
    misreported = [
        entry
        for entry in entries
        if entry.token_data and (len(entry.token_data) % width or not entry.data.startswith(entry.token_data))
    ]
    if not misreported:
        return None
    entry = misreported[0]
    first = np.frombuffer(entry.data[:width], TOKEN_DTYPES[dtype])
    written_as = {first.astype(code).tobytes(): name for code, name in _OTHER_TYPES.items()}
    other_type = written_as.get(entry.token_data or b"")
    cause = f"was reported as {other_type}" if other_type else "is not the answer's first"
    return (
        f"The first token (token_data) {cause} in {entry}; "
        f"it differs from the data in {_share(misreported, entries)}."
    )


def _share(some: Sequence[Entry], entries: Sequence[Entry]) -> str:
    return f"{len(some):,} of {counted(len(entries), 'entry', 'entries')}"


def _evident_dtype(entry: Entry) -> str | None:
    """The type that this entry alone proves, if any."""
    words = np.frombuffer(entry.data, "<i4")
    if not words.size:
        return None
    low, high = words[::2], words[1::2]
    # The high word of an int64 id only repeats the sign of the low one.
    if entry.token_count == words.size or not np.array_equal(high, low >> 31):
        return "int32"
    if np.count_nonzero(low) >= _CONVINCING_TOKENS or (entry.token_count == low.size and low.all()):
        return "int64"
    return None
