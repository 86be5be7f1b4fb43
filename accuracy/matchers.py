"""Whether an answer matches its reference, from 0 to 100. The oddities are those of the official scorers."""

from __future__ import annotations

import math
import re

# Commas that lead to no number are used up at once. Trying from each of them would take quadratic time.
_NUMBER = re.compile(r"(-?[\d,]*\.?\d+)|,+")
_GROUPED = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
UUID = re.compile(r"\w{8}(?:-\w{4}){3}-\w{12}")
_BOXED_INTEGER = re.compile(r"\\boxed\{\s*(\d+)\s*\}")
_STATED_INTEGER = re.compile(r"(?i)answer:\s*(\d+)\b(?!\.)")
# Sampling sometimes puts stray characters after the channel's name.
_FINAL_CHANNEL = re.compile(r"<\|channel\|>final[^<]*<\|message\|>")


def exact(reference: str, answer: str) -> float:
    return 100.0 * (reference.strip() == answer.strip())


def contains(reference: str, answer: str) -> float:
    return 100.0 * (reference.strip() in answer)


def gsm8k(reference: str, answer: str) -> float:
    """The first number after the last "The answer is", or else the last number."""
    own = answer.partition("\nQ:")[0]  # a few-shot prompt leads a model on to questions of its own
    _, marker, conclusion = own.rpartition("The answer is")
    numbers = (_numbers(conclusion)[:1] if marker else []) or _numbers(own)
    return 100.0 * (bool(numbers) and float(numbers[-1].replace(",", "")) == gsm8k_number(reference))


def _numbers(text: str) -> list[str]:
    return list(filter(None, _NUMBER.findall(text)))


def gsm8k_number(reference: str) -> float | None:
    """A plain number, as MLPerf has it, or a worked solution that ends with one after ####, as published."""
    _, marker, text = reference.rpartition("####")
    try:
        number = float(text.replace(",", "") if marker and _GROUPED.fullmatch(text.strip()) else text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def needles(reference: str, answer: str) -> float:
    """UUIDs are paired in order. A pair earns the share of wanted characters found anywhere in the given."""
    given = UUID.findall(answer)
    shares = [
        sum(character.lower() in found.lower() for character in wanted) / len(wanted)
        for found, wanted in zip(given, UUID.findall(reference), strict=False)
    ]
    return round(sum(shares) / len(given) * 100, 2) if given else 0.0


def short_answer(reference: str, answer: str) -> float:
    """What follows the last "Answer: " is part of the reference, or holds one of its options."""
    given = answer.rpartition("Answer: ")[2]
    options = map(_squeezed, reference.split("|"))
    return 100.0 * (given in reference or any(option in _squeezed(given) for option in options))


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def aime(reference: str, answer: str) -> float:
    """The last boxed integer, or else the last after "Answer:". It must lie in 0 to 999."""
    found = _BOXED_INTEGER.findall(answer) or _STATED_INTEGER.findall(answer)
    given = aime_number(found[-1]) if found else None
    return 100.0 * (given is not None and given == aime_number(reference))


def aime_number(text: str) -> int | None:
    try:
        number = int(text.removesuffix(".0"))  # a column of numbers may have been stored as floats
    except ValueError:
        return None
    return number if 0 <= number <= 999 else None


def choice_of_4(reference: str, answer: str) -> float:
    return same_letter(reference, _stated_letters(_unlisted(answer.strip()), "A-D"))


def choice_of_10(reference: str, answer: str) -> float:
    """The letter after the last "answer", or else the last letter that stands alone."""
    text = _unlisted(answer.strip())
    return same_letter(reference, _stated_letters(text, "A-J") or re.findall(r"(?i)\b[A-J]\b", text))


def harmony_choice_of_4(reference: str, answer: str) -> float:
    """The letter that opens the final channel, or its first "Answer X", or else the last stated anywhere."""
    answer = answer.strip()
    final = _unlisted(re.sub(r"\*\*([^*]+)\*\*", r"\1", final_channel(answer)))
    letters = (
        re.findall(r"(?i)\A[^a-z]*([A-D])(?![a-z])", final)
        or re.findall(r"(?i)\banswer\s*(?:[:.]\s*)?([A-D])\b", final)[:1]
        or _stated_letters(_unescaped(answer), "A-D")
    )
    return same_letter(reference, letters)


def final_channel(answer: str) -> str:
    """All of an answer that has none."""
    channel = _FINAL_CHANNEL.search(answer)
    return answer[channel.end() :].partition("<|return|>")[0].strip() if channel else answer


def _stated_letters(text: str, letters: str) -> list[str]:
    # No two \s* may meet: a model that runs off into thousands of blanks would take hours to score.
    lead = r"\b(?:final\s*)?answer\b\s*(?:[:=]\s*)?(?:\(\s*)?"
    # The character after a letter is used up, which decides where the next match may start.
    return re.findall(rf"(?i){lead}([{letters}])\s*\)?(?:\s*$|[^a-z])", text)


def _unlisted(text: str) -> str:
    """Text that was printed as a Python list of one string, as that string."""
    is_list = text[:2] in ("['", '["') and text[-2:] in ("']", '"]')
    return _unescaped(text[2:-2].strip() if is_list else text)


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\'", "'")


def same_letter(reference: str, letters: list[str]) -> float:
    return 100.0 * (bool(letters) and letters[-1].upper() == reference.upper())
