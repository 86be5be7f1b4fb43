"""Guesses from a sample's own text: where its last tokens occurred before, what followed may follow again."""

from __future__ import annotations

from dataclasses import dataclass

LONGEST_MATCH = 16


@dataclass(slots=True)
class NgramLookup:
    """The longest earlier match of the end of one sequence, and of the guesses behind it."""

    text: str = ""  # a character for each token, which lets str.rfind do the searching
    known: int = 0  # how much of it is no guess
    matched: int = 0  # the length of the match
    source: int = 0  # where the match ends

    def restart(self, tokens: list[int]) -> None:
        """Replaces the guesses by the tokens that came."""
        self.text, self.known = self.text[: self.known] + "".join(map(chr, tokens[self.known :])), len(tokens)
        self._search()

    def add(self, token: int) -> None:
        self.text += chr(token)
        if self.matched and self.text[self.source] == self.text[-1]:
            self.matched, self.source = min(self.matched + 1, LONGEST_MATCH), self.source + 1
        else:
            self._search()

    def continuation(self, count: int) -> list[int]:
        """A match that overlaps the end is a loop, which goes on by repeating itself."""
        text, source = self.text, self.source
        return [ord(text[source + at % (len(text) - source)]) for at in range(count if self.matched else 0)]

    def _search(self) -> None:
        text, self.matched = self.text, 0
        for length in range(1, min(LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-length:], 0, -1)) < 0:
                break
            self.matched, self.source = length, found + length
