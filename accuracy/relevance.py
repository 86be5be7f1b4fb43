"""Telling whether answers belong to their references. A log holds no trace of its dataset but row numbers."""

from __future__ import annotations

import numpy as np

from accuracy.rouge import rouge1, stems
from accuracy.stats import standard_error, student_t

_FEWEST_PAIRS = 30  # with fewer, a weak model's real answers would often look unrelated
_MOST_PAIRS = 512


def unrelatedness(pairs: list[tuple[str, str]]) -> str | None:
    """Says so unless answers match their own references clearly better than another row's."""
    sample = [(stems(reference), stems(answer)) for reference, answer in pairs[:_MOST_PAIRS]]
    # Half the sample away, because neighbouring rows often share a topic.
    others = sample[len(sample) // 2 :] + sample[: len(sample) // 2]
    scores = [
        (rouge1(own, answer), rouge1(other, answer))
        for (own, answer), (other, _) in zip(sample, others, strict=True)
        if own != other
    ]
    if len(scores) < _FEWEST_PAIRS:
        return None
    own_scores, other_scores = 100 * np.array(scores).T
    gains = own_scores - other_scores
    if gains.mean() > student_t(len(gains) - 1) * standard_error(gains):
        return None
    return (
        "The answers match their own references hardly better than other rows' "
        f"(ROUGE-1 {own_scores.mean():.1f} against {other_scores.mean():.1f})."
    )
