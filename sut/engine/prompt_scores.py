"""The log-probabilities that cached pages gave, so that a prompt that needs its own can still share them."""

import pickle
from collections.abc import Sequence

from sut.engine.page_pool import PagePool
from sut.request import Request


class PromptScores:
    """A page's rows score the tokens from its second to the one after its end, so that one is in the key.

    An entry lasts until its page scores something else, so there are never more of them than pages. Pickled,
    it is a small fraction of that page's KV.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._size = pool, pool.page_tokens
        self._by_page: dict[int, tuple[object, bytes]] = {}

    def keep(self, request: Request, keys: Sequence[bytes], before: int) -> None:
        """Of the published pages that were completed since the request had `before` scores."""
        size = self._size
        for index in range(before // size, len(request.logprobs) // size):
            scores = pickle.dumps(request.logprobs[index * size : (index + 1) * size])
            self._by_page[self._pool.by_key[keys[index]]] = self._key(request, keys, index), scores

    def known_pages(self, request: Request, keys: Sequence[bytes]) -> int:
        """How many of these pages it can share, and still get every score."""
        first = len(request.logprobs) // self._size
        return next((at for at in range(first, len(keys)) if not self._find(request, keys, at)), len(keys))

    def restore(self, request: Request, keys: Sequence[bytes]) -> None:
        """Gives it the scores of those pages. After a preemption it has some already."""
        first, had = divmod(len(request.logprobs), self._size)
        for index in range(first, len(keys)):
            request.logprobs += pickle.loads(self._find(request, keys, index))[had * (index == first) :]

    def _find(self, request: Request, keys: Sequence[bytes], index: int) -> bytes:
        key, scores = self._by_page.get(self._pool.by_key.get(keys[index], -1), (None, b""))
        return scores if key == self._key(request, keys, index) else b""

    def _key(self, request: Request, keys: Sequence[bytes], index: int) -> object:
        return keys[index], int(request.prompt[(index + 1) * self._size]), request.rules.logprobs
