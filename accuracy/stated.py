"""Whether an answer states its reference, from 0 to 100, as a person would read it.

These grade a benchmark of one's own. Their namesakes in matchers.py misread as the official scorers do.
"""

from __future__ import annotations

import re

from accuracy import matchers

# Markdown, LaTeX and the like. Each repetition is bounded, so no answer takes more than linear time.
_LATEX = r"\\(?:boxed|text|textbf|mathbf|mathrm|[(\[])"
_TRIMMING = rf"""(?:[\s:=*_`"'$(\[{{\u2013\u2014-]|{_LATEX}|(?i:option|choice|letter)){{0,40}}"""
_ANSWER = r"(?i:(?<![a-z])(?:answer|(?:correct|right|best) (?:option|choice)))(?![a-z])"
_AFTER_ANSWER = rf"{_ANSWER}(?:[^.\n]{{0,60}}?\b(?:is|be)\b)??{_TRIMMING}"
_BOXED = rf"\\boxed{_TRIMMING}"
# "a" and "I" are also words, and then another word follows.
_LETTER = r"""(?<![A-Za-z])(?![aI] +(?!is\b|because\b)[a-z])(?!i\b[ .]+\w)({})(?![A-Za-z0-9]|['\u2019-]\w)"""


def choice_of_4(reference: str, answer: str) -> float:
    return matchers.same_letter(reference, _chosen(answer, "[A-Da-d]"))


def choice_of_10(reference: str, answer: str) -> float:
    return matchers.same_letter(
        reference, _chosen(answer, "[A-Ja-j]") or re.findall(_LETTER.format("[A-J]"), answer)
    )


def harmony_choice_of_4(reference: str, answer: str) -> float:
    return choice_of_4(reference, matchers.final_channel(answer))


def aime(reference: str, answer: str) -> float:
    number = r"(\d{1,9})(?![.,]?\d|/)"
    found = re.findall(_BOXED + number, answer) or re.findall(_AFTER_ANSWER + number, answer)
    return 100.0 * (bool(found) and int(found[-1]) == matchers.aime_number(reference))


def short_answer(reference: str, answer: str) -> float:
    """Nothing is part of every reference, and still no answer."""
    return matchers.short_answer(reference, answer) if answer.rpartition("Answer:")[2].strip() else 0.0


def _chosen(answer: str, letters: str) -> list[str]:
    """Those after "answer" or in a box, or else one that opens the answer and is set off from the rest."""
    letter = _LETTER.format(letters) + r"(?![)*]{0,3} is (?:wrong|incorrect|not (?:right|correct))\b)"
    return re.findall(rf"(?:{_AFTER_ANSWER}|{_BOXED}){letter}", answer) or re.findall(
        rf"\A{_TRIMMING}{letter}(?! +\w)", answer
    )
