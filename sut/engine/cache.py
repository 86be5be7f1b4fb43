"""The cache manager: which pages each sequence holds, in each group of layers. Integers only."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from sut.engine.states import StatePool

# A windowed layer holds all of a chunk at once, so long chunks would take back what the window saves.
WINDOWED_CHUNK = 512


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


Tables = list[BlockTable]  # one sequence's, for each group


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


class CacheManager:
    def __init__(self, groups: Sequence[LayerGroup], page_tokens: int, prefix_cache: bool = False) -> None:
        self.all_pools = [PagePool(group, page_tokens, prefix_cache) for group in groups]
        self.pools = self.all_pools[: len(groups) - groups[-1].recurrent]  # those with block tables
        self.states = StatePool(self.all_pools[-1], prefix_cache) if groups[-1].recurrent else None
        self.slides = any(group.window for group in groups)
        self.page_tokens, self.prefix_cache = page_tokens, prefix_cache

    def has_room(self, length: int, spare: int) -> bool:
        """Whether each pool can hold a sequence of this length, with `spare` pages left."""
        return all(pool.held(length) + spare <= pool.free for pool in self.pools)

    def find(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which a sequence can begin: each pool has all that it would see."""
        found, missing = 0, [0] * len(self.pools)  # each pool's last missing page, counted from 1
        for count, key in enumerate(keys, 1):
            for index, pool in enumerate(self.pools):
                if key not in pool.by_key:
                    missing[index] = count
            if missing[0]:  # the first group sees every page
                break
            cached = count * self.page_tokens
            if all(last <= pool.unseen(cached) for pool, last in zip(self.pools, missing, strict=True)):
                found = count
        return found

    def admit(self, length: int, found: Sequence[bytes] = ()) -> Tables:
        """For a sequence that there is room for. It begins with the pages of the keys that were `found`."""
        tables = [pool.share(found) for pool in self.pools]
        self.grow(tables, length, 0)
        return tables

    def publish(self, tables: Tables, keys: Sequence[bytes], pages: int) -> None:
        """Lets others find the first `pages` of a sequence. It must never write to those again."""
        for pool, table in zip(self.pools, tables, strict=True):
            for index in range(max(table.published, table.returned), pages):
                pool.publish(table[index], keys[index])
            table.published = pages

    def grow(self, tables: Tables, length: int, end: int) -> bool:
        """Takes pages for all of `length`, but with a window only as far as the next step's `end`."""
        for index, pool in enumerate(self.pools):
            tokens, table = end if pool.window else length, tables[index]
            if tokens > len(table) * self.page_tokens and not pool.grow(table, tokens):
                return False
        return True

    def fit(self, tables: Tables, cached: int, tokens: int) -> int:
        """Takes pages for as many of a prefill's next tokens as it can, and returns how many that is."""
        for pool, table in zip(self.pools, tables, strict=True):
            if pool.window:
                room = (len(table) + pool.free) * self.page_tokens - cached
                tokens = min(tokens, room, max(WINDOWED_CHUNK, pool.window))
        self.grow(tables, cached + tokens, cached + tokens)
        return tokens

    def slide(self, tables: Tables, cached: int) -> None:
        """Gives back the pages that no query can see any more."""
        for index, pool in enumerate(self.pools):
            table = tables[index]
            if pool.window and (unseen := pool.unseen(cached)) > table.returned:
                pool.release(table[table.returned : unseen])
                table.returned = unseen

    def roll_back(self, tables: Tables, length: int) -> None:
        """Gives back the pages beyond `length` tokens, such as those of rejected drafts."""
        for index, table in enumerate(tables):
            pool = self.pools[index]
            kept = max(pool.needed(length), table.returned)
            pool.release(table[kept:])
            del table[kept:]

    def free(self, tables: Tables) -> None:
        """Each table keeps its entries, for a step's chunk that still holds it."""
        for pool, table in zip(self.pools, tables, strict=False):
            pool.release(table[table.returned :])
        tables.clear()
