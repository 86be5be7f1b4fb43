"""What else the reader of a performance run's logs should know, given the kind of run that it was."""

from __future__ import annotations

from collections.abc import Sequence

from sut.loadgen.logs.audit import JUDGED_BY_ANSWERS, compliance_test, had_audit_config
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import Finding
from sut.records.result import RunResult
from sut.wording import in_full

OFFICIAL_DURATION_MS = 600_000
_ASKS_OF_A_TEST = {
    "TEST01": "answers that match the accuracy run's, and a speed within 10% of the performance run's",
    "TEST04": "a repeated sample to run at most 10% faster than the performance run",
    "TEST06": "right first tokens, EOS and token counts",
    "TEST07": "answers that reach its accuracy threshold",
    "TEST09": "answers whose mean length is within its bounds",
}


def performance_notes(findings: Sequence[Finding], log: DetailLog, own_run: RunResult | None) -> list[str]:
    values, options = log.values, own_run.options if own_run else {}
    changed = {key for finding in findings for key in finding.changes}
    checks = {finding.check for finding in findings if finding.changes}
    minimum = values.get("effective_min_duration_ms", OFFICIAL_DURATION_MS)
    test, trial = compliance_test(log), options.get("samples")
    audited = had_audit_config(log)
    short_by_design = trial or test in JUDGED_BY_ANSWERS or (audited and not test)
    notes = {
        "LoadGen prints VALID whatever errors it has logged. A run with errors is no pass.": (
            values.get("result_validity") == "VALID" and any(each.check != "failed" for each in findings)
        ),
        "A line that names the model wins over one with *, so replace the lines that set these keys.": (
            changed and not own_run
        ),
        "An audit.config overrides user.conf, so look for these keys in it too.": changed
        and (audited or test),
        "An audit.config applied. If that was not meant, run again without it.": audited and not test,
        "This run had --target-qps, which overrides user.conf. Leave it out of the rerun.": (
            changed & {"target_qps", "target_latency"} and options.get("target_qps")
        ),
        "The logs cannot show a rerun's latencies, so this is a first guess. `sut tune` searches.": (
            any(finding.guess for finding in findings)
        ),
        "A longer run often reaches a higher speed. If it ends early again, repeat this step.": (
            values.get("effective_scenario") == "Offline"
            and "min_duration" in checks
            and values["result_max_latency_ns"] / 1e6 < minimum / 2
        ),
        "This was a trial (--samples), which is not meant to be VALID.": trial,
        "--samples overrides user.conf. Leave it out of the rerun.": trial and changed,
        f"The minimum duration was {in_full(minimum / 1000)} s. A submission needs 600 s.": (
            minimum < OFFICIAL_DURATION_MS and not short_by_design
        ),
        "Tokens/s is LoadGen's inference from a fixed number of tokens for each sample.": any(
            key.startswith("result_inferred_") for key in values
        ),
        "The summary breaks off before its count of errors, so there may be some.": (
            "result_validity" in values and "num_errors" not in values and not log.has_detail
        ),
    }
    return ([_about(test)] if test else []) + [note for note, applies in notes.items() if applies]


def _about(test: str) -> str:
    start, asks = f"These are the settings of {test}, which", _ASKS_OF_A_TEST[test]
    if test in JUDGED_BY_ANSWERS:
        return (
            f"{start} need not be VALID. It asks for {asks}: "
            f"`sut compliance {test} --logs FOLDER`, with the run's flags, checks that in its accuracy log."
        )
    return f"{start} must be VALID. It also asks for {asks}, which these logs alone cannot show."
