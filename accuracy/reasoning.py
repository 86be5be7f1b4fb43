"""What a model concludes, without the reasoning that comes before it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from qsl import Tokenizer

# As DeepSeek and Qwen, Mistral, Gemma and gpt-oss mark it.
_OPEN = r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis(?:<\|message\|>)?"
_CLOSE = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final[^<]*<\|message\|>")
_OPENS = re.compile(rf"\s*(?:<\|start\|>assistant)?(?:{_OPEN})")
_LEFT_OPEN = re.compile(rf"(?:{_OPEN})\s*\Z")


def opens_reasoning(prompt: str) -> bool:
    """Some chat templates write the opening mark themselves, so that no answer has it."""
    return bool(_LEFT_OPEN.search(prompt))


def conclusions(
    outputs: Sequence[list[int]],
    texts: Sequence[str],
    tokenizer: Tokenizer,
    eos: Collection[int],
    opened: bool | None,
    special_tokens: bool,
) -> list[str | None]:
    """For each output, whose whole text is given, the part to grade. None if its reasoning never ended.

    `opened` says whether the prompts open the reasoning. If that is unknown, the answers tell.
    """
    marked = tokenizer.batch_decode(list(outputs), skip_special_tokens=False)  # a mark may be a special token
    closed = [bool(_CLOSE.search(text)) for text in marked]
    if opened is None:
        opened = any(ends and not _OPENS.match(text) for text, ends in zip(marked, closed, strict=True))
    specials = _special_texts(outputs, tokenizer) if any(closed) and not special_tokens else []
    parts: list[str | None] = []
    for tokens, text, whole, ends in zip(outputs, marked, texts, closed, strict=True):
        last = _CLOSE.split(text)[-1]
        if _OPENS.match(last) or (opened and not ends and tokens and tokens[-1] not in eos):
            parts.append(None)
        elif ends:
            for special in specials:
                last = last.replace(special, "")
            parts.append(last.lstrip())
        else:
            parts.append(whole)
    return parts


def _special_texts(outputs: Sequence[list[int]], tokenizer: Tokenizer) -> list[str]:
    tokens = [[token] for token in set().union(*outputs)]
    kept, skipped = (tokenizer.batch_decode(tokens, skip_special_tokens=skip) for skip in (False, True))
    return [text for text, rest in zip(kept, skipped, strict=True) if text.strip() and not rest]
