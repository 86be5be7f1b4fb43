"""Continuous batching: which tokens of which sequences go into the next step. Integers only."""

import math
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from sut.engine.cache import CacheManager, Tables
from sut.engine.kernels import Chunk, StepOutput
from sut.engine.page_keys import PageKeys
from sut.engine.prompt_scores import PromptScores
from sut.engine.sampling_params import NOTHING_ALLOWED
from sut.engine.speculative.drafter import Draft
from sut.engine.states import HeldState
from sut.request import Inbox, Logprobs, Request


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the output so far, with stand-ins for tokens not yet recorded
    cached: int = 0
    tables: Tables = field(default_factory=list)  # none while it waits
    draft: Draft = field(default_factory=Draft)
    keys: PageKeys | None = None  # if it may share pages
    state: HeldState | None = None  # of recurrent layers, while it runs
    long_rope: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def unanswered(self) -> int:
        return self.request.rules.max_new_tokens - self.answered

    @property
    def answered(self) -> int:
        """Output tokens, those that a launched step has yet to give included."""
        return len(self.tokens) - len(self.request.prompt)

    @property
    def known(self) -> int:
        """How many of its first tokens are no stand-ins."""
        return len(self.request.prompt) + len(self.request.output)

    @property
    def lacks_scores(self) -> bool:
        """Whether some of its prompt's log-probabilities are still to come."""
        request = self.request
        return request.rules.scores_prompt and len(request.logprobs) < len(request.prompt) - 1


Step = list[tuple[Sequence, Chunk]]


class Scheduler:
    """Every step advances all decoding sequences, and fills up with prefill, oldest first.

    When the cache is full the newest sequence gives up its pages and is computed again later. The oldest
    never does, so some sequence always advances.

    With the prefix cache, a sequence begins after the pages that others of its salt have computed. Without
    it, only sequences that have a salt do, which are the answers to one request.

    A step is scheduled, launched, advanced over, and recorded. The next step may be scheduled before
    this one is recorded.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_sequences: int,
        step_tokens: int,
        prefill_first: bool = False,
        longest_short: int | None = None,
        lookahead: int = 0,
        decode_rows: int = 1,
    ) -> None:
        """`prefill_first` keeps prefill and decode in separate steps, so that each can be timed.

        A sequence that outgrows `longest_short` takes another RoPE for all its tokens, so it begins again.
        `lookahead` is the tokens after a page on which its content depends, as that of a draft head does.
        Prefill leaves `decode_rows` to each decoding sequence, for a draft of a fixed length.
        """
        self._lookahead, self.decode_rows = lookahead, decode_rows
        self._longest_short = longest_short or sys.maxsize
        self.cache, self.prefill_first = cache, prefill_first
        self.max_sequences = min(max_sequences, step_tokens)
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._scores = PromptScores(cache.pools[0])
        self.rounds: Counter[int] = Counter()  # how many decode steps gave a sequence how many tokens

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def schedule(self, inbox: Inbox, prefill_tokens: int) -> Step:
        for ended in [each for each in (*self.running, *self.waiting) if each.request.done]:
            self._retire(ended)  # it was ended from outside, as when a client leaves
        self._make_room()
        decodes = [self._chunk(sequence, 1) for sequence in self.running if sequence.pending == 1]
        step = [] if self.prefill_first else decodes
        budget = min(prefill_tokens, self.step_tokens - len(step) * self.decode_rows)
        prefilling = deque(
            sequence
            for sequence in self.running
            if sequence.pending > 1 or (self.prefill_first and not sequence.answered)
        )
        while budget > 0 and (sequence := prefilling.popleft() if prefilling else self._admit(inbox, step)):
            tokens = self.cache.fit(sequence.tables, sequence.cached, min(sequence.pending, budget))
            step.append(self._chunk(sequence, tokens))
            budget -= tokens
        return step or decodes

    def reserve_drafts(self, step: Step, block_size: int) -> dict[int, Sequence]:
        """Finds rows and pages for drafts, by place in the step. Every earlier step must be recorded."""
        drafting = {}
        spare = self.step_tokens - sum(len(chunk.tokens) for _, chunk in step)
        for place, (sequence, chunk) in enumerate(step):
            block = min(block_size, sequence.unanswered + 1, spare + 1)
            if not sequence.long_rope:
                block = min(block, self._longest_short - sequence.cached)
            # A ban holds for all the rows of a chunk, and a mask only for the first. The first token must not
            # wait for a draft, and the last needs none.
            midway = sequence.answered > 0 and sequence.unanswered > 1
            wanted = midway and sequence.pending == 1 and not chunk.bans_eos and block > 1
            wanted = wanted and sequence.request.rules.constraint is None
            end = sequence.cached + block
            if wanted and self.cache.grow(sequence.tables, end, end):
                sequence.draft.block, sequence.draft.room = block, min(block, sequence.unanswered) - 1
                drafting[place] = sequence
                spare -= block - 1
        return drafting

    def add_drafts(self, step: Step, drafting: dict[int, Sequence]) -> None:
        """Lengthens decoding chunks by the tokens that are likely to follow."""
        for place, sequence in drafting.items():
            chunk, guess = step[place][1], sequence.draft.guess
            chunk = chunk._replace(tokens=chunk.tokens + guess, samples=1 + len(guess))
            step[place] = sequence, self._with_slots(sequence, chunk, len(guess))

    def advance(self, step: Step) -> None:
        """Take in all that is known of a launched step without its tokens."""
        samples = 0
        for sequence, chunk in step:
            sequence.cached += len(chunk.tokens) - max(chunk.samples - 1, 0)  # a draft counts once accepted
            if sequence.keys is not None:
                self._publish(sequence)
            if chunk.samples:
                sequence.tokens.append(~samples)
                samples += chunk.samples
                if sequence.unanswered <= 0:
                    self._retire(sequence)

    def record(self, step: Step, output: StepOutput) -> None:
        """Gives each request its new tokens: one, and one more for each drafted token that was right."""
        tokens, logprobs = iter(output.tokens), iter(output.logprobs)
        for sequence, chunk in step:
            own, request = list(islice(tokens, chunk.samples)), sequence.request
            scores = None if chunk.logprobs is None else self._take_scores(sequence, chunk, logprobs)
            if not own or request.done:  # its end may have been seen only after this step was launched
                continue
            before, end = len(request.output), len(chunk.tokens) - chunk.samples + 1
            token = sequence.tokens[chunk.start + end] = self._add(own[0], request, scores)
            for drafted, following in zip(chunk.tokens[end:], own[1:], strict=True):
                if request.done or token != drafted:
                    break
                sequence.cached += 1
                sequence.tokens.append(token := self._add(following, request, scores))
            if sequence.keys is not None:
                self._publish(sequence)
            if before and not request.rules.is_warm_up:
                self.rounds[len(request.output) - before] += 1
            if request.done:
                self._retire(sequence)
            elif chunk.samples > 1:
                self.cache.roll_back(sequence.tables, len(sequence.tokens))
        next(tokens, None)  # waits for the device, even if no chunk samples

    def _take_scores(self, sequence: Sequence, chunk: Chunk, step: Iterator[Logprobs]) -> Iterator[Logprobs]:
        """Gives the request those of its prompt, and returns those of the chunk's sampled rows."""
        request, before = sequence.request, len(sequence.request.logprobs)
        scores = list(islice(step, len(chunk.scored)))
        if not all(math.isfinite(each.logprob) for each in scores):
            raise _broken_logits(request)
        request.logprobs += scores
        if scores and sequence.keys is not None:
            self._scores.keep(request, sequence.keys, before)
        return iter(list(islice(step, chunk.samples)))

    @staticmethod
    def _add(token: int, request: Request, scores: Iterator[Logprobs] | None) -> int:
        if token < 0:
            if request.rules.constraint is None:
                raise _broken_logits(request)
            request.fail(NOTHING_ALLOWED)
        elif scores:
            request.logprobs.append(next(scores))
        request.add(token)
        return token

    def _publish(self, sequence: Sequence) -> None:
        """Steps run in order, so a page may be shared as soon as the step that fills it is launched."""
        length, tables = min(sequence.cached, sequence.known - self._lookahead), sequence.tables
        pages = length // self.cache.page_tokens
        if sequence.keys is not None and tables and pages > tables[0].published:
            sequence.keys.cover(sequence.tokens, length)
            self.cache.publish(tables, sequence.keys, pages)
        if self.cache.states and sequence.state:
            self.cache.states.publish(sequence.state, sequence.keys or (), pages)

    def _retire(self, sequence: Sequence) -> None:
        # Steps run in order, so a later one may be given pages that a launched one still uses.
        self.cache.free(sequence.tables)
        if self.cache.states and sequence.state:
            self.cache.states.free(sequence.state)
            sequence.state = None
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _make_room(self) -> None:
        cache, short = self.cache, self._longest_short
        for sequence in [each for each in self.running if len(each.tokens) > short and not each.long_rope]:
            self._send_back(sequence)
            self._choose_rope(sequence)
        for sequence in self.running if cache.slides else ():
            cache.slide(sequence.tables, sequence.cached)
        for sequence in self.running:  # preempting shortens the list from its far end
            while not cache.grow(sequence.tables, len(sequence.tokens), sequence.cached + 1):
                if len(self.running) == 1:
                    raise self._too_long(sequence)
                self._send_back(newest := self.running[-1])
                self.preemptions += 1
                if newest is sequence:
                    return

    def _send_back(self, sequence: Sequence) -> None:
        self._retire(sequence)
        sequence.cached, sequence.draft = 0, Draft()
        self.waiting.appendleft(sequence)

    def _admit(self, inbox: Inbox, step: Step) -> Sequence | None:
        if len(self.running) >= self.max_sequences:
            return None
        while not self.waiting and (taken := inbox.take(1)):
            self.waiting.extend(
                self._choose_rope(Sequence(each, each.prompt.tolist())) for each in taken if not each.done
            )
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        # A spare page for each running sequence keeps a nearly full cache from preempting at every step.
        if not self.cache.has_room(len(sequence.tokens), spare=len(self.running)):
            if not self.running:
                raise self._too_long(sequence)
            return None
        states, shares = self.cache.states, sequence.keys is not None
        if (states and not states.has_room(shares)) or (found := self._find(sequence, step)) is None:
            return None
        if states:
            sequence.state = states.admit(len(sequence.request.prompt), found if shares else None)
            found = found[: sequence.state.found]
        if sequence.lacks_scores:
            self._scores.restore(sequence.request, found)
        sequence.tables = self.cache.admit(len(sequence.tokens), found)
        sequence.cached = len(found) * self.cache.page_tokens
        if self.cache.prefix_cache and sequence.request.cached_tokens is None:  # not after a preemption
            sequence.request.cached_tokens = sequence.cached
        self.running.append(self.waiting.popleft())
        return sequence

    def _choose_rope(self, sequence: Sequence) -> Sequence:
        """Its pages' keys depend on that too."""
        sequence.long_rope, salt = (
            len(sequence.tokens) > self._longest_short,
            sequence.request.rules.cache_salt,
        )
        if self.cache.prefix_cache or salt is not None:
            sequence.keys = PageKeys(
                salt, self.cache.page_tokens, self._lookahead, long_rope=sequence.long_rope
            )
        return sequence

    def _find(self, sequence: Sequence, step: Step) -> list[bytes] | None:
        """The keys of the pages that it need not compute. None if it should wait, as this step adds more."""
        if sequence.keys is None:
            return []
        sequence.keys.cover(sequence.tokens, sequence.known - self._lookahead)
        size = self.cache.page_tokens
        keys = sequence.keys[: (len(sequence.tokens) - 1) // size]  # the last token is needed for its logits
        usable = self._scores.known_pages(sequence.request, keys) if sequence.lacks_scores else len(keys)
        found = self.cache.find(keys[:usable])
        if following := keys[found : found + 1]:
            for other, chunk in step:
                if other.keys and other.keys[found : found + 1] == following and chunk.start // size <= found:
                    return None
        if states := self.cache.states:
            saved = states.find(keys[:found])
            for other, _ in step:
                coming = other.state.saves if other.state and other.pending > 1 else ()
                if other.keys and any(
                    saved < at <= found and other.keys[at - 1 : at] == [keys[at - 1]] for at in coming
                ):
                    return None
        return keys[:found]

    def _too_long(self, sequence: Sequence) -> MemoryError:
        return MemoryError(f"sample {sequence.request.index} alone is longer than the KV cache")

    def _with_slots(self, sequence: Sequence, chunk: Chunk, drafted: int = 0) -> Chunk:
        if not (self.cache.states and sequence.state):
            return chunk
        end = chunk.start + len(chunk.tokens)
        return chunk._replace(slots=self.cache.states.slots(sequence.state, chunk.start, end, drafted))

    def _chunk(self, sequence: Sequence, tokens: int) -> tuple[Sequence, Chunk]:
        start, rules = sequence.cached, sequence.request.rules
        chunk = Chunk(
            sequence.tokens[start : start + tokens],
            start,
            sequence.tables[:],  # they outlast the sequence's end
            int(tokens == sequence.pending),
            sequence.answered < rules.min_new_tokens and bool(rules.eos),
            long_rope=sequence.long_rope,
        )
        chunk = self._with_slots(sequence, chunk)
        if rules.logprobs is None:
            return sequence, chunk
        # Row n scores token n + 1, unless that has its score from before a preemption.
        first = max(start, len(sequence.request.logprobs)) + 1
        scored = sequence.tokens[first : start + tokens + 1] if sequence.lacks_scores else []
        return sequence, chunk._replace(logprobs=rules.logprobs, scored=scored)


def _broken_logits(request: Request) -> FloatingPointError:
    return FloatingPointError(f"the logits of sample {request.index} are not numbers, or overflowed")
