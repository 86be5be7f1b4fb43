"""The contract between the harness and any hardware: token ids in, token ids out."""

from __future__ import annotations

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

# What a SUT lists in its `decodings` if it follows each of these fields, of Decoding and of StopRules.
ADJUSTMENTS = {
    "repetition_penalty": "a repetition penalty",
    "presence_penalty": "a presence penalty",
    "frequency_penalty": "a frequency penalty",
    "min_p": "min_p",
    "logit_bias": "a logit bias",
}
EXTRAS = {
    "constraint": "a token mask",
    "logprobs": "log-probabilities",
    "scores_prompt": "prompt log-probabilities",
}
DECODINGS = ("greedy", "beams", "sampling", *ADJUSTMENTS.values(), *EXTRAS.values())


class BrokenAnswer(RuntimeError):
    """The backend's output cannot be what was asked for."""


@dataclass(frozen=True, slots=True)
class Decoding:
    """How tokens are chosen. The default is greedy."""

    beams: int = 1  # beam search ends once this many beams have ended
    temperature: float = 0  # above 0, tokens are sampled
    top_p: float = 1
    top_k: int | None = None
    seed: int = 0
    repetition_penalty: float = 1  # for the tokens of the prompt and of the output
    presence_penalty: float = 0  # is taken off the logit of each token that the output has
    frequency_penalty: float = 0  # the same, for each time that the output has it
    min_p: float = 0  # a token is dropped if it is less likely than this share of the likeliest
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, each with what is added to its logit

    @property
    def method(self) -> str:
        return "beams" if self.beams > 1 else "sampling" if self.temperature else "greedy"

    @property
    def needs(self) -> list[str]:
        """What a SUT must list in its `decodings`."""
        return [self.method, *_needs(self, Decoding(), ADJUSTMENTS)]

    def seed_for(self, row: int) -> int:
        """A seed of the row's own: its answer then owes nothing to its batch, and equal prompts differ."""
        return self.seed << 32 | row


def _needs(asked: object, default: object, needs: dict[str, str]) -> list[str]:
    return [need for name, need in needs.items() if getattr(asked, name) != getattr(default, name)]


class TokenMask(Protocol):
    def allowed(self, output: list[int]) -> np.ndarray:
        """int32 words. Token t may follow `output` if there is a word t // 32, and it has bit t % 32."""


class Constraint(Protocol):
    """What an output must look like. It is pickled on its way to the SUT."""

    def start(self) -> TokenMask: ...


class Logprobs(NamedTuple):
    """Of one token, by the model's own logits: before any penalty, mask or temperature."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, best first, each with its own


@dataclass(frozen=True, slots=True)
class StopRules:
    """When an output ends, and how it is decoded until then. The EOS or stop sequence that ends it is kept.

    As in transformers, `min_new_tokens` counts the tokens before the one that stops the output. The default
    of 1 therefore gives the two tokens that LoadGen needs to compute a time per output token.
    """

    max_new_tokens: int
    min_new_tokens: int = 1
    eos: frozenset[int] = frozenset()
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    decoding: Decoding = Decoding()
    cache_salt: str | None = None  # a prefix cache shares KV only among requests of one salt
    constraint: Constraint | None = None  # hardware follows it through `Request.allowed_tokens`
    logprobs: int | None = None  # unless None, each token needs its Logprobs, with a `top` of this length
    scores_prompt: bool = False  # so does each of the prompt's tokens but the first
    is_warm_up: bool = field(default=False, compare=False)  # so it counts in none of a SUT's figures

    @property
    def needs(self) -> list[str]:
        """What a SUT must list in its `decodings`."""
        return self.decoding.needs + _needs(self, StopRules(1), EXTRAS)

    def ends(self, output: list[int]) -> bool:
        if len(output) >= self.max_new_tokens or output[-1] in self.eos:
            return True
        if not self.stop_sequences or len(output) <= self.min_new_tokens:
            return False
        return any(tuple(output[-len(stop) :]) == stop for stop in self.stop_sequences)


class Listener:
    """Hears what happens to requests. Calls come from whichever thread generates."""

    def taken(self, request: Request) -> None:
        pass

    def first_token(self, request: Request) -> None:
        pass

    def tokens(self, count: int) -> None:
        """Any tokens but the last of an output."""

    def finished(self, request: Request) -> None:
        pass

    def failed(self, request: Request, error: BaseException) -> None:
        """In place of `finished`. Raising here keeps an error that nobody listens for from being lost."""
        raise error

    def alive(self) -> None:
        pass


class Request:
    """One sample to answer. Hardware reads `prompt` and `rules`, and calls `add` as tokens come to exist."""

    __slots__ = (
        "_listener",
        "_mask",
        "_when_done",
        "cached_tokens",
        "counted",
        "done",
        "first_token_at",
        "in_one_piece",
        "index",
        "logprobs",
        "output",
        "prompt",
        "rules",
    )

    def __init__(self, index: int, prompt: np.ndarray, rules: StopRules, listener: Listener | None = None):
        self.index = index  # the dataset row
        self.prompt = prompt
        self.rules = rules
        self.output: list[int] = []
        self.logprobs: list[Logprobs] = []  # the prompt's, then the output's: each before its token is added
        self.cached_tokens: int | None = None  # of the prompt. A prefix cache sets it before the first token
        self.counted: int | None = None  # what a server generated, where `output` is only its text's ids
        self.first_token_at = 0.0
        self.in_one_piece = False  # all its tokens came at once, so only its end was timed
        self.done = False
        self._listener = listener or Listener()
        self._mask: TokenMask | None = None
        self._when_done: Callable[[Request], None] | None = None

    @property
    def may_stop(self) -> bool:
        """Whether the next token may be an EOS."""
        return len(self.output) >= self.rules.min_new_tokens

    def allowed_tokens(self) -> np.ndarray | None:
        """The `TokenMask`'s words for the next token, or None for any. A mask's error fails this request."""
        if self.rules.constraint is None or self.done:
            return None
        try:
            self._mask = self._mask or self.rules.constraint.start()
            return self._mask.allowed(self.output)
        except Exception as error:
            self.fail(error)
            return None

    def add(self, token: int) -> None:
        """Append a token. Whatever follows the output's end, such as a batch's padding, is dropped."""
        if self.done:
            return
        self.output.append(operator.index(token))
        if len(self.output) == 1:
            self.first_token_at = time.perf_counter()
            self._listener.first_token(self)
        if self.rules.ends(self.output):
            self._end()
        else:
            self._listener.tokens(1)

    def extend(self, tokens: Iterable[int]) -> None:
        if self.done:
            return
        rest, rules = iter(tokens), self.rules
        self.in_one_piece |= not self.output  # the listener hears of the end from inside the loop
        for token in rest:
            self.add(token)
            if not (self.done or rules.stop_sequences):
                # Only an EOS or the maximum can end it now, so all before those go in without a look at each.
                ahead = list(map(operator.index, islice(rest, rules.max_new_tokens - len(self.output))))
                end = min(map(ahead.index, rules.eos.intersection(ahead)), default=len(ahead) - 1)
                if ahead:
                    self.output += ahead[:end]
                    self._listener.tokens(end)
                    self.add(ahead[end])
        self.in_one_piece &= self.done

    def alive(self) -> None:
        """Tell the watchdog that work goes on although no token is settled, as in a beam search."""
        self._listener.alive()

    def finish(self) -> None:
        """The hardware has no more tokens for it. That is a failure, unless a stop rule has ended it."""
        if len(self.output) >= self.rules.max_new_tokens:  # which a server of text may have lowered
            self._end()
        elif not self.done:
            problem = (
                f"the answer ended after {len(self.output)} tokens of at most {self.rules.max_new_tokens}, "
                "with no EOS or stop sequence, so it was cut short. If the backend keeps its EOS to itself, "
                "add one of request.rules.eos."
            )
            self.fail(BrokenAnswer(problem))

    def cancel(self) -> None:
        """End the output here, since nobody waits for the rest."""
        self._end()

    def _end(self) -> None:
        if not self.done:
            self.done = True
            self._listener.finished(self)
            if self._when_done:
                self._when_done(self)

    def fail(self, error: BaseException | str) -> None:
        """End the run with this cause, from where raising would reach nobody. A whole answer stands."""
        if not self.done:
            self.done = True
            cause = error if isinstance(error, BaseException) else RuntimeError(error)
            self._listener.failed(self, cause)
            if self._when_done:
                self._when_done(self)

    def when_done(self, callback: Callable[[Request], None]) -> None:
        """Calls it, at least once, when the request has finished or failed. A request keeps one callback."""
        self._when_done = callback
        if self.done:
            callback(self)


class Inbox:
    """Requests waiting for the hardware, oldest first."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener or Listener()
        self._waiting: deque[Request] = deque()
        self._changed = threading.Condition()
        self.closed = False

    @classmethod
    def holding(cls, requests: Iterable[Request]) -> Inbox:
        """An inbox with these requests and no more to come."""
        inbox = cls()
        inbox.put(requests)
        inbox.close()
        return inbox

    def put(self, requests: Iterable[Request]) -> None:
        with self._changed:
            self._waiting.extend(requests)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def withdraw(self, request: Request) -> bool:
        """Removes a waiting request, unless it is the first, which `wait` or `peek` may have promised."""
        with self._changed:
            if request not in self._waiting or request is self._waiting[0]:
                return False
            self._waiting.remove(request)
            return True

    def peek(self) -> Request | None:
        """The request that `take` would give first."""
        with self._changed:
            return self._waiting[0] if self._waiting else None

    def wait(self) -> bool:
        """Block until a request waits. False once the inbox is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.closed)
            return bool(self._waiting)

    def take(self, limit: int) -> list[Request]:
        """Up to `limit` requests, without blocking."""
        with self._changed:
            taken = [self._waiting.popleft() for _ in range(min(limit, len(self._waiting)))]
        for request in taken:
            self._listener.taken(request)
        return taken

    def alive(self) -> None:
        """Tell the watchdog that work goes on although it has given no token, as in a long prefill."""
        self._listener.alive()


def serve_in_batches(inbox: Inbox, batch_size: int, generate: Callable[[list[Request]], None]) -> None:
    """Static batching: each batch is what waits when the one before it has ended."""
    while inbox.wait():
        batch = inbox.take(batch_size)
        generate(batch)
        for request in batch:
            request.finish()
