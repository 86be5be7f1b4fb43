"""What the client left of one run, and what is wrong with it that the checker would let through."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sut.records.endpoints import (
    ACCURACY_FILE,
    EVENTS_FILE,
    ROWS_FILE,
    SUMMARY_FILE,
    TURNS_FILE,
    ClientAccuracy,
    ClientSummary,
    DatasetScore,
    InlineScores,
)
from sut.records.storage import read_json

INLINE, TOKENS_PER_TURN = "inline", "tokens_per_turn"  # the metrics of an agentic performance run


class ClientReport:
    def __init__(self, folder: Path, scored: bool, agentic: bool = False) -> None:
        """Raises InputError if a file is missing or damaged."""
        self.folder, self.scored, self.agentic = folder, scored, agentic
        self.summary = read_json(folder / SUMMARY_FILE, ClientSummary)
        self._datasets: list[DatasetScore] = []
        if scored or agentic:
            listed = read_json(folder / ACCURACY_FILE, ClientAccuracy).accuracy_scores
            self._datasets = [each for each in listed if agentic or each.dataset_type == "accuracy"]

    @property
    def scores(self) -> dict[str, float]:
        """By metric where a dataset has several, and otherwise by dataset."""
        scores = {}
        for dataset in self._datasets:
            named, scale = dataset.score, 1
            if self.agentic and dataset.breakdown:
                named = {key: each for key, each in dataset.breakdown.items() if "_samples" not in key}
            elif not isinstance(named, dict):  # the agentic bounds are percentages, and these are shares
                name = dataset.dataset_name if dataset.dataset_type == "accuracy" else INLINE
                named, scale = {name: named}, 100 if self.agentic else 1
            for name, value in named.items():
                with suppress(TypeError, ValueError):
                    scores[name] = round(float(value) * scale, 10)
        full = self.summary.output_sequence_lengths_full_run
        if self.agentic and full and (mean := full.output_sequence_lengths.avg):
            scores[TOKENS_PER_TURN] = mean
        return scores

    @property
    def requests(self) -> int:
        """The summary leaves out the turns that began after the first user had none left."""
        return len(self._drawn) if self.agentic else self.summary.n_samples_completed

    def failures(self) -> Iterator[str]:
        summary = self.summary
        # A failed request counts as completed too, and in an accuracy run only as an empty answer.
        errors = self._errors()
        if failed := max(summary.n_samples_failed, len(errors)):
            yield f"{failed:,} requests failed." + (f" The first: {errors[0]}" if errors else "")
        elif (reasons := summary.finish_reason_counts) and (
            cut := summary.n_samples_completed - sum(reasons.values())
        ):
            yield f"{cut:,} streams ended without a finish_reason, so they were cut short."
        elif self.agentic and (lost := read_json(self.folder / TURNS_FILE, InlineScores).turns.missing):
            yield f"{lost:,} turns have no answer."

    def violations(self, samples: int, rows: int, accuracy_rows: int) -> Iterator[str]:
        summary = self.summary
        yield from self.failures()
        unanswered = summary.n_samples_issued - summary.n_samples_completed
        if not summary.complete or unanswered or self.requests != samples:
            done = self.requests - unanswered if self.agentic else self.requests
            yield (
                f"{done:,} of {samples:,} requests were completed. If the client "
                "stopped waiting, raise its timeouts under `client_settings:`."
            )
        elif (seen := len(set(self._drawn.values()))) != rows:
            yield f"The client drew from {seen:,} rows, and the dataset has {rows:,}."
        timed = all(each.percentiles.get(90, 0) > 0 for each in (summary.ttft, summary.tpot))
        if not (timed and summary.seconds and summary.output_sequence_lengths.total):
            yield "The client has no TTFT or TPOT. It needs a tokenizer, and answers of several tokens."
        apart = [each for each in self._datasets if each.dataset_type == "accuracy"]
        if self.agentic and apart == self._datasets:
            yield "The client did not score the turns."
        if self.scored and (count := sum(each.total_samples for each in apart)) < accuracy_rows:
            yield f"The accuracy run has {count:,} samples, and needs {accuracy_rows:,}."
        for dataset in self._datasets:
            if not dataset.complete or dataset.score is None:
                yield f"The client could not score all of {dataset.dataset_name}."

    def _errors(self) -> list[str]:
        with (self.folder / EVENTS_FILE).open(encoding="utf-8", errors="replace") as events:
            failed = (line for line in events if line.startswith('{"event_type":"error'))
            return [line.partition('"data":')[2].strip()[:300] for line in failed]

    @cached_property
    def _drawn(self) -> dict[str, int]:
        """Each request's row."""
        return read_json(self.folder / ROWS_FILE, dict[str, dict[str, int]]).get("performance", {})
