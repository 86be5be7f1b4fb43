"""What the client left of one run, and what is wrong with it that the checker would let through."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sut.records.endpoints import (
    ACCURACY_FILE,
    EVENTS_FILE,
    ROWS_FILE,
    SUMMARY_FILE,
    ClientAccuracy,
    ClientSummary,
    DatasetScore,
)
from sut.records.storage import read_json


class ClientReport:
    def __init__(self, folder: Path, scored: bool) -> None:
        """Raises InputError if a file is missing or damaged."""
        self.folder, self.scored = folder, scored
        self.summary = read_json(folder / SUMMARY_FILE, ClientSummary)
        self._datasets: list[DatasetScore] = []
        if scored:
            listed = read_json(folder / ACCURACY_FILE, ClientAccuracy).accuracy_scores
            self._datasets = [each for each in listed if each.dataset_type == "accuracy"]

    @property
    def scores(self) -> dict[str, float]:
        """By metric where a dataset has several, and otherwise by dataset."""
        scores = {}
        for dataset in self._datasets:
            named = (
                dataset.score if isinstance(dataset.score, dict) else {dataset.dataset_name: dataset.score}
            )
            for name, value in named.items():
                with suppress(TypeError, ValueError):
                    scores[name] = float(value)
        return scores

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

    def violations(self, samples: int, rows: int, accuracy_rows: int) -> Iterator[str]:
        summary = self.summary
        yield from self.failures()
        if not summary.complete or not summary.n_samples_issued == summary.n_samples_completed == samples:
            yield (
                f"{summary.n_samples_completed:,} of {samples:,} requests were completed. If the client "
                "stopped waiting, raise its timeouts under `client_settings:`."
            )
        elif (seen := self._distinct_rows()) != rows:
            yield f"The client drew from {seen:,} rows, and the dataset has {rows:,}."
        timed = all(each.percentiles.get(90, 0) > 0 for each in (summary.ttft, summary.tpot))
        if not (timed and summary.seconds and summary.output_sequence_lengths.total):
            yield "The client has no TTFT or TPOT. It needs a tokenizer, and answers of several tokens."
        if self.scored and (count := sum(each.total_samples for each in self._datasets)) < accuracy_rows:
            yield f"The accuracy run has {count:,} samples, and needs {accuracy_rows:,}."
        for dataset in self._datasets:
            if not dataset.complete or dataset.score is None:
                yield f"The client could not score all of {dataset.dataset_name}."

    def _errors(self) -> list[str]:
        with (self.folder / EVENTS_FILE).open(encoding="utf-8", errors="replace") as events:
            failed = (line for line in events if line.startswith('{"event_type":"error'))
            return [line.partition('"data":')[2].strip()[:300] for line in failed]

    def _distinct_rows(self) -> int:
        phases = read_json(self.folder / ROWS_FILE, dict[str, dict[str, int]])
        return len(set(phases.get("performance", {}).values()))
