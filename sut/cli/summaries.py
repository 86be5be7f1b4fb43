"""What `check`, `tune`, `compliance`, `submit`, `serve` and `generate` print at their end."""

from __future__ import annotations

from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from qsl.wording import counted
from sut.records.result import RunResult
from sut.report.layout import columns, table
from sut.report.terminal import run_rows, run_summary
from sut.system.streams import inert
from sut.wording import in_full

if TYPE_CHECKING:
    from sut.commands.check import Check
    from sut.records.generation import Answer
    from sut.records.tune import Tuning
    from sut.submission.inference.compliance import Compliance
    from sut.submission.outcome import Submission


def check_summary(check: Check) -> str:
    if check.obstacles:
        verdict = "CANNOT BE VALID"
    elif check.ignored_lines:
        verdict = "LINES ARE IGNORED"
    else:
        verdict = "READY" if check.can_be_valid else "READY FOR A TRIAL"
    rows = [("Why", obstacle) for obstacle in check.obstacles]
    rows += [("Ignored", line) for line in check.ignored_lines]
    rows += [("Model", f"{check.model}, on {check.device}"), ("Dataset", counted(check.rows, "row"))]
    rows.append(("LoadGen issues", check.plan))
    if check.condition and not check.obstacles:
        rows.append(("VALID if", check.condition))
    settings = check.settings | {"target_qps": check.settings["target_qps"] or "unset: warm-up measures it"}
    lines = columns([(name, str(value)) for name, value in settings.items()])
    title = f"{verdict}: {check.title or check.benchmark}, {check.scenario}, {check.mode}"
    return "\n".join([table(title, rows), "Effective settings", *lines])


def tune_summary(tuning: Tuning, result: RunResult) -> str:
    if result.status == "failed":
        return run_summary(result)
    if tuning.target_qps is None:
        rows = [("Why", reason) for reason in result.reasons]
        return table(f"NO RATE PASSES: {result.title}, {tuning.scenario}", [*rows, ("Files", tuning.out)])
    rows = [("Target QPS", in_full(tuning.target_qps)), ("Bound by", tuning.binding)]
    if probes := sum(not probe["confirmation"] for probe in tuning.probes):
        rows.append(("Probes", str(probes)))
    rows.append(("To use it", f"--user-conf {Path(tuning.out, 'user.conf')}"))
    return f"{run_summary(result)}\n{table('TUNED', rows)}"


def compliance_summary(verdict: Compliance) -> str:
    rows = [("Why", reason) for reason in verdict.reasons] + [("Found", line) for line in verdict.findings]
    return table(
        f"{'PASSED' if verdict.passed else 'FAILED'}: {verdict.test}", [*rows, ("Files", verdict.folder)]
    )


def submit_summary(outcome: Submission) -> str:
    rows = [("Why", reason) for reason in outcome.reasons] + [("Note", note) for note in outcome.notes]
    for result in outcome.results:
        scores = ", ".join(f"{name} {value}" for name, value in result["scores"].items())
        if outcome.suite == "endpoints":
            figures = (
                "{tokens_per_second:,.1f} tokens/s, {tokens_per_second_per_user:,.1f} per user, "
                "p90 TTFT {ttft_p90_ms:,.0f} ms"
            ).format(**result)
            rows.append((f"Concurrency {result['concurrency']}", "; ".join(filter(None, [figures, scores]))))
            continue
        tests = "".join(f"; {test} passed" for test in result["compliance"])
        rows.append(
            (result["scenario"], f"{result['tokens_per_second'] or 0:,.1f} tokens/s; {scores}{tests}")
        )
    if outcome.status == "done":
        verdicts = {True: "accepts it", False: "see the note", None: "not run: give --checker"}
        rows.append(("Official checker", verdicts[outcome.checked]))
    remark = " (a rehearsal, and no submission)" if outcome.rehearsal else ""
    return table(f"{outcome.status.upper()}{remark}", [*rows, ("Files", outcome.out)])


def serve_summary(result: RunResult) -> str:
    ends = ", ".join(f"{count:,} {end}" for end, count in result.backend.get("requests", {}).items() if count)
    rows = [("Requests", ends or "none"), *run_rows(result)]
    return table("FAILED" if result.status == "failed" else "DRAINED", rows)


def generate_summary(answers: list[Answer], result: RunResult) -> str:
    def pace(tokens: float, seconds: float, rate: float) -> str:
        return f"{in_full(round(tokens, 1))} new tokens in {seconds:,.2f} s, {rate:,.1f} tokens/s"

    # A dataset's answers are too many to print.
    shown = [
        f"> {each.prompt}\n{each.text}\n[{pace(each.output_tokens, each.seconds, each.tokens_per_second)}]\n"
        for each in answers
        if each.prompt is not None
    ]
    rows = run_rows(result)
    if answers:
        means = map(
            mean, zip(*((a.output_tokens, a.seconds, a.tokens_per_second) for a in answers), strict=True)
        )
        rows[:0] = [("Loading", f"{result.load_seconds:,.1f} s"), ("Mean of a sample", pace(*means))]
    return inert("\n".join([*shown, table("GENERATED" if answers else "FAILED", rows)]))
