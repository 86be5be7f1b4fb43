"""Scoring an accuracy run: LoadGen's hex token log in, the reference scorer's figures and a verdict out."""

from accuracy.result import Bound, Score, ScoredAnswer, missed_bounds, read_accuracy_txt
from accuracy.scheme import Scheme
from accuracy.scorer import score_log

__all__ = ["Bound", "Scheme", "Score", "ScoredAnswer", "missed_bounds", "read_accuracy_txt", "score_log"]
