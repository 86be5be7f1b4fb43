"""What every source of drafts has in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True)
class History:
    """What a drafter keeps of one sequence."""

    guess: list[int] = field(default_factory=list)  # how its first `known` tokens were expected to go on
    known: int = 0
    text: str = ""  # ngram: a character for each token, which lets str.rfind do the searching
    matched: int = 0  # ngram: the length of the match that gave the guess


class DraftRequest(NamedTuple):
    """A decoding sequence that may have a draft."""

    history: History
    tokens: list[int]
    block_table: list[int]  # has pages for the block
    block: int  # the most rows: its last token, and drafts


class DraftCost(NamedTuple):
    least_chance: float  # of acceptance, at which a first drafted token pays for its row
    step_seconds: float  # without drafts


class AcceptanceRates:
    """How often guesses of each kind were right, whether they were drafted or not.

    A kind is whatever the drafter tells guesses apart by: the length of a match, or the place in a block.
    """

    PRIOR_GUESSES = 4  # the weight of the first estimates
    MEMORY = 0.998  # per guess, so that a change of text is followed

    def __init__(self, estimates: Sequence[float]) -> None:
        self._right = [self.PRIOR_GUESSES * estimate for estimate in estimates]
        self._guessed = [float(self.PRIOR_GUESSES)] * len(estimates)

    def learn(self, first_kind: int, guess: list[int], outcome: list[int]) -> None:
        """Each further token of a guess is of the next kind, and counts only if all before it were right."""
        for depth, (guessed, token) in enumerate(zip(guess, outcome, strict=False)):
            kind = min(first_kind + depth, len(self._right) - 1)
            self._guessed[kind] = self.MEMORY * self._guessed[kind] + 1
            self._right[kind] = self.MEMORY * self._right[kind] + (guessed == token)
            if guessed != token:
                return

    def worth_drafting(
        self, first_kind: int, tokens: int, least_chance: float, overhead: float = 0
    ) -> list[float]:
        """Each token's chance of acceptance, as far as drafting it raises the step's tokens per second.

        The first needs `least_chance`. The more that a draft is expected to gain, the more the next needs.
        `overhead` is the share of a step that guessing takes. A batch's other drafts are taken to be alike.
        """
        chances, chance, expected = [], 1.0, 1.0
        for depth in range(tokens):
            kind = min(first_kind + depth, len(self._right) - 1)
            chance *= self._right[kind] / self._guessed[kind]
            if chance * (1 + overhead + depth * least_chance) < expected * least_chance:
                break
            expected += chance
            chances.append(chance)
        return chances


class Drafter:
    """This one drafts nothing, which is block size 1."""

    def __init__(self, name: str, block_size: int) -> None:
        self.name, self.block_size = name, block_size

    def propose(self, requests: Sequence[DraftRequest], cost: DraftCost) -> list[list[int]]:
        return [[] for _ in requests]
