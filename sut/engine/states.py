"""Which slots hold the state of recurrent layers. Integers only.

Unlike KV, a state serves one position only. So a prefix can be reused only where a copy was saved.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sut.engine.kernels import StateSlots
from sut.engine.page_pool import PagePool

PROMPT_TAIL = 8  # tokens that the next turn may lack, such as those with which a template opens the thoughts
SHARING_SLOTS = 4  # the most that a sequence begins with: its own, one to copy, and two to save in


@dataclass(slots=True)
class HeldState:
    own: int
    source: int | None  # the saved state that its first chunk begins from
    found: int  # the pages before that state
    prompt: int  # in tokens
    saves: dict[int, int] = field(default_factory=dict)  # the slots of copies to come, by their pages
    in_answer: bytes = b""  # the key of its latest copy beyond the prompt


class StatePool:
    """A slot is a page of a pool. A saved state has the key of the KV page at whose end it stands.

    States are saved shortly before a prompt's end, where a prompt parts from an earlier one, and at the last
    whole page of an answer.
    """

    def __init__(self, pool: PagePool, saves_answers: bool) -> None:
        self.pool, self._saves_answers = pool, saves_answers

    def has_room(self, shares: bool) -> bool:
        return self.pool.free >= min(SHARING_SLOTS if shares else 1, self.pool.total)

    def find(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which there is a saved state."""
        return next((pages for pages in range(len(keys), 0, -1) if keys[pages - 1] in self.pool.by_key), 0)

    def admit(self, prompt: int, seen: Sequence[bytes] | None) -> HeldState:
        """`seen` are the keys of its pages that the cache has. Without them it shares nothing."""
        pool, found = self.pool, self.find(seen or ())
        source = pool.share(seen[found - 1 : found])[0] if seen and found else None
        state = HeldState(pool.take(), source, found, prompt)
        if seen is not None:
            end = (prompt - PROMPT_TAIL) // pool.page_tokens
            # A conversation's next turn parts within a page of the last copy, and nobody else parts there.
            for pages in (end, len(seen)) if found + 1 < len(seen) < end else (end,):
                if pages > found and pool.free:
                    state.saves[pages] = pool.take()
        return state

    def slots(self, state: HeldState, start: int, end: int, drafted: int = 0) -> StateSlots:
        """For the chunk of these positions."""
        pool, size = self.pool, self.pool.page_tokens
        pages = end // size
        if self._saves_answers and pages * size > max(start, state.prompt) and pool.free:
            state.saves[pages] = state.saves[pages] if pages in state.saves else pool.take()
        saves = sorted((at * size, slot) for at, slot in state.saves.items() if start < at * size <= end)
        return StateSlots(state.own, state.source, saves, drafted)

    def publish(self, state: HeldState, keys: Sequence[bytes], pages: int) -> None:
        """After each of its steps. Lets others find what it has saved within its first `pages`."""
        pool = self.pool
        if state.source is not None:
            pool.release([state.source])
            state.source = None
        for at in sorted(at for at in state.saves if at <= pages):
            if at * pool.page_tokens > state.prompt:
                pool.forget(state.in_answer)
                state.in_answer = keys[at - 1]
            pool.publish(state.saves[at], keys[at - 1])
            pool.release([state.saves.pop(at)])

    def free(self, state: HeldState) -> None:
        self.pool.release(
            [slot for slot in (state.own, state.source, *state.saves.values()) if slot is not None]
        )
