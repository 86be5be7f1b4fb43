"""An answer's log-probabilities and its echoed prompt, as OpenAI's API lays them out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sut.request import Logprobs
from sut.serving.text import TextStream, Vocabulary

Json = dict[str, Any]
LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def echo(vocabulary: Vocabulary, prompt: list[int], given: object) -> tuple[str, list[int]]:
    """The prompt's text, and where each token begins in it. It was `given` as text or as tokens."""
    text = given if isinstance(given, str) else None
    specials = () if text is None else vocabulary.special.intersection(prompt)
    added = frozenset(token for token in specials if vocabulary.decode([token]) not in (text or ""))
    stream = TextStream(vocabulary, added)
    offsets, pieces = zip(*((stream.offset(), stream.add(token)) for token in prompt), strict=True)
    decoded = "".join(pieces) + stream.rest()
    lost = len(text) - len(decoded) if text and text.endswith(decoded) else 0  # such as a leading space
    return text or decoded, [offset and offset + lost for offset in offsets]


def of_chat(vocabulary: Vocabulary, tokens: Sequence[int], scores: Sequence[Logprobs]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        name, spelling = vocabulary.spell(token)
        return {"token": name, "logprob": max(logprob, LEAST), "bytes": spelling and list(spelling)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token, (logprob, top) in zip(tokens, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


def of_completion(
    vocabulary: Vocabulary, tokens: Sequence[int], scores: Sequence[Logprobs], offsets: Sequence[int]
) -> Json:
    """A prompt's first token has no score. Each other's `top_logprobs` hold that token too."""
    unscored, tops = len(tokens) - len(scores), list[dict[str, float]]()
    for token, (logprob, top) in zip(tokens[unscored:], scores, strict=True):
        tops.append({})
        for each, value in (*top, (token, logprob)):  # of two that are spelt alike, the likelier stays
            tops[-1].setdefault(vocabulary.spell(each)[0], max(value, LEAST))
    return {
        "tokens": [vocabulary.spell(token)[0] for token in tokens],
        "token_logprobs": [None] * unscored + [max(logprob, LEAST) for logprob, _ in scores],
        "top_logprobs": [None] * unscored + [*tops],
        "text_offset": offsets,
    }
