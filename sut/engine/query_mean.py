"""The mean of the queries that share a KV head. It is most of each query, and need not be rounded with it."""

import numpy as np
import torch

from sut.engine.models.rope import Rope

POSITIONS = 64  # that stand for a context


def query_mean(queries: np.ndarray, rope: Rope) -> tuple[np.ndarray, np.ndarray]:
    """From [token, KV head, query head, dimension] before RoPE: the mean after it, and the squares left.

    It is the mean over the model's whole context, so a pair of dimensions that turns far has none. Early
    positions count most, as they come most often. Counting them more would make late ones worse than before.
    """
    positions = (np.linspace(0, 1, POSITIONS) ** 2 * rope.max_position_embeddings).astype(int).tolist()
    short, long = (rope.at(queries.shape[-1], positions, long) for long in (False, True))
    angles = short.where(torch.tensor(positions)[:, None] < (rope.longest_short or 0), long).numpy()
    turns, pairs = _pairs(angles), _pairs(queries)
    mean = pairs.mean((0, 2)) * turns.mean(0)
    squares = np.square(abs(pairs)).mean((0, 2)) * np.square(abs(turns)).mean(0) - np.square(abs(mean))
    return np.hstack([mean.real, mean.imag]), np.tile(squares.clip(min=0), 2)


def _pairs(heads: np.ndarray) -> np.ndarray:
    """As complex numbers, which RoPE multiplies."""
    low, high = np.split(heads, 2, -1)
    return low + 1j * high
