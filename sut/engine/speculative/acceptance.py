"""The chance that the model accepts a guess, learnt from how often guesses of its kind were right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from sut.engine.speculative.ngram import NgramLookup

FIRST_ESTIMATE = 0.75  # for a network that gives no probability; about what published drafts reach
UNSEEN_SHARE = 0.4  # of a match's evidence. A network has read the same text, so its probability has the rest
UNTRIED = 0.0, 0.0
PRIOR_GUESSES = 6  # the weight of a first estimate
MEMORY = 0.998  # per guess of a kind, so that a change of text is followed


def acceptance_facts(histograms: Iterable[Mapping[int, int]]) -> dict[str, Any]:
    """For the result. Each engine has counted its decode steps by the tokens that they gave a sequence."""
    rounds = Counter[int]()
    for histogram in histograms:  # a replica's has been through JSON
        rounds.update({int(length): count for length, count in histogram.items()})
    tokens = sum(length * count for length, count in rounds.items())
    return {
        "acceptance_length": round(tokens / rounds.total(), 3) if rounds else None,
        "acceptance_histogram": dict(sorted(rounds.items())),
    }


class Guess(NamedTuple):
    """A network's choice for one place."""

    token: int
    probability: float | None = None
    assumed: int | None = None  # what the same pass's later guesses take to be here, if not `token`


class Candidate(NamedTuple):
    chance: float  # if every token before it is accepted
    token: int
    kind: Hashable
    estimate: float  # of that chance, before what was learnt


class AcceptanceRates:
    def __init__(self) -> None:
        # Of each kind: how many more guesses were right than estimated, and how many there were.
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def candidates(
        self, guess: Guess | None, lookup: NgramLookup, depth: int, drawn: bool
    ) -> list[Candidate]:
        """For the next place of a draft, the likeliest first. `drawn` is whether the request samples."""
        matched, found = lookup.matched, lookup.continuation(1)
        copying = matched / (matched + 3)
        if guess is None:
            return [self._candidate(token, (drawn, matched), copying) for token in found]
        if guess.probability is None:
            sure, kind = FIRST_ESTIMATE, (drawn, ~depth, matched.bit_length())
        else:
            sure, copying = guess.probability, UNSEEN_SHARE * copying
            kind = drawn, min(int(3 * sure**2), 2), (matched > 0) + (matched > 3)
        if found in ([], [guess.token]):
            return [self._candidate(guess.token, kind, 1 - (1 - sure) * (1 - copying))]
        either = 1 - sure * copying  # they cannot both be right
        rivals = [
            self._candidate(guess.token, (*kind, "network"), sure * (1 - copying) / either),
            self._candidate(found[0], (*kind, "lookup"), copying * (1 - sure) / either),
        ]
        return rivals if rivals[0].chance >= rivals[1].chance else rivals[::-1]

    def _candidate(self, token: int, kind: Hashable, estimate: float) -> Candidate:
        excess, guessed = self._counts.get(kind, UNTRIED)
        return Candidate(min(max(estimate + excess / (guessed + PRIOR_GUESSES), 0), 1), token, kind, estimate)

    def learn(self, places: list[list[Candidate]], outcome: list[int]) -> None:
        """A place counts, drafted or not, if the likeliest candidates before it were all right."""
        for candidates, token in zip(places, outcome, strict=False):
            for _, guessed_token, kind, estimate in candidates:
                excess, guessed = self._counts.get(kind, UNTRIED)
                self._counts[kind] = (
                    MEMORY * excess + (guessed_token == token) - estimate,
                    MEMORY * guessed + 1,
                )
            if candidates[0].token != token:
                return
