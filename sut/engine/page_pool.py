"""The pages of one group of layers: which are free, shared or kept for later. Integers only."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class LayerGroup(NamedTuple):
    """Layers that share a pool of pages. The first group keeps every token, and has those that none lists."""

    pages: int
    window: int | None = None  # a page comes back once it lies further behind than this
    layers: tuple[int, ...] = ()
    page_bytes: int = 0  # of one page in all its layers
    # Recurrent layers are the last group. Their page is a slot, which holds one state of them all.
    recurrent: bool = False
    drafts: int = 0  # the most tokens that such a state can take back


class BlockTable(list[int]):
    returned = 0  # its first entries are stale: this many pages have gone back to the pool
    published = 0  # this many of its first pages are whole, and were given their keys


class PagePool:
    """Hands out the lowest free pages, so the cache's untouched end never takes up memory.

    A whole page may have a key, by which other sequences find and share it. Once nobody holds it, it is idle:
    it keeps its content until its place is needed.
    """

    def __init__(self, group: LayerGroup, page_tokens: int, keeps: bool) -> None:
        """Unless it `keeps` idle pages, they are evicted before any more memory is touched."""
        self.total, self.window, self.page_bytes = group.pages, group.window, group.page_bytes
        self.page_tokens, self._keeps = page_tokens, keeps
        # A shared page counts for each holder. So all the block tables together have at most `total` entries,
        # which is the room that a GPU has for them, and preempting a sequence always makes room.
        self.free = self.total
        self.touched = 0  # the most pages ever in use at once
        self.by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._sharers: Counter[int] = Counter()  # a page's holders beyond the first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._returned: list[int] = []

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def held(self, tokens: int) -> int:
        """The most pages of a sequence of this length, between two steps."""
        return min(self.needed(tokens), self.needed(self.window) + 1) if self.window else self.needed(tokens)

    def unseen(self, cached: int) -> int:
        """How many of a sequence's first pages no further query can see."""
        return max(cached + 1 - self.window, 0) // self.page_tokens if self.window else 0

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Extend a block table to hold `tokens`. False, with nothing taken, if too few pages are free."""
        missing = self.needed(tokens) - len(table)
        if missing > self.free:
            return False
        table.extend(self.take() for _ in range(missing))
        return True

    def take(self) -> int:
        self.free -= 1
        if self._returned:
            return heapq.heappop(self._returned)
        if self._idle and (self.touched == self.total or not self._keeps):
            page, _ = self._idle.popitem(last=False)
            del self.by_key[self._key_of.pop(page)]
            return page
        self.touched += 1
        return self.touched - 1

    def release(self, pages: list[int]) -> None:
        """A page is of no use without those before it, so the last are the first to be evicted."""
        self.free += len(pages)
        for page in reversed(pages):
            if page in self._sharers:
                self._sharers[page] -= 1
                if not self._sharers[page]:
                    del self._sharers[page]
            elif page in self._key_of:
                self._idle[page] = None
            else:
                heapq.heappush(self._returned, page)

    def share(self, keys: Sequence[bytes]) -> BlockTable:
        """A table that begins with the pages of these keys, as far as the window still shows them."""
        unseen = self.unseen(len(keys) * self.page_tokens)
        table = BlockTable([0] * unseen)
        table.returned, table.published = unseen, len(keys)
        for key in keys[unseen:]:
            table.append(page := self.by_key[key])
            self.free -= 1
            if page in self._idle:
                del self._idle[page]
            else:
                self._sharers[page] += 1
        return table

    def publish(self, page: int, key: bytes) -> None:
        """Of two pages with the same content the newer gets the key, so that a prefix ages as a whole."""
        self.forget(key)
        self.by_key[key], self._key_of[page] = page, key

    def forget(self, key: bytes) -> None:
        if (page := self.by_key.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._returned, page)
