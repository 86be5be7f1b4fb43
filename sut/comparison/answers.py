"""Two runs' answers to the same rows. Pairing takes out how hard each row is, which is most of the noise."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np

from accuracy.log import read_entries
from accuracy.payload import TOKEN_DTYPES, find_token_dtype
from accuracy.stats import gain_interval
from sut.comparison.load import Run
from sut.comparison.outcome import SLIGHT, AnswerChanges, ChangedAnswer, PairedScore, Verdict, shared_start
from sut.comparison.work import DifferentWork
from sut.records.samples import AnswerRecord

MOST_CHANGED = 5

Pair = tuple[AnswerRecord, AnswerRecord]


def compare_answers(old: Run, new: Run) -> AnswerChanges | None:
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
            most_changed=[_changed(*pair) for pair in sorted(changed, key=_extent)[:MOST_CHANGED]],
        )
    if old.log and new.log:
        olds, news = _tokens(old.log), _tokens(new.log)
        _require_same_rows(old, new, set(olds), set(news))
        same, count = sum(tokens == news[row] for row, tokens in olds.items()), len(olds)
        return AnswerChanges(
            samples=count, identical=same, identical_share=same / count, compared_by="tokens"
        )
    return None


def _tokens(log: Path) -> dict[int, bytes]:
    entries = read_entries(log)
    dtype = TOKEN_DTYPES[find_token_dtype(entries, None, log)]
    return {
        each.qsl_idx: np.frombuffer(each.data, dtype).astype(np.int32).tobytes() for each in entries[::-1]
    }


def _require_same_rows(old: Run, new: Run, old_rows: set[int], new_rows: set[int]) -> None:
    if old_rows != new_rows:
        raise DifferentWork(
            f"These runs answered different rows: {old.name} has {len(old_rows):,} and {new.name} "
            f"{len(new_rows):,}, of which {len(old_rows & new_rows):,} are in both."
        )


def _gain(before: AnswerRecord, after: AnswerRecord) -> float | None:
    if before.score is None or after.score is None or before.metric != after.metric:
        return None
    return after.score - before.score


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


def gains_by_metric(old: Run, new: Run) -> dict[str, list[tuple[float, float]]]:
    """Each row's old score and its gain."""
    gains = defaultdict(list)
    for row, before in old.answers.items():
        if before.metric and row in new.answers and (gain := _gain(before, new.answers[row])) is not None:
            gains[before.metric].append((before.score or 0, gain))
    return gains


def paired_score(metric: str, rows: list[tuple[float, float]], doubt: float, changed: bool) -> PairedScore:
    """`changed` is whether any answer differs."""
    scores, gains = np.array(rows).T
    low, high = gain_interval(gains.tolist(), doubt) if changed or gains.any() else (0, 0)
    verdict: Verdict = (
        "similar" if max(-low, high) <= scores.mean() * SLIGHT["score"] / 100 else "inconclusive"
    )
    if low > 0 or high < 0:
        verdict = "better" if low > 0 else "worse"
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    return PairedScore(metric, len(gains), float(gains.mean()), low, high, better, worse, verdict)
