"""From each answer's grade to a benchmark's figures, in the official scorers' order of arithmetic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accuracy.graders import Grader, grader_named
from accuracy.grades import Grade
from accuracy.scheme import Scheme
from accuracy.stats import score_interval


@dataclass(frozen=True)
class Row:
    key: str  # in the scheme's graders
    kind: str
    grader: Grader
    grade: Grade
    tokens: int


class ScoreTotals(NamedTuple):
    scores: dict[str, float | int]
    unscored: dict[str, str]  # for each metric that has no score, the reason
    intervals: dict[str, tuple[float, float]]


def totals(rows: list[Row], entries: int, scheme: Scheme) -> ScoreTotals:
    """`entries` includes duplicates."""
    scores: dict[str, float | int] = {}
    unscored, intervals = {}, {}
    repeats = {kind.lower(): count for kind, count in scheme.repeats.items()}

    def add(name: str, among: list[Row], metric: str, decimals: int | None) -> None:
        own = [row for row in among if metric in row.grade.figures]
        figures = [row.grade.figures[metric] * row.grader.scale for row in own]
        scores[name] = _rounded(_mean(among, metric, repeats), decimals)
        if ends := score_interval(figures, [1 / repeats.get(row.kind.lower(), 1) for row in own]):
            intervals[name] = ends

    for metric in scheme.graded_metrics:
        keys = [key for key, name in scheme.graders.items() if metric in grader_named(name).metrics]
        parts = {key: part for key in keys if (part := [row for row in rows if row.key == key])}
        if not parts:
            unscored[metric] = f"the log has no {' or '.join(keys)} rows"
        elif lacking := [row for part in parts.values() for row in part if metric not in row.grade.figures]:
            unscored[metric] = ". ".join(needs_text((row.key, row.grade.needs) for row in lacking))
            # A mean of only the gradable rows could be mistaken for the metric, so each kind gets its own.
            for key, part in parts.items():
                if key not in scores and all(metric in row.grade.figures for row in part):
                    add(key, part, metric, 3)
        else:
            add(metric, rows, metric, scheme.decimals.get(metric))

    samples, tokens = entries if scheme.duplicates == "counted" else len(rows), sum(r.tokens for r in rows)
    counts = {
        "gen_len": sum(row.grade.characters or 0 for row in rows),
        "gen_num": samples,
        "gen_tok_len": tokens,
        "tokens_per_sample": _rounded(tokens / samples, scheme.decimals.get("tokens_per_sample")),
        "num-samples": samples,
    }
    if "gen_len" in scheme.counts and (unsplit := [row for row in rows if row.grade.characters is None]):
        unscored["gen_len"] = ". ".join(needs_text((row.key, row.grade.needs) for row in unsplit))
    scores |= {name: counts[name] for name in scheme.counts if name not in unscored}
    return ScoreTotals(scores, unscored, intervals)


def needs_text(needs: Iterable[tuple[str, str]]) -> list[str]:
    """From each row's key in the graders and what it needs, one sentence for each need."""
    keys: dict[str, dict[str, None]] = defaultdict(dict)
    for key, need in needs:
        if need:
            keys[need]["the" if key == "*" else key] = None
    return [f"{' and '.join(names)} rows need {need}" for need, names in keys.items()]


def _mean(rows: list[Row], metric: str, repeats: dict[str, int]) -> float:
    own = [row for row in rows if metric in row.grade.figures]
    if repeats:
        return _weighted_mean(own, metric, repeats)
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
