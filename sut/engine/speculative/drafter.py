"""The engine's one seam for drafts. A draft grows a token at a time, for as long as that saves time."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sut.engine.cache import LayerGroup, Tables
from sut.engine.kernels import Chunk, StepOutput, StepSizes
from sut.engine.page_keys import PageKeys
from sut.engine.speculative.acceptance import AcceptanceRates, Candidate, Guess
from sut.engine.speculative.config import DraftConfig
from sut.engine.speculative.ngram import NgramLookup
from sut.progress import Watcher
from sut.request import Request

if TYPE_CHECKING:
    from sut.engine.models.decoder import StateReader

PROBING_SHARE = 0.01  # of the time, spent on passes that are not expected to pay, to learn whether they would
WEIGHT = 0.05  # of the latest value in a moving mean
SURPRISE = 3  # a time that is so many times what was expected is no guide to the next


@dataclass(slots=True, eq=False)
class Draft:
    """What a drafter keeps of one sequence. Preemption replaces it."""

    block: int = 1  # the rows that this round has pages for: the last token, and guesses
    room: int = 0  # for more guesses in this round
    guess: list[int] = field(default_factory=list)  # this round's so far
    chance: float = 1  # that all of those are accepted
    places: list[list[Candidate]] = field(default_factory=list)  # behind the sequence's first `known` tokens
    known: int = 0
    lookup: NgramLookup = field(default_factory=NgramLookup)
    cached: int = 0  # tokens in the network's own cache
    state: Any = None  # the network's own


class RunningSequence(Protocol):
    """As the scheduler holds it."""

    request: Request
    tokens: list[int]
    cached: int
    tables: Tables
    keys: PageKeys | None
    draft: Draft

    @property
    def known(self) -> int: ...


class DraftCost(NamedTuple):
    least_chance: float  # the share of a step that one more row for each of its sequences takes
    step_seconds: float  # without drafts


class Drafter:
    """As it is, it only looks guesses up. A subclass adds a network, and owns its passes and its cache.

    Time is counted in plain steps. A row or a pass pays if it is expected to give more tokens than its time
    would at the recent speed.
    """

    reader: StateReader | None = None  # its part in the model's own pass
    lookahead = 0  # the tokens after a page's end on which its cache's page depends
    most_passes = 64  # of a round

    def __init__(self, config: DraftConfig, share: float = 0) -> None:
        """`share` is a first estimate of the network's work, as a share of the model's."""
        self.config, self._rates = config, AcceptanceRates()
        self._speed = 1.0  # expected tokens in the time of a plain step
        self._tokens = self._time = 1.0  # of a round
        self._pass_time = share
        self._pass_gain = 1.0  # the tokens that a pass adds to a draft that is right so far
        self._credit = 0.0  # time saved up for a probe

    # What a network overrides.

    def build(self, groups: Sequence[LayerGroup], longest: int, step_tokens: int) -> None:
        """Builds its passes. The model's own is built next."""

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        """As ForwardPass.prepare. `sizes` are the model's."""

    def follow(self, step: Sequence[tuple[RunningSequence, Chunk]], output: StepOutput) -> None:
        """Hears of every step, once it is recorded. A sequence that has ended has no tables, but its chunk
        still names its pages, and nothing else has written to them."""

    def admit(self, sequence: RunningSequence) -> bool:
        """Whether the network has room for it in this round."""
        return self.config.model is not None

    def backlog(self, sequence: RunningSequence) -> int:
        """The tokens that `catch_up` would have to read."""
        return 0

    def catch_up(self, sequences: Sequence[RunningSequence]) -> None:
        """Precedes each pass. Its time is not taken for a pass's."""

    def guess(self, sequences: Sequence[RunningSequence]) -> list[list[Guess]]:
        """One pass: what may follow each sequence's tokens and its `draft.guess`."""
        raise NotImplementedError

    # The same for all.

    def propose(self, sequences: Sequence[RunningSequence], cost: DraftCost) -> None:
        """Sets the `draft.guess` of decoding sequences, each of at most `draft.room` tokens."""
        for sequence in sequences:
            self._restart(sequence)
        least = 0 if self.config.fixed else cost.least_chance * self._speed
        spent, tokens, chosen = 0.0, float(len(sequences)), [*filter(self.admit, sequences)]
        for passes in range(self.most_passes):
            if not (chosen := self._worth_a_pass(chosen, least, len(sequences), probes=not passes)):
                break
            self.catch_up(chosen)
            start = time.perf_counter()
            guesses = self.guess(chosen)
            took = (time.perf_counter() - start) / cost.step_seconds
            spent += (took := min(took, SURPRISE * self._pass_time or took))
            # A probe may lower the estimate, or a slow spell would switch drafts off for good. Its time is
            # compared with a step of as few sequences.
            took /= 1 - cost.least_chance * (1 - len(chosen) / len(sequences))
            if len(chosen) == len(sequences) or (not passes and took < self._pass_time):
                self._pass_time += WEIGHT * (took - self._pass_time)
            for sequence, own in zip(chosen, guesses, strict=True):
                before = sequence.draft.chance
                tokens += (added := self._extend(sequence, own, least))
                self._pass_gain += WEIGHT * (added / before - self._pass_gain) if before else 0
            chosen = [each for each in chosen if each.draft.room]
        tokens += sum(self._extend(each, repeat(None), least) for each in sequences if each.draft.room)
        rows = sum(len(each.draft.guess) for each in sequences) / len(sequences)
        self._tokens += WEIGHT * (tokens / len(sequences) - self._tokens)
        self._time += WEIGHT * (1 + spent + rows * cost.least_chance - self._time)
        self._speed = max(self._tokens / self._time, 1)

    def _restart(self, sequence: RunningSequence) -> None:
        draft, tokens = sequence.draft, sequence.tokens
        self._rates.learn(draft.places, tokens[draft.known : draft.known + len(draft.places)])
        draft.guess, draft.chance, draft.places, draft.known = [], 1, [], len(tokens)
        if self.config.lookup:
            draft.lookup.restart(tokens)

    def _worth_a_pass(
        self, sequences: list[RunningSequence], least: float, batch: int, probes: bool
    ) -> list[RunningSequence]:
        if self.config.fixed or not sequences:
            return sequences
        reading = self._pass_time * least  # the tokens lost while the network reads one token of a sequence
        gains = [
            each.draft.chance * self._pass_gain
            - least
            - reading * self.backlog(each) / self._rounds_left(each)
            for each in sequences
        ]
        if sum(gain for gain in gains if gain > 0) > batch * self._speed * self._pass_time:
            return [each for each, gain in zip(sequences, gains, strict=True) if gain > 0]
        self._credit += PROBING_SHARE * probes
        if not probes or self._credit < self._pass_time + reading * self.backlog(sequences[0]) / batch:
            return []
        self._credit = 0
        return sequences[:1]

    def _rounds_left(self, sequence: RunningSequence) -> float:
        """Most answers end well before their limit, and a long one is likely to go on."""
        answered, limit = len(sequence.request.output), sequence.request.rules.max_new_tokens
        return max(min(limit - answered, max(64, answered)) / self._speed, 1)

    def _extend(self, sequence: RunningSequence, guesses: Iterable[Guess | None], least: float) -> float:
        """Adds the likeliest tokens while they are worth their rows. Returns how many should be accepted."""
        draft, rules, expected = sequence.draft, sequence.request.rules, 0.0
        for guess in guesses:
            drawn = bool(rules.decoding.temperature)
            if not (candidates := self._rates.candidates(guess, draft.lookup, len(draft.guess), drawn)):
                break
            draft.places.append(candidates)
            chance, token = candidates[0][:2]
            if draft.chance * chance < least:
                draft.room = 0
                break
            draft.guess.append(token)
            draft.chance, draft.room = draft.chance * chance, draft.room - 1
            expected += draft.chance
            if self.config.lookup:
                draft.lookup.add(token)
            if not draft.room or (
                guess and token != (guess.token if guess.assumed is None else guess.assumed)
            ):
                break
        return expected
