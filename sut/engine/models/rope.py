"""Rotary position embeddings. Each kind's float32 table equals transformers', bit for bit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from qsl import InputError

if TYPE_CHECKING:
    from torch import Tensor

# Each kind, with the keys that it needs. `dynamic` differs from `default` only beyond the model's context.
ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
    "longrope": ("short_factor", "long_factor"),
}


class Rope(BaseModel):
    """The keys of config.json's rope_parameters, or of the older rope_scaling."""

    model_config = ConfigDict(frozen=True)

    rope_type: str
    rope_theta: PositiveFloat
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt  # the context before it was stretched
    partial_rotary_factor: float = Field(1, ge=0, le=1)  # the share of a head that it turns
    factor: NonNegativeFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _is_complete(self) -> Rope:
        for key in ROPE_TYPES[self.rope_type]:
            if key not in self.model_fields_set or not getattr(self, key):
                raise ValueError(f"{self.rope_type} RoPE needs {key}")
        return self

    def turned(self, head_dim: int) -> int:
        """Proportional RoPE takes the whole head, and gives its later pairs a frequency of zero."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)

    def check(self, head_dim: int) -> None:
        pairs, odd = divmod(self.turned(head_dim), 2)
        if odd:
            raise InputError(
                "In the model's config, partial_rotary_factor must leave an even part of a head."
            )
        if self.longest_short and {len(self.short_factor), len(self.long_factor)} != {pairs}:
            raise InputError(
                f"In the model's config, short_factor and long_factor must list {pairs} numbers."
            )

    @property
    def longest_short(self) -> int | None:
        """With LongRoPE, all the tokens of a sequence that is longer than this take the `long` table."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def order(self, head_dim: int) -> list[int]:
        """A head's values as the kernels take them. They pair its halves, so each begins with turned ones."""
        turned = self.turned(head_dim)
        half, middle = turned // 2, (head_dim + turned) // 2
        return [*range(half), *range(turned, middle), *range(half, turned), *range(middle, head_dim)]

    def table(self, width: int, positions: int, long: bool = False) -> Tensor:
        return self.at(width, range(positions), long)

    def at(self, width: int, positions: Sequence[int], long: bool = False) -> Tensor:
        """[position, cosines then sines]. The pairs that it does not turn have an angle of zero."""
        import torch

        head_dim = self.turned(width)
        pairs = torch.arange(head_dim // 2).float()
        periods = self.rope_theta ** (2 * pairs / head_dim)  # positions per radian
        frequencies, gain = 1 / periods, 1.0
        if self.rope_type == "linear":
            frequencies = frequencies / self._stretch
        elif self.rope_type == "llama3":
            frequencies = self._llama3(frequencies)
        elif self.rope_type == "yarn":
            kept = 1 - self._yarn_ramp(pairs, head_dim)
            frequencies = 1 / (self._stretch * periods) * (1 - kept) + frequencies * kept
            gain = self._yarn_gain()
        elif self.rope_type == "proportional":
            frequencies = frequencies * (pairs < self.partial_rotary_factor * width // 2) / (self.factor or 1)
        elif original := self.longest_short:
            frequencies = 1 / (torch.tensor(self.long_factor if long else self.short_factor) * periods)
            usual = math.sqrt(1 + math.log(max(self._stretch, 1)) / math.log(max(original, 2)))
            gain = usual if self.attention_factor is None else self.attention_factor
        angles = torch.tensor(positions).float()[:, None] * frequencies
        still = torch.zeros(len(positions), (width - head_dim) // 2)
        return torch.cat([angles.cos() * gain, still + 1, angles.sin() * gain, still], dim=1)

    @property
    def _stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def _llama3(self, frequencies: Tensor) -> Tensor:
        """Pairs that turn often in the original context stay, slow ones are stretched, and the rest blend."""
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self._stretch + kept * frequencies

    def _yarn_ramp(self, pairs: Tensor, head_dim: int) -> Tensor:
        """0 for the pairs that keep their frequency, rising to 1 for those that are fully stretched."""

        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / (times * 2 * math.pi)
            return head_dim * math.log(period) / (2 * math.log(self.rope_theta))

        first, last = pair_that_turns(self.beta_fast or 32), pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)

    def _yarn_gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1)

    @property
    def score_gain(self) -> float:
        """What latent attention multiplies whole scores by, in place of a gain on their rotary part."""
        return self._gain(self.mscale_all_dim or 0) ** 2 if self.rope_type != "default" else 1

    def _gain(self, weight: float) -> float:
        return 0.1 * weight * math.log(max(self._stretch, 1)) + 1
