"""The short summary that ends a command."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sut.loadgen.logs.explain import Explanation
from sut.records.result import RunResult
from sut.report.layout import table
from sut.report.scores import score_rows
from sut.wording import duration, figure, in_full


def _speed_rows(run: RunResult | Explanation, limits_ms: Mapping[str, float | None]) -> list[tuple[str, str]]:
    rows = []
    if run.tokens_per_second is not None:
        rows.append(("Tokens/s", f"{run.tokens_per_second:,.1f}"))
    if run.samples_per_second:
        rows.append(("Samples/s", f"{run.samples_per_second:,.2f}"))
    for name in ("ttft", "tpot"):
        if {f"{name}_p50", f"{name}_p99"} <= run.latency_ms.keys():
            median, worst = run.latency_ms[f"{name}_p50"], run.latency_ms[f"{name}_p99"]
            limit = f" (limit {in_full(most)})" if (most := limits_ms.get(name)) else ""
            rows.append((name.upper(), f"median {median:,.1f} ms, p99 {worst:,.1f} ms{limit}"))
    if run.scenario == "SingleStream" and "latency_p90" in run.latency_ms:
        rows.append(("Latency", f"p90 {run.latency_ms['latency_p90']:,.1f} ms"))
    return rows


def _speculation_rows(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if accepted := facts.get("acceptance_length"):
        counts = ", ".join(f"{n}: {count:,}" for n, count in facts["acceptance_histogram"].items())
        rows.append(("Speculation", f"{accepted:.2f} tokens a step. Steps by their tokens: {counts}"))
    if speed_up := facts.get("speed_up"):
        rows.append(("Speed-up", f"{speed_up:.2f}x the tokens/s of block size 1"))
    return rows


def run_rows(result: RunResult) -> list[tuple[str, str]]:
    rows = [("Why", reason) for reason in result.reasons]
    rows += _speed_rows(result, {name: result.settings.get(f"{name}_ms") for name in ("ttft", "tpot")})
    rows += score_rows(
        result.scores or {},
        result.bounds,
        result.approximate_scores,
        result.unscored,
        result.intervals,
        result.at_token_limit,
    )
    if result.status != "failed":
        tokens = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
        rows.append(("Samples", f"{result.samples:,} in {result.seconds:,.1f} s: {tokens}"))
    with suppress(LookupError, AttributeError, TypeError, ValueError):  # a user's SUT may reuse these keys
        rows += _speculation_rows(result.backend)
    if result.engine:
        isa = f" ({result.backend['isa']})" if "isa" in result.backend else ""
        rows.append(("Model", f"{result.model}{' with RANDOM WEIGHTS' if result.random_weights else ''}"))
        rows += [("Traffic", f"MADE UP: {result.traffic}")] if result.traffic else []
        rows.append(("Engine", f"{result.engine}, {result.dtype}, on {result.device}{isa}"))
    rows += [("Not closed" if result.division else "Not official", why) for why in result.division_reasons]
    return [*rows, ("Files", result.out)]


def run_summary(result: RunResult) -> str:
    rows = run_rows(result)
    remark = f" ({result.standing})" if result.standing else ""
    return table(f"{result.status.upper()}: {result.title}, {result.scenario}, {result.mode}{remark}", rows)


def explanation_summary(explanation: Explanation) -> str:
    rows = [("Why", reason) for reason in explanation.reasons]
    if rerun := explanation.rerun:
        rows += [("" if index else "In user.conf", line) for index, line in enumerate(rerun.user_conf)]
        if rerun.samples and rerun.seconds:
            rows.append(("Rerun", f"about {duration(rerun.seconds)}, for {figure(rerun.samples)} samples"))
    rows += _speed_rows(explanation, explanation.limits_ms)
    rows += [("Note", note) for note in explanation.notes]
    verdict = {True: "VALID", False: "INVALID", None: "NO VERDICT"}[explanation.valid]
    what = ", ".join(filter(None, [explanation.scenario, explanation.mode, explanation.compliance_test]))
    return table(f"{verdict}: {what}" if what else verdict, rows)
