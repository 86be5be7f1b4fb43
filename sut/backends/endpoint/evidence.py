"""Whether a server did the work as asked: the whole prompt, the whole answer, and no KV from earlier.

What arrived is the evidence. A server's own count stands only where that bears it out.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sut.backends.endpoint.protocols import ReplyChunk, ServerFailure

# Tokenising an answer's text again seldom gives fewer tokens than the model made. Gibberish gives more.
MERGED, SPLIT = 1.1, 1.25
# Over many answers, real text is within a token of its count.
MERGED_IN_ALL, MOST_SURPLUS = 1.02, 32
UNSPOKEN = 3  # tokens that leave no text, such as an EOS, or the start of a character at an answer's end
REASONING_MARKS, EMPTY_REASONING = 12, 4  # tokens around the reasoning, which a server takes out
LEAST_OF_PROMPT = 0.97  # two programs' readings of one tokenizer differ a little
TEMPLATE_TOKENS = 64  # what a server's chat template may have beyond the model's
BY_CHANCE = 8  # tokens with which two synthetic prompts may both begin

ROUNDS, MOST_LOSSES = 20, 2
QUICKER = 0.8  # a repeated prompt's time over a new one's, below which the repeat wins a round


@dataclass(frozen=True)
class Arrived:
    """The text of an answer, measured."""

    tokens: int  # by tokenising it again
    events: int  # those that held text, and so a token at least
    broken: int  # replacement characters. One stands for a byte, and may itself take three tokens
    has_reasoning: bool
    removed: int  # tokens that a server may take out of the text: reasoning's marks, and a stop sequence

    @property
    def least(self) -> float:
        return (self.tokens - 2 * self.broken - UNSPOKEN) / SPLIT

    @property
    def most(self) -> float:
        return max(self.tokens, self.events) * MERGED + UNSPOKEN + self.removed

    def add_surplus(self, count: int, surplus: float) -> float:
        """To that of the earlier answers. What a tokenizer explains in one answer, it does not in each."""
        surplus += count - max(self.tokens, self.events) * MERGED_IN_ALL - 1 - self.removed  # 1 for an EOS
        if surplus > MOST_SURPLUS:
            raise ServerFailure(
                f"keeps counting more tokens than it sends, lately {count} for text of {self.tokens}. "
                "It caps its answers, miscounts, or has another tokenizer than --model."
            )
        return surplus


def count_of_ids(told: ReplyChunk, received: int, omissible: int, asked: int, is_whole: bool) -> int:
    """The tokens of a reply that gave ids. Its text shows that up to `omissible` more came without one."""
    count = max(told.generated or 0, received)
    _check_end(told, count, asked, may_be_short=is_whole)
    # Some servers leave the last token out of their count.
    if told.generated and not received - 1 <= told.generated <= received + omissible:
        raise ServerFailure(f"counted {told.generated} tokens, and sent {received}")
    return count


def count_of_text(told: ReplyChunk, text: Arrived, asked: int) -> tuple[int, int]:
    """The tokens that a reply's text stands for, and those of reasoning that the server kept to itself."""
    if not told.generated:
        reached = told.end == "length" and text.least <= asked <= text.most
        count = asked if reached or text.least <= asked < text.tokens else text.tokens
        _check_end(told, count, asked)
        return count, 0
    # Reasoning may be counted and not sent, or sent and counted apart.
    apart = told.reasoning_tokens if text.has_reasoning else -told.reasoning_tokens
    count = min(told.generated, told.generated + apart, key=lambda each: abs(each - text.tokens))
    hidden = max(told.generated - count, 0)
    if count == asked - 1 and max(text.tokens, text.events, count * 1.01) >= asked and told.end == "length":
        count = asked  # some servers leave the last token out of their count
    if hidden and told.end == "length":
        raise ServerFailure(
            f"spent {hidden} of its {asked} tokens on reasoning that it does not send, so they cannot be "
            "timed. Have it send its reasoning, or switch that off."
        )
    _check_end(told, count, asked)
    if not text.least <= count <= text.most:
        raise ServerFailure(
            f"counted {count} tokens, and sent text of {text.tokens}. It hides reasoning, miscounts, or "
            "has another tokenizer than --model."
        )
    return count, hidden


def _check_end(told: ReplyChunk, count: int, asked: int, may_be_short: bool = False) -> None:
    if told.end is None:
        raise ServerFailure(f"cut its stream after {count} tokens")
    if told.end not in ("stop", "length"):
        raise ServerFailure(f"gave up after {count} tokens, for the reason {told.end!r}")
    if told.end == "length" and count < asked and not may_be_short:
        raise ServerFailure(
            f"stopped at a limit of its own, after {count} of {asked} tokens. "
            "Is its context too small, or its output capped?"
        )
    if count > asked + 1:
        raise ServerFailure(f"gave {count} tokens, and was asked for at most {asked}")


def check_prompt_of_ids(told: ReplyChunk, sent: int) -> None:
    if told.prompt_tokens and told.prompt_tokens != sent:
        raise ServerFailure(f"read {told.prompt_tokens} prompt tokens, and was sent {sent}")


def check_prompt_of_text(told: ReplyChunk, sent: int, measure: Callable[[], tuple[int, int]]) -> None:
    """`measure` gives the tokens of the text that was sent, without and with the model's template."""
    if not (read := told.prompt_tokens) or sent <= read <= sent + TEMPLATE_TOKENS:
        return  # as most are, which spares tokenising them while they are timed
    bare, wrapped = measure()
    # Some servers count only the tokens that were not in their cache.
    if read + (told.cached_tokens or 0) < LEAST_OF_PROMPT * min(bare, sent) - UNSPOKEN:
        raise ServerFailure(
            f"read {read:,} tokens of a prompt of {sent:,}. Start it with a larger context, and check that "
            "its tokenizer is that of --model."
        )
    if read > MERGED * max(wrapped, sent) + TEMPLATE_TOKENS:
        raise ServerFailure(
            f"read {read:,} tokens for a prompt of {sent:,}. It adds text of its own, or its tokenizer is "
            "not that of --model."
        )


def shows_reuse(told: ReplyChunk, sent: int, is_new: bool) -> bool:
    """Even a prompt that `is_new` shares its template with earlier ones."""
    shared = max((told.prompt_tokens or 0) - sent, 0) + BY_CHANCE if is_new else 0
    return (told.cached_tokens or 0) > shared


async def repeats_are_quicker(seconds_for: Callable[[bool], Awaitable[float]], order: random.Random) -> bool:
    """A sign test. `seconds_for` times the last prompt again if given True, and otherwise a new one.

    Each round has one of each, in random order, so that no drift or rhythm of the machine favours either.
    Noise only adds time, so the best times of a server without a cache soon meet, usually in two rounds.
    """
    best, losses = {True: float("inf"), False: float("inf")}, 0
    for played in range(1, ROUNDS + 1):
        times = {repeats: await seconds_for(repeats) for repeats in order.sample([True, False], 2)}
        best = {repeats: min(best[repeats], times[repeats]) for repeats in best}
        losses += times[True] >= QUICKER * times[False]
        if losses > MOST_LOSSES or (played > 1 and best[True] >= QUICKER * best[False]):
            return False
    return True
