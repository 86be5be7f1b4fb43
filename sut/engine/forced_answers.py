"""A given answer, cut into the parts that teacher forcing can take in one pass each."""

from collections.abc import Iterator
from dataclasses import replace

from sut.request import StopRules


def forced_parts(
    prompt: list[int], answer: list[int], rules: StopRules, longest_short: int | None
) -> Iterator[tuple[list[int], list[int], StopRules]]:
    """Past `longest_short` LongRoPE changes for all tokens, so the answer so far joins the prompt."""
    if longest_short and 0 < (count := longest_short + 1 - len(prompt)) < len(answer):
        yield prompt, answer[:count], rules
        prompt, answer = prompt + answer[:count], answer[count:]
        rules = replace(rules, min_new_tokens=max(rules.min_new_tokens - count, 0))
    yield prompt, answer, rules
