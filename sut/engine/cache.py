"""The cache manager: which pages each sequence holds, in each group of layers. Integers only."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# A windowed layer holds all of a chunk at once, so long chunks would take back what the window saves.
WINDOWED_CHUNK = 512


class LayerGroup(NamedTuple):
    """Layers that share a pool of pages. The first group keeps every token, and has those that none lists."""

    pages: int
    window: int | None = None  # a page comes back once it lies further behind than this
    layers: tuple[int, ...] = ()
    page_bytes: int = 0  # of one page in all its layers


class BlockTable(list[int]):
    returned = 0  # its first entries are stale: this many pages have gone back to the pool


Tables = list[BlockTable]  # one sequence's, for each group


class PagePool:
    """Hands out the lowest free pages, so the cache's untouched end never takes up memory."""

    def __init__(self, group: LayerGroup, page_tokens: int) -> None:
        self.total, self.window, self.page_bytes = group.pages, group.window, group.page_bytes
        self.page_tokens = page_tokens
        self.touched = 0  # the most pages ever in use at once
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.total - self.touched + len(self._returned)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def held(self, tokens: int) -> int:
        """The most pages of a sequence of this length, between two steps."""
        return min(self.needed(tokens), self.needed(self.window) + 1) if self.window else self.needed(tokens)

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Extend a block table to hold `tokens`. False, with nothing taken, if too few pages are free."""
        missing = self.needed(tokens) - len(table)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._returned:
                table.append(heapq.heappop(self._returned))
            else:
                table.append(self.touched)
                self.touched += 1
        return True

    def release(self, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)


class CacheManager:
    def __init__(self, groups: Sequence[LayerGroup], page_tokens: int) -> None:
        self.pools = [PagePool(group, page_tokens) for group in groups]
        self.slides = any(group.window for group in groups)
        self._page_tokens = page_tokens

    def admit(self, length: int, spare: int) -> Tables:
        """For a sequence of this length, if each pool can hold it with `spare` pages left. Otherwise none."""
        if any(pool.held(length) + spare > pool.free for pool in self.pools):
            return []
        tables = [BlockTable() for _ in self.pools]
        self.grow(tables, length, 0)
        return tables

    def grow(self, tables: Tables, length: int, end: int) -> bool:
        """Takes pages for all of `length`, but with a window only as far as the next step's `end`."""
        for index, pool in enumerate(self.pools):
            tokens, table = end if pool.window else length, tables[index]
            if tokens > len(table) * self._page_tokens and not pool.grow(table, tokens):
                return False
        return True

    def fit(self, tables: Tables, cached: int, tokens: int) -> int:
        """Takes pages for as many of a prefill's next tokens as it can, and returns how many that is."""
        for pool, table in zip(self.pools, tables, strict=True):
            if pool.window:
                room = (len(table) + pool.free) * self._page_tokens - cached
                tokens = min(tokens, room, max(WINDOWED_CHUNK, pool.window))
        self.grow(tables, cached + tokens, cached + tokens)
        return tokens

    def slide(self, tables: Tables, cached: int) -> None:
        """Gives back the pages that no query can see any more."""
        for index, pool in enumerate(self.pools):
            table = tables[index]
            if pool.window and (unseen := (cached + 1 - pool.window) // self._page_tokens) > table.returned:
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
        self.roll_back(tables, 0)
        tables.clear()
