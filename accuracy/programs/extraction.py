"""The part of an answer that is run, as each official scorer cuts it out. Empty if there is none."""

from __future__ import annotations

import re

from accuracy.matchers import final_channel

_PYTHON_FENCE = re.compile(r"```python(.*?)```", re.DOTALL)
_ANY_FENCE = re.compile(r"```(.*?)```", re.DOTALL)


def before_fence(answer: str) -> str:
    """MBXP's prompts end with an open fence. Mixtral tends to escape underscores."""
    return answer.partition("```")[0].replace("\\_", "_")


def first_fence(answer: str) -> str:
    found = _PYTHON_FENCE.search(answer)
    return found[1].strip() if found else ""


def last_fence(answer: str) -> str:
    """The final channel comes before the whole text, and in each a Python fence before a plain one."""
    for text in (final_channel(answer), answer):
        if fenced := _PYTHON_FENCE.findall(text):
            return fenced[-1].strip()
        if fenced := _ANY_FENCE.findall(text):
            return re.sub(r"(?i)\A(?:python|py)\s*\n", "", fenced[-1].strip())
    return ""


def last_box(answer: str) -> str:
    _, box, rest = answer.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if box else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return ""
