"""The cache manager: which pages each sequence holds, in each group of layers. Integers only."""

from collections.abc import Sequence

from sut.engine.page_pool import BlockTable, PagePool
from sut.engine.page_pool import LayerGroup as LayerGroup
from sut.engine.states import StatePool

# A windowed layer holds all of a chunk at once, so long chunks would take back what the window saves.
WINDOWED_CHUNK = 512

Tables = list[BlockTable]  # one sequence's, for each group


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
