"""Two runs' answers to the same rows. Pairing takes out how hard each row is, which is most of the noise."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from accuracy.stats import student_t
from sut.comparison.outcome import AnswerChanges, ChangedAnswer, PairedScore
from sut.comparison.sides import DifferentWork, Side
from sut.records.samples import AnswerRecord

MOST_CHANGED = 5
FEWEST_FOR_AN_INTERVAL = 5

Pair = tuple[AnswerRecord, AnswerRecord]


def compare_answers(old: Side, new: Side) -> AnswerChanges | None:
    if old.answers and new.answers:
        _require_same_rows(old, new, set(old.answers), set(new.answers))
        pairs = [(answer, new.answers[row]) for row, answer in sorted(old.answers.items())]
        changed = [(before, after) for before, after in pairs if before.answer != after.answer]
        same = len(pairs) - len(changed)
        return AnswerChanges(
            samples=len(pairs),
            identical=same,
            identical_share=same / len(pairs),
            compared_by="text",
            paired=_paired_scores(pairs),
            most_changed=[_changed(*pair) for pair in sorted(changed, key=_extent)[:MOST_CHANGED]],
        )
    if old.tokens and new.tokens:
        _require_same_rows(old, new, set(old.tokens), set(new.tokens))
        same, count = sum(tokens == new.tokens[row] for row, tokens in old.tokens.items()), len(old.tokens)
        return AnswerChanges(
            samples=count, identical=same, identical_share=same / count, compared_by="tokens"
        )
    return None


def _require_same_rows(old: Side, new: Side, old_rows: set[int], new_rows: set[int]) -> None:
    if old_rows != new_rows:
        raise DifferentWork(
            f"These runs answered different rows: {old.name} has {len(old_rows):,} and {new.name} "
            f"{len(new_rows):,}, of which {len(old_rows & new_rows):,} are in both."
        )


def _gain(before: AnswerRecord, after: AnswerRecord) -> float | None:
    if before.score is None or after.score is None or before.metric != after.metric:
        return None
    return after.score - before.score


def shared_start(old: str, new: str) -> int:
    """How many characters come before the two part."""
    return sum(takewhile(bool, map(str.__eq__, old, new)))


def _extent(pair: Pair) -> tuple[float, float, int]:
    """Sorts the largest change of score first, a loss before a gain, and then the earliest to part."""
    gain = _gain(*pair) or 0
    return -abs(gain), gain, shared_start(pair[0].answer, pair[1].answer)


def _changed(before: AnswerRecord, after: AnswerRecord) -> ChangedAnswer:
    return ChangedAnswer(
        qsl_idx=before.qsl_idx,
        metric=before.metric,
        old_score=before.score,
        new_score=after.score,
        old_answer=before.answer,
        new_answer=after.answer,
        reference=before.reference,
        prompt=before.prompt or after.prompt,
    )


def _paired_scores(pairs: Sequence[Pair]) -> list[PairedScore]:
    gains = defaultdict(list)
    for before, after in pairs:
        if before.metric and (gain := _gain(before, after)) is not None:
            gains[before.metric].append(gain)
    return [paired_score(metric, each) for metric, each in gains.items()]


def paired_score(metric: str, gains: Sequence[float]) -> PairedScore:
    count, mean = len(gains), statistics.fmean(gains)
    low = high = None
    if count >= FEWEST_FOR_AN_INTERVAL:
        margin = student_t(count - 1) * statistics.stdev(gains) / math.sqrt(count)
        low, high = mean - margin, mean + margin
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    return PairedScore(metric, count, mean, low, high, better, worse)
