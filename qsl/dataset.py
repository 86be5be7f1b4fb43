"""A loaded dataset. A row's position is its `qsl_idx`."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qsl.errors import InputError
from qsl.table import require_rows
from qsl.wording import counted

Prompts = Sequence[Sequence[int]] | Sequence[NDArray[np.int32]] | NDArray[np.int32]


def flatten(prompts: Prompts) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """A Dataset's tokens and offsets."""
    tokens = np.concatenate(prompts, dtype=np.int32)
    tokens.flags.writeable = False  # prompts are handed out as views
    return tokens, np.cumsum([0, *map(len, prompts)], dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    sha256: str  # of the file as stored
    tokens: NDArray[np.int32]  # all prompts, end to end
    offsets: NDArray[np.int64]  # row i is tokens[offsets[i] : offsets[i + 1]]
    references: list[str] | None
    # A performance run needs no references, so what is wrong with them waits until they are asked for.
    reference_error: str = "there is no reference column"
    kinds: list[str] | None = None  # where a dataset mixes tasks, the one that each row belongs to
    notes: tuple[str, ...] = ()  # what the user should know about how the file was read

    @classmethod
    def holding(cls, source: Path, prompts: Prompts) -> Dataset:
        """Prompts made in memory. `source` is what messages call them, and the hash is that of the tokens."""
        tokens, offsets = flatten(prompts)
        return cls(source, hashlib.sha256(tokens.data).hexdigest(), tokens, offsets, None)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def prompt(self, row: int) -> NDArray[np.int32]:
        """A view of the row's tokens."""
        if not 0 <= row < len(self):
            raise IndexError(f"{self.path} has no row {row}")
        return self.tokens[self.offsets[row] : self.offsets[row + 1]]

    def head(self, n: int) -> Dataset:
        require_rows(self.path, n, len(self))
        return replace(
            self,
            tokens=self.tokens[: self.offsets[n]],
            offsets=self.offsets[: n + 1],
            references=None if self.references is None else self.references[:n],
            kinds=None if self.kinds is None else self.kinds[:n],
        )

    def check(self, *, vocab_size: int, context: int | None, max_new_tokens: int) -> None:
        """Refuse the first row that a model with this vocabulary and context could not run."""
        if self.tokens.min() < 0 or self.tokens.max() >= vocab_size:
            position = np.argmax((self.tokens < 0) | (self.tokens >= vocab_size))
            row = np.searchsorted(self.offsets, position, side="right") - 1
            raise InputError(
                f"{self.path}: row {row} has token id {self.tokens[position]}, outside the model's "
                f"vocabulary of {vocab_size}. Was the dataset tokenised for another model?"
            )
        if context is None:
            return
        lengths = self.lengths
        too_long = np.flatnonzero(lengths + max_new_tokens > context)
        if too_long.size:
            raise InputError(
                f"{self.path}: row {too_long[0]} has {counted(lengths[too_long[0]], 'prompt token')}, which "
                f"with {counted(max_new_tokens, 'new token')} exceed the model's context of {context} "
                f"(rows too long: {too_long.size} of {len(self)}; the longest prompt has {lengths.max()})"
            )

    def require_references(self) -> list[str]:
        if self.references is None:
            raise InputError(self.reference_error)
        return self.references
