"""The ways to score one answer, by the names that a benchmark gives them."""

from __future__ import annotations

import importlib
import inspect
import numbers
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from accuracy import matchers, stated
from accuracy.programs import extraction
from accuracy.rouge import rouge
from qsl.errors import InputError

ROUGE_METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
OWN = re.compile(r"([^\W\d]\w*(?:\.[^\W\d]\w*)*):([^\W\d]\w*)")  # module:function
_EXACT_MATCH = ("exact_match",)


@dataclass(frozen=True)
class ReferenceForm:
    description: str
    holds: Callable[[str], object]


@dataclass(frozen=True)
class Grader:
    metrics: tuple[str, ...]
    grade: Callable[[str, str], float | tuple[float, ...]] | None = None  # of a reference and an answer
    reads: ReferenceForm | None = None  # with any other reference, no answer is judged rightly
    official: Callable[[str, str], float] | None = None  # the official scorer's `grade`, if it misreads some
    by_sentence: bool = False  # it reads both texts as a sentence a line, and the answer counts in gen_len
    # Sentence breaks decide these, and gen_len too: the space between two sentences becomes one newline.
    sentence_metrics: tuple[str, ...] = ()
    scale: int = 1  # makes a percentage. It applies after the mean, as in the official scorers' rounding
    # Without `grade`, what `extract` cuts out of the answer is run in the sandbox.
    runs: Literal["mbxp", "livecodebench", "math"] | None = None
    extract: Callable[[str], str] = str


def _rouge_l(reference: str, answer: str) -> float:
    return 100 * rouge(reference.replace("\n", " "), answer.replace("\n", " "))[2]


_TEXT = ReferenceForm("a text that is not blank", str.strip)
_NUMBER = ReferenceForm(
    "a number such as 2125, or a text that ends with one such as `#### 2,125`",
    lambda reference: matchers.gsm8k_number(reference) is not None,
)
_INTEGER = ReferenceForm("an integer from 0 to 999", lambda text: matchers.aime_number(text) is not None)
_A_TO_D = ReferenceForm("one letter from A to D", re.compile("[A-Da-d]").fullmatch)
_A_TO_J = ReferenceForm("one letter from A to J", re.compile("[A-Ja-j]").fullmatch)
_UUIDS = ReferenceForm("a text with a UUID", matchers.UUID.search)
_livecodebench = partial(Grader, _EXACT_MATCH, reads=_TEXT, runs="livecodebench")

GRADERS = {
    "rouge": Grader(ROUGE_METRICS, rouge, by_sentence=True, sentence_metrics=("rougeLsum",), scale=100),
    "rougeL": Grader(("rougeL",), _rouge_l, by_sentence=True),
    "exact": Grader(_EXACT_MATCH, matchers.exact, _TEXT),
    "contains": Grader(_EXACT_MATCH, matchers.contains, _TEXT),
    "needles": Grader(_EXACT_MATCH, matchers.needles, _UUIDS, by_sentence=True),
    "short_answer": Grader(
        _EXACT_MATCH,
        stated.short_answer,
        _TEXT,
        matchers.short_answer,
        by_sentence=True,
        sentence_metrics=_EXACT_MATCH,
    ),
    "gsm8k": Grader(("gsm8k",), matchers.gsm8k, _NUMBER),
    "choice_of_4": Grader(_EXACT_MATCH, stated.choice_of_4, _A_TO_D, matchers.choice_of_4),
    "choice_of_10": Grader(_EXACT_MATCH, stated.choice_of_10, _A_TO_J, matchers.choice_of_10),
    "harmony_choice_of_4": Grader(
        _EXACT_MATCH, stated.harmony_choice_of_4, _A_TO_D, matchers.harmony_choice_of_4
    ),
    "aime": Grader(_EXACT_MATCH, stated.aime, _INTEGER, matchers.aime),
    "mbxp": Grader(("mbxp",), reads=_TEXT, runs="mbxp", extract=extraction.before_fence),
    "livecodebench": _livecodebench(extract=extraction.first_fence),
    "harmony_livecodebench": _livecodebench(extract=extraction.last_fence),
    "math": Grader(_EXACT_MATCH, reads=_TEXT, runs="math", extract=extraction.last_box),
}


def grader_named(name: str) -> Grader:
    """The metric of a user's own has its function's name. Its module is imported only to grade."""
    if own := OWN.fullmatch(name):
        return Grader((own[2],), partial(_grade_by_own, name))
    return GRADERS[name]


def own_function(name: str) -> Callable[[str, str], object]:
    module, _, function = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), function)
        inspect.signature(found).bind("reference", "answer")
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"The grader {name} cannot be used: {type(error).__name__}: {error}. It must be a function of a "
            "reference and an answer, in a module beside the benchmark's file or on Python's path."
        ) from error
    return found


_function_once = cache(own_function)


def _grade_by_own(name: str, reference: str, answer: str) -> float:
    function = _function_once(name)
    try:
        score = function(reference, answer)
    except Exception as error:
        raise InputError(f"the grader {name} raised {type(error).__name__}: {error}") from error
    if isinstance(score, bool | np.bool_):
        return 100.0 * bool(score)
    if not (isinstance(score, numbers.Real) and 0 <= float(score) <= 100):
        raise InputError(f"the grader {name} gave {reprlib.repr(score)}, and not True, False or 0 to 100")
    return float(score)
