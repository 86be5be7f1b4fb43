"""Which compliance test a run was. LoadGen does not log that, but each audit.config has its own settings."""

from __future__ import annotations

from sut.loadgen.logs.detail import DetailLog

AUDIT_WARNING = "Found Audit Config"
LOG_SEED = 720381539243781796  # accuracy_log_rng_seed, in every test that samples answers
# These are judged by their answers alone. TEST01 and TEST04 must be VALID too.
JUDGED_BY_ANSWERS = ("TEST06", "TEST07", "TEST09")
_BY_SAMPLING_TARGET = {100: "TEST06", 990: "TEST07", 10_000: "TEST09"}
_TEST04_INDEX = 3


def had_audit_config(log: DetailLog) -> bool:
    """Only the detail log tells."""
    return any(AUDIT_WARNING in warning for warning in log.warnings)


def compliance_test(log: DetailLog) -> str | None:
    values = log.values
    if values.get("effective_test_mode") != "PerformanceOnly":
        return None
    if values.get("effective_performance_issue_same"):
        return "TEST04" if values.get("effective_performance_issue_same_index") == _TEST04_INDEX else None
    target = values.get("effective_accuracy_log_sampling_target")
    # A summary's numbers are read as floats.
    if not target or float(values.get("effective_accuracy_log_rng_seed", 0)) != float(LOG_SEED):
        return None
    # TEST01's target differs by model, and it alone leaves the duration as it is.
    return _BY_SAMPLING_TARGET.get(target, "TEST01" if values.get("effective_min_duration_ms") else None)
