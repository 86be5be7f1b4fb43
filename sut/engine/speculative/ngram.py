"""Drafts from a sample's own text: where its last tokens occurred before, what followed may follow again."""

from __future__ import annotations

from collections.abc import Sequence

from sut.engine.speculative.drafter import AcceptanceRates, DraftCost, Drafter, DraftRequest, History

BLOCK_SIZE = 12  # the rows of one register tile
LONGEST_MATCH = 16


class NgramDrafter(Drafter):
    """Learns how often a match of each length goes on."""

    def __init__(self, block_size: int) -> None:
        super().__init__("ngram", block_size)
        self._rates = AcceptanceRates([length / (length + 3) for length in range(LONGEST_MATCH + 1)])

    def propose(self, requests: Sequence[DraftRequest], cost: DraftCost) -> list[list[int]]:
        return [self.continuation(request.history, request.tokens, cost.least_chance) for request in requests]

    def continuation(self, history: History, tokens: list[int], least_chance: float) -> list[int]:
        """As many of the likely tokens as are worth their rows."""
        new = tokens[history.known :]
        self._rates.learn(history.matched, history.guess, new)
        history.text = text = history.text + "".join(map(chr, new))
        history.guess, history.known, history.matched, source = [], len(tokens), 0, 0
        for length in range(1, min(LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-length:], 0, -1)) < 0:
                break
            history.matched, source = length, found + length
        if not history.matched:
            return []
        # A match that overlaps the end is a loop, which goes on by repeating itself.
        period = len(tokens) - source
        history.guess = [tokens[source + depth % period] for depth in range(self.block_size - 1)]
        return history.guess[
            : len(self._rates.worth_drafting(history.matched, len(history.guess), least_chance))
        ]
