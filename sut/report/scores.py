"""Scores beside their bounds, for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from accuracy import Bound, Score, missed_bounds
from qsl.wording import counted
from sut.report.layout import table
from sut.wording import bound_text, interval_text

_VERDICTS = {True: "PASSED", False: "NOT PASSED", None: "Scored; there are no bounds to hold it to."}


def score_rows(
    scores: Mapping[str, float],
    bounds: Mapping[str, Mapping[str, float | None]],
    approximate: Sequence[str],  # only an older result has any
    unscored: Mapping[str, str],
    intervals: Mapping[str, Sequence[float]] | None = None,
    at_token_limit: int | None = None,
) -> list[tuple[str, str]]:
    """A label and a text for every metric that has a score, a bound or a reason to lack a score."""
    rows = []
    for metric in dict.fromkeys([*scores, *bounds, *unscored]):
        text = str(scores.get(metric, "not scored")) + (" (approximate)" if metric in approximate else "")
        if metric in bounds:
            bound = Bound(**bounds[metric])
            verdict = "MISSED" if missed_bounds(scores, {metric: bound}) else "met"
            text = f"{text:<11} {verdict if metric in scores else 'NOT MET'}: {bound_text(bound)}"
        elif metric in unscored:  # with a bound, this is among the reasons for the verdict
            text += f": {unscored[metric]}"
        if intervals and metric in intervals:
            text = f"{text:<11} ({interval_text(intervals[metric])})"
        rows.append((metric, text))
    if at_token_limit is not None:
        rows.append(("Cut off", f"{counted(at_token_limit, 'answer')} hit the token limit"))
    return rows


def score_summary(score: Score) -> str:
    bounds = {metric: asdict(bound) for metric, bound in score.bounds.items()}
    rows = [("Why", failure) for failure in score.failures]
    rows += score_rows(score.scores, bounds, (), score.unscored, score.intervals, score.at_token_limit)
    return table(_VERDICTS[score.passed], [*rows, ("Tokens read as", score.token_dtype)])
