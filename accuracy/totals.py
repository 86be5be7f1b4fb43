"""From each answer's grade to a benchmark's figures, in the official scorers' order of arithmetic."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from accuracy.graders import GRADERS, Grader
from accuracy.grading import Grade
from accuracy.scheme import Scheme


@dataclass(frozen=True)
class Row:
    key: str  # in the scheme's graders
    kind: str
    grader: Grader
    grade: Grade
    tokens: int


def totals(rows: list[Row], entries: int, scheme: Scheme) -> tuple[dict[str, float | int], dict[str, str]]:
    """The scores, and for each metric that has none the reason. `entries` includes duplicates."""
    scores: dict[str, float | int] = {}
    unscored = {}
    for metric in scheme.graded_metrics:
        present = {row.key: row.grader for row in rows if metric in row.grader.metrics}
        graders = {key: present[key] for key in scheme.graders if key in present}
        if not graders:
            keys = [key for key, name in scheme.graders.items() if metric in GRADERS[name].metrics]
            unscored[metric] = f"the log has no {' or '.join(keys)} rows"
        elif needs := [f"{key} rows need {grader.needs}" for key, grader in graders.items() if grader.needs]:
            unscored[metric] = ", and ".join(needs)
            # A mean of only the gradable rows could be mistaken for the metric, so each kind gets its own.
            for key in (key for key, grader in graders.items() if grader.grade):
                part = _mean([row for row in rows if row.key == key], metric, scheme.repeats)
                scores.setdefault(key, _rounded(part, 3))
        else:
            scores[metric] = _rounded(_mean(rows, metric, scheme.repeats), scheme.decimals.get(metric))

    samples, tokens = entries if scheme.duplicates == "counted" else len(rows), sum(r.tokens for r in rows)
    counts = {
        "gen_len": sum(row.grade.characters for row in rows),
        "gen_num": samples,
        "gen_tok_len": tokens,
        "tokens_per_sample": _rounded(tokens / samples, scheme.decimals.get("tokens_per_sample")),
        "num-samples": samples,
    }
    return scores | {name: counts[name] for name in scheme.counts}, unscored


def _mean(rows: list[Row], metric: str, repeats: dict[str, int]) -> float:
    own = [row for row in rows if metric in row.grade.figures]
    if repeats:
        return _weighted_mean(own, metric, {kind.lower(): count for kind, count in repeats.items()})
    if all(row.grader.scale == 100 for row in own):
        return np.float64(np.mean([row.grade.figures[metric] for row in own]) * 100)
    # As pandas does it. Other rows keep their places, which decides how the sum is rounded.
    return np.float64(np.nanmean([row.grade.figures.get(metric, np.nan) * row.grader.scale for row in rows]))


def _weighted_mean(rows: list[Row], metric: str, repeats: dict[str, int]) -> float:
    shares = defaultdict(list)
    for row in rows:
        shares[row.kind.lower()].append(row.grade.figures[metric] * row.grader.scale / 100)
    earned = possible = 0.0
    for kind in sorted(shares):
        earned += sum(shares[kind]) / repeats.get(kind, 1)
        possible += len(shares[kind]) / repeats.get(kind, 1)
    return earned / possible * 100


def _rounded(value: float, decimals: int | None) -> float:
    """A NumPy float rounds NumPy's way and a plain one Python's. They can differ in the last digit."""
    return float(value if decimals is None else round(value, decimals))
