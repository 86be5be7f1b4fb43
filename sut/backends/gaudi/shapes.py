"""The few tensor shapes that a run uses. A Gaudi compiles each shape that it has not seen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TILE = 128  # tokens
MOST_WIDTHS = 8
MOST_SLICES = 16
FEWEST_STEPS = 4  # the prefill, and enough decode steps to capture a graph and replay it
# optimum-habana prefills only the prompt's part of these models' buffers, and decodes on a slice of their KV.
SLICED_MODELS = ("llama", "qwen2", "qwen3")


class Shape(NamedTuple):
    batch_size: int
    width: int  # of the left-padded prompts


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


@dataclass(frozen=True)
class Shapes:
    batch_sizes: tuple[int, ...]  # ascending, as are the widths
    widths: tuple[int, ...]
    length: int  # of the longest buffer, prompts and answers together
    max_new_tokens: int
    slice_tokens: int | None  # decode attends to a multiple of this; None: to the whole buffer

    @classmethod
    def plan(
        cls,
        prompt_lengths: np.ndarray,
        max_new_tokens: int,
        batch_size: int,
        *,
        server: bool,
        sliced: bool,
        context: int | None,
    ) -> Shapes:
        """Server needs more shapes: its batches vary in size, and unfinished answers return as prompts."""
        longest = int(prompt_lengths.max())
        lengths = np.arange(prompt_lengths.min(), longest + max_new_tokens) if server else prompt_lengths
        step = _round_up(lengths.max() / MOST_WIDTHS, TILE)
        limit = context or 2**62  # padding must not run past the end of a model's table of positions
        widest = limit - (1 if server else max_new_tokens)
        widths = np.unique(np.minimum(-(-lengths // step) * step, widest)).tolist()
        length = min(widths[-1] + (min(TILE, max_new_tokens) if server else max_new_tokens), limit)
        smaller = [2**power for power in range((batch_size - 1).bit_length())] if server else []
        slice_tokens = _round_up(length / MOST_SLICES, TILE) if sliced else None
        return cls((*smaller, batch_size), tuple(widths), length, max_new_tokens, slice_tokens)

    @property
    def all(self) -> list[Shape]:
        """The largest first, so that too little memory shows at once."""
        return [Shape(size, width) for size in self.batch_sizes[::-1] for width in self.widths[::-1]]

    def holding(self, prompts: int, longest: int) -> Shape:
        if prompts > self.batch_sizes[-1] or longest > self.widths[-1]:
            raise ValueError(f"no shape was compiled for {prompts} prompts of up to {longest} tokens")
        return Shape(
            next(size for size in self.batch_sizes if size >= prompts),
            next(width for width in self.widths if width >= longest),
        )

    def room(self, width: int) -> int:
        """Space for new tokens. Sliced buffers all have one length, so that widths share decode graphs."""
        return self.length - width if self.slice_tokens else min(self.length - width, self.max_new_tokens)

    def warm_up_steps(self, width: int) -> int:
        """Decode steps that compile every slice of the KV cache from this width up to the next one.

        The next width's own warm-up compiles the slices beyond that.
        """
        wider = next((each for each in self.widths if each > width), self.length)
        steps = min(wider - width + 1, self.max_new_tokens) if self.slice_tokens else 0
        return max(steps, FEWEST_STEPS)
