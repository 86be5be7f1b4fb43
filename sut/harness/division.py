"""What each of MLPerf's divisions forbids, and which of them a finished run could enter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sut.harness.inputs import Inputs
from sut.options import RunOptions
from sut.records.declarations import Declarations
from sut.records.result import RunResult
from sut.workloads.benchmark import Benchmark

FREE_IN_OPEN = ("sample_concatenate_permutation",)  # of LoadGen's settings
_INFERENCE, _ENDPOINTS = ("closed", "open"), ("Standardized", "Serviced", "RDI")


class Technique(NamedTuple):
    forbidden_in: tuple[str, ...]  # divisions
    violation: str
    remedy: str


# By their keys in Declarations. Speculation is not here, since its rules depend on the benchmark.
TECHNIQUES = {
    "pruned": Technique(
        ("closed", "Standardized"), "The {} division forbids pruning.", "Use the dense reference weights"
    ),
    "retraining": Technique(
        ("closed", "Standardized"), "The {} division forbids retraining.", "Use the reference weights"
    ),
    "kv_reuse": Technique(
        _INFERENCE + _ENDPOINTS, "KV was reused across samples.", "Turn the prefix cache off"
    ),
    "text_only": Technique(
        _INFERENCE,
        "The server gave text, so the answers' token ids and counts are not known to be the model's.",
        "Use a server that gives token ids",
    ),
    "unknown": Technique(
        _INFERENCE + _ENDPOINTS,
        "The backend's describe() failed, so what it would declare is unknown.",
        "Mend that method",
    ),
}


def forbidden(used: Declarations, division: str, but_not_in: str = "") -> Iterator[tuple[str, str]]:
    """Each violation, and its remedy. `but_not_in` leaves out those of another division."""
    for key, (forbidden_in, violation, remedy) in TECHNIQUES.items():
        if getattr(used, key) and division in forbidden_in and but_not_in not in forbidden_in:
            yield violation.format(division), remedy


def judge_division(result: RunResult, options: RunOptions, inputs: Inputs) -> None:
    if not inputs.benchmark.official:
        return
    not_open = list(_violations_of_both(result, options, inputs))
    not_closed = list(_violations_of_closed(result, inputs))
    result.division = None if not_open else "open" if not_closed else "closed"
    result.division_reasons = not_open + not_closed
    result.submittable = result.division == "closed"


def _violations_of_both(result: RunResult, options: RunOptions, inputs: Inputs) -> Iterator[str]:
    benchmark, settings, workload = inputs.benchmark, inputs.settings, inputs.workload
    if result.status != "valid":
        yield "It is a trial." if result.status == "trial" else "It is not VALID."
    if benchmark.retired:
        yield f"{benchmark.name} is retired."
    elif settings.round and benchmark.rounds and not benchmark.is_in(settings.round):
        yield f"{benchmark.checker_name} is no benchmark of round {settings.round.name}."
    if options.random_weights:
        yield "The weights are random."
    if workload.answer_lengths is not None:
        yield "The traffic is synthetic."
    if workload.size_violation:
        yield "The dataset is not of the official size."
    official_rows = benchmark.accuracy_samples if settings.accuracy else benchmark.samples
    if options.total_sample_count not in (None, official_rows):
        yield "--total-sample-count is not the dataset's official size."
    if not options.output_tokens and workload.rules.max_new_tokens != benchmark.generation.max_new_tokens:
        yield "--max-new-tokens is not the benchmark's."
    if settings.audit is not None:
        yield "It ran under an audit.config."
    for name in settings.deviations:
        if name not in FREE_IN_OPEN:
            yield f"{name} is not as the benchmark prescribes."
    for violation, _ in forbidden(result.declarations, "open"):
        yield violation


def _violations_of_closed(result: RunResult, inputs: Inputs) -> Iterator[str]:
    benchmark, scenarios = inputs.benchmark, inputs.benchmark.closed_scenarios
    if violation := benchmark.shape_violation(inputs.workload.model):
        yield violation
    if scenarios and not any(result.scenario in choices for choices in scenarios):
        yield f"{benchmark.name} has no {result.scenario} in the closed division."
    for name in inputs.settings.deviations:
        if name in FREE_IN_OPEN:
            yield f"{name} is not as the closed division prescribes."
    for violation, _ in forbidden_in_closed(result.declarations, benchmark, result.scenario):
        yield violation


def forbidden_in_closed(used: Declarations, benchmark: Benchmark, scenario: str) -> Iterator[tuple[str, str]]:
    """Each technique that only the closed division forbids, and how to do without it."""
    yield from forbidden(used, "closed", but_not_in="open")
    listed = benchmark.allowed_draft(scenario)
    if used.speculation_is_unseen:
        violation = "The server does not show whether it speculates, which the closed division restricts."
        yield violation, "State its draft, or `no`, as `speculation` under `techniques:`"
    elif used.speculation and used.speculation != listed:
        allowed = f"only {listed}" if listed else "no speculation"
        rule = f"The closed division allows {benchmark.name} {allowed} in {scenario}"
        elsewhere = " here, with `per_scenario:`" if benchmark.closed_speculation and not listed else ""
        yield f"{rule}, and this uses {used.speculation}.", f"Turn it off{elsewhere}"
    elif used.speculation:
        yield from _misuses_of_draft(used, benchmark)


def _misuses_of_draft(used: Declarations, benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    rule, steps = "The closed division's speculation", benchmark.closed_draft_tokens
    if used.draft_lookup:
        policy = "fixed" if steps else "alone"
        yield f"{rule} has only the head's guesses, and ngram's join them.", f"Set `draft_policy: {policy}`"
    elif steps and used.draft_is_adaptive:
        yield (
            f"{rule} has a fixed length, and this one varies.",
            f"Set `draft_policy: fixed` and `block_size: {steps + 1}`",
        )
    if steps and (set(used.draft_tokens) - {steps} or used.draft_top_k > 1):
        drafted = (
            f"{'/'.join(map(str, used.draft_tokens)) or 'its tokens'} with a top-k of {used.draft_top_k or 1}"
        )
        yield (
            f"{rule} drafts {steps} tokens a step, with a top-k of 1, and this drafts {drafted}.",
            f"Set `block_size: {steps + 1}` or the server's own flags",
        )
    if benchmark.closed_draft_precision == "stored" and used.draft_is_rounded:
        remedy = "Set `draft_dtype: stored` and use the head as it was published"
        yield f"{rule} keeps the head's precision, and this one is rounded.", remedy
