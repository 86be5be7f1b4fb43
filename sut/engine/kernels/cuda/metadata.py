"""A step as the GPU reads it: integers in one buffer, and the padded size at which it runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from sut.engine.kernels import Chunk, SamplingParams

PAGE_TOKENS = 64
# A tile's first row, the tokens from there to its chunk's end, its first position, its block table's start.
TILE_FIELDS = 4
DRAW_FIELDS = SamplingParams._fields.index("bias")  # those that are numbers
# A matmul over fewer rows is no faster, and multiples of this keep every buffer aligned.
LEAST_ROWS = 16


def padded(rows: int) -> int:
    return -(-rows // LEAST_ROWS) * LEAST_ROWS


class Bucket(NamedTuple):
    """The size of one CUDA graph. It runs any step that is no larger, and padding has no effect."""

    rows: int
    sequences: int  # or sampled rows, where drafts make those more
    prefills: bool  # whether a chunk may be longer than one token

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Bucket:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        return cls(padded(rows), sum(max(chunk.samples, 1) for chunk in chunks), rows > len(chunks))

    def holds(self, other: Bucket) -> bool:
        return (
            self.rows >= other.rows and self.sequences >= other.sequences and self.prefills >= other.prefills
        )


def buckets(max_rows: int, max_sequences: int, block_size: int = 1) -> set[Bucket]:
    """Sizes for every step. Rows cost in each layer and sequences only in lm_head, so rows are finer."""

    def up_to(most: int, *sizes: Iterable[int]) -> set[int]:
        return {min(size, most) for size in chain(*sizes, [most])}

    decoding = up_to(max_sequences, (1, 2, 4, 8, 16, 32, 48, 64, 96), range(128, max_sequences, 64))
    rows = up_to(max_rows, (32, 64), range(128, 2048, 128), range(2048, max_rows, 256))
    most_samples = min(max_sequences * block_size, max_rows)
    sequences = up_to(most_samples, (16, 128), range(256, max_sequences, 256), (512, 1024, 2048))
    return {Bucket(padded(count), count, False) for count in decoding} | {
        Bucket(padded(size), min(count, size), True) for size in rows for count in sequences
    }


class AttentionMetadata:
    """Views of one int32 buffer, so that one copy takes a whole step to the GPU."""

    def __init__(self, buffer: torch.Tensor, max_rows: int) -> None:
        self.buffer = buffer
        sizes = self._sizes(max_rows)
        (
            counts,
            self.tokens,
            self.positions,
            self.slots,  # where a row's keys and values go, or -1 for padding
            self.sampled_rows,
            self.bans_eos,
            self.sampled_tables,  # where each sampled row's block table starts
            draws,
            self.decode_tiles,
            self.prefill_tiles,
            self.block_tables,  # end to end
        ) = buffer.split([*sizes, len(buffer) - sum(sizes)])
        self.sample_count, self.decode_count, self.prefill_count = counts.chunk(3)
        self.draws = draws.view(torch.float32)  # [sampled row, field]. A row without one has zeros

    @staticmethod
    def _sizes(max_rows: int) -> list[int]:
        return (
            [3 * LEAST_ROWS]
            + 6 * [padded(max_rows)]
            + [DRAW_FIELDS * padded(max_rows)]
            + 2 * [TILE_FIELDS * padded(max_rows)]
        )

    @classmethod
    def length(cls, max_rows: int, pages: int) -> int:
        return sum(cls._sizes(max_rows)) + pages

    def write(self, chunks: Sequence[Chunk], tile_tokens: int) -> None:
        """Fills a buffer on the host. A tile is up to `tile_tokens` rows of one chunk."""
        lengths, starts, pages, samples, bans_eos = (
            np.array([(len(c.tokens), c.start, len(c.tables[0]), c.samples, c.bans_eos) for c in chunks], int)
            .reshape(-1, 5)
            .T
        )
        tables = np.fromiter(chain.from_iterable(chunk.tables[0] for chunk in chunks), int)
        owner = np.repeat(np.arange(len(chunks)), lengths)  # from here on, arrays have an entry per row
        rows = np.arange(len(owner))
        remaining = lengths.cumsum()[owner] - rows
        within = lengths[owner] - remaining
        positions, table = starts[owner] + within, (pages.cumsum() - pages)[owner]
        slots = tables[table + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        _fill(self.tokens, np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), int))
        _fill(self.positions, positions)
        _fill(self.slots, slots, padding=-1)
        _fill(self.block_tables, tables)

        _fill(self.sampled_rows, rows[remaining <= samples[owner]])
        _fill(self.bans_eos, bans_eos.repeat(samples))
        _fill(self.sampled_tables, table[remaining <= samples[owner]])
        none, draws = SamplingParams(0, 0, 0, 0, 0), []
        if any(chunk.sampling for chunk in chunks):
            draws = [
                draw[:DRAW_FIELDS] for chunk in chunks for draw in chunk.sampling or [none] * chunk.samples
            ]
        _fill(self.draws, np.array(draws, float))
        _fill(self.sample_count, samples.sum())

        tiles = np.stack([rows, remaining, positions, table], axis=1)
        for target, count, chosen in (
            (self.decode_tiles, self.decode_count, lengths[owner] == 1),
            (self.prefill_tiles, self.prefill_count, (lengths[owner] > 1) & (within % tile_tokens == 0)),
        ):
            # Those with the most keys start first, so that none is left running alone at the end.
            _fill(target, tiles[chosen][np.argsort(-positions[chosen])])
            _fill(count, chosen.sum())


def _fill(target: torch.Tensor, values: np.ndarray, padding: int = 0) -> None:
    array = target.numpy()
    array[: values.size] = values.ravel()
    array[values.size :] = padding
