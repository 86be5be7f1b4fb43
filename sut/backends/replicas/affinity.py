"""Which replica's prefix cache holds a conversation, as far as the prompts that went there tell."""

from __future__ import annotations

from collections import OrderedDict

from sut.backends.replicas.handle import ReplicaHandle
from sut.engine.page_keys import PageKeys
from sut.request import Request

BLOCK_TOKENS = 64
MOST_BLOCKS = 2**18  # that are remembered, in about 50 MiB
MOST_EXTRA = 4  # open requests beyond the asking replica's. Else one system prompt would draw all the work


class Affinity:
    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, ReplicaHandle] = OrderedDict()  # least recently used first

    def place(self, request: Request, asking: ReplicaHandle) -> ReplicaHandle:
        """The replica with the longest prefix, unless it is much the busier. Otherwise the one asking."""
        keys, holders = PageKeys(request.rules.cache_salt, BLOCK_TOKENS), self._holders
        keys.cover(request.prompt.tolist(), len(request.prompt))
        # A conversation's second turn may be mostly new, but a short system prompt is not worth a wait.
        known = (holders[key] for key in reversed(keys[len(keys) // 4 :]) if key in holders)
        taker = next(known, asking)
        if len(taker.open) >= len(asking.open) + MOST_EXTRA:
            taker = asking
        for key in reversed(keys):
            holders[key] = taker
            holders.move_to_end(key)
        while len(holders) > MOST_BLOCKS:
            holders.popitem(last=False)
        return taker
