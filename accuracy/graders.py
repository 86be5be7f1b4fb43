"""The ways to score one answer, by the names that a benchmark gives them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from accuracy import matching
from accuracy.rouge import rouge

ROUGE_METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_EXACT_MATCH = ("exact_match",)
_RUNS_CODE = "the generated code to be run"


@dataclass(frozen=True)
class Grader:
    metrics: tuple[str, ...]
    grade: Callable[[str, str], float | tuple[float, ...]] | None = None  # of a reference and an answer
    needs: str = ""  # what stands in the way, if there is no `grade`
    by_sentence: bool = False  # it reads both texts as a sentence a line, and the answer counts in gen_len
    # Sentence breaks decide these, and gen_len too: the space between two sentences becomes one newline.
    sentence_metrics: tuple[str, ...] = ()
    scale: int = 1  # makes a percentage. It applies after the mean, as in the official scorers' rounding


def _rouge_l(reference: str, answer: str) -> float:
    return 100 * rouge(reference.replace("\n", " "), answer.replace("\n", " "))[2]


GRADERS = {
    "rouge": Grader(ROUGE_METRICS, rouge, by_sentence=True, sentence_metrics=("rougeLsum",), scale=100),
    "rougeL": Grader(("rougeL",), _rouge_l, by_sentence=True),
    "needles": Grader(_EXACT_MATCH, matching.needles, by_sentence=True),
    "short_answer": Grader(
        _EXACT_MATCH, matching.short_answer, by_sentence=True, sentence_metrics=_EXACT_MATCH
    ),
    "gsm8k": Grader(("gsm8k",), matching.gsm8k),
    "choice_of_4": Grader(_EXACT_MATCH, matching.choice_of_4),
    "choice_of_10": Grader(_EXACT_MATCH, matching.choice_of_10),
    "harmony_choice_of_4": Grader(_EXACT_MATCH, matching.harmony_choice_of_4),
    "aime": Grader(_EXACT_MATCH, matching.aime),
    "mbxp": Grader(("mbxp",), needs=_RUNS_CODE),
    "livecodebench": Grader(_EXACT_MATCH, needs=_RUNS_CODE),
    "math": Grader(_EXACT_MATCH, needs="the PRM800K grader"),
}
