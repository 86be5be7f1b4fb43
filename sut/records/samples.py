"""requests.jsonl and answers.jsonl, which have a line for each sample. docs/results.md describes each key."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import FiniteFloat


@dataclass(kw_only=True, slots=True)
class RequestRecord:
    # The report needs neither of these two, so a file that lacks them still opens.
    qsl_idx: int = 0
    input_tokens: int = 0
    output_tokens: int
    issued_s: FiniteFloat
    queue_ms: FiniteFloat
    ttft_ms: FiniteFloat | None  # None in Offline, for an answer that came in one piece
    tpot_ms: FiniteFloat | None  # None for an answer of one piece, or of one token
    latency_ms: FiniteFloat | None = None  # until its end. Only where there is no TTFT

    def to_line(self) -> str:
        """Times are rounded to microseconds. It runs during the test, where `json_line` is too slow."""
        tpot = "null" if self.tpot_ms is None else f"{self.tpot_ms:.3f}"
        ttft = f'null, "latency_ms": {self.latency_ms:.3f}' if self.ttft_ms is None else f"{self.ttft_ms:.3f}"
        return (
            f'{{"qsl_idx": {self.qsl_idx}, "input_tokens": {self.input_tokens}, '
            f'"output_tokens": {self.output_tokens}, "issued_s": {self.issued_s:.6f}, '
            f'"queue_ms": {self.queue_ms:.3f}, "ttft_ms": {ttft}, "tpot_ms": {tpot}}}\n'
        )


@dataclass(frozen=True)
class AnswerRecord:
    qsl_idx: int
    metric: str | None
    score: FiniteFloat | None  # from 0 to 100; None if it was not scored
    answer: str
    reference: str | None
    prompt: str | None  # only its end
    why: str | None = None  # its program failed, or was not run
