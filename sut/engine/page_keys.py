"""What a page of KV is found by: a hash of the salt and of every token up to the page's end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256


class PageKeys(list[bytes]):
    """One sequence's. The hash is cryptographic, since a collision would give one client another's KV."""

    def __init__(
        self, salt: str | None, page_tokens: int, lookahead: int = 0, long_rope: bool = False
    ) -> None:
        """With a `lookahead`, a page's key also covers that many tokens after its end."""
        self._lookahead = lookahead
        self._root, self._page_tokens = sha256(ascii((salt, long_rope)).encode()).digest(), page_tokens

    def cover(self, tokens: Sequence[int], length: int) -> None:
        """Adds a key for each whole page of the first `length` tokens that has none yet."""
        size = self._page_tokens
        for end in range((len(self) + 1) * size, length + 1, size):
            page = array("i", tokens[end - size : end + self._lookahead]).tobytes()
            self.append(sha256((self[-1] if self else self._root) + page).digest())
