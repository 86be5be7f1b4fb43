"""`sut generate` and `sut bench` as their callers see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qsl import InputError
from sut.commands.bench import time_batches
from sut.commands.configurations import combinations, common_folder, records_of, run_each
from sut.commands.generate import answer_prompts
from sut.harness.job import run_in_session
from sut.options.generation import BenchOptions, GenerateOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.generation import BENCH_PAGE, Answer, Bench, Iteration, Spread, Timing
from sut.records.result import GENERATIONS_FILE, ITERATIONS_FILE, RunResult
from sut.report.html.bench import write_bench_page


def generate(options: GenerateOptions, watcher: Watcher | None = None) -> tuple[list[Answer], RunResult]:
    """The answers in the order of their prompts, and the result. After a failure there are none."""
    watcher = watcher or Watcher()
    claim = Claim.of(options)
    with run_in_session(answer_prompts, options, watcher, claim=claim) as result:
        answers = records_of(result, GENERATIONS_FILE, Answer)
        if options.speed_up and (rate := result.tokens_per_second):
            watcher.inform("== block size 1")
            try:
                result.backend["speed_up"] = rate / _plain_rate(options, claim, watcher)
            except InputError as error:  # the answers stand without it
                result.notes.append(note := f"There is no speed-up, since block size 1 failed. {error}")
                watcher.notice(note)
            result.save()
    return sorted(answers, key=lambda answer: (answer.qsl_idx, answer.turn)), result


def _plain_rate(options: GenerateOptions, claim: Claim, watcher: Watcher) -> float:
    part = claim.part("block-size-1", options)
    options = replace(options, speed_up=False, block_size=1, out=part.path)
    with run_in_session(answer_prompts, options, watcher, claim=part) as plain:
        pass
    if not plain.tokens_per_second:
        raise InputError(" ".join(plain.reasons))
    return plain.tokens_per_second


def bench(
    options: BenchOptions, sweep: Mapping[str, Sequence[Any]] | None = None, watcher: Watcher | None = None
) -> Bench:
    """Times every combination of the values in `sweep`, such as {"batch_size": [1, 4]}, in turn."""
    points = _points(options, sweep or {})
    with common_folder(options, points) as claim:
        return _time_points(points, claim, watcher or Watcher())


def _time_points(points: Mapping[str, BenchOptions], claim: Claim, watcher: Watcher) -> Bench:
    outcome, lines = Bench(out=str(claim.path)), (ITERATIONS_FILE, Iteration)
    plain_ms: dict[str, float] = {}  # the time per token at block size 1, keyed by all the other options
    for label, result, iterations in run_each(time_batches, points, claim, watcher, lines):
        point = points[label]
        prefill = Spread.of([each.prefill_ms for each in iterations])
        per_token, speed_up = Spread.of([each.per_token_ms for each in iterations]), None
        if point.draft and per_token:
            others = repr(replace(point, block_size=None, out=None))
            if point.block_size == 1:
                plain_ms[others] = per_token.mean
            if others in plain_ms:
                speed_up = plain_ms[others] / per_token.mean
        outcome.timings.append(Timing(label, prefill, per_token, result, speed_up))
        outcome.save()
        write_bench_page(outcome, claim.path / BENCH_PAGE)
    return outcome


def _points(options: BenchOptions, sweep: Mapping[str, Sequence[Any]]) -> dict[str, BenchOptions]:
    """Each point's options, by its label. With a draft, block size 1 comes first, as the baseline."""
    if options.draft:
        sizes = dict.fromkeys([1, *sweep.get("block_size", [options.block_size])])
        sweep = {**sweep, "block_size": list(sizes)}
    return combinations(options, sweep, "batch_size")
