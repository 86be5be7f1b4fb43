"""The job of `sut tune` in the supervised process: probes, then a real run to confirm."""

from __future__ import annotations

from qsl import InputError
from sut.commands.tune.confirmation import confirm
from sut.commands.tune.probe import alone, probe
from sut.commands.tune.search import highest_passing
from sut.harness.session import Session
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.settings.schedule import MOST_QUERIES
from sut.records.folder import Folder
from sut.records.tune import CONF_FILE, Probe, Tuning, outcome_of
from sut.wording import figure, in_full

# The first probe's rate, as a share of the Offline rate. Far below that rate a probe takes long, and
# above it none can pass.
FIRST_SHARE, LEAST_FIRST_SHARE = 0.8, 0.5
IDLE_SHARE = 0.05  # of the SingleStream rate. Below it queries hardly overlap, so the search ends there


def find_rate(session: Session) -> None:
    if violations := session.inputs.schedule.violations:
        raise InputError(f"No rate can make this run VALID. {violations[0]}")
    result, settings = session.result, session.settings
    tuning = Tuning(benchmark=result.benchmark, scenario=result.scenario, out=result.out)
    if settings.scenario == "Server":
        log = _tune_server(session, tuning)
    else:
        log, tuning.binding = session.sized_test(), "the minimum duration"
    if log:
        session.conclude(log)
    else:
        session.close()
        result.status, result.reasons = "invalid", [f"No rate passes: {tuning.binding}."]
    if result.status == "valid":
        tuning.target_qps, tuning.tokens_per_second = settings.rate, result.tokens_per_second
        Folder(result.out, session.reporter).write(CONF_FILE, settings.user_conf())
    tuning.save()


def _tune_server(session: Session, tuning: Tuning) -> DetailLog | None:
    settings, limits = session.settings, session.settings.limits
    session.result.settings = settings.describe()
    tuning.ttft_ms, tuning.tpot_ms = map(session.result.settings.get, ("ttft_ms", "tpot_ms"))
    named = {
        name: f"the {name.upper()} limit of {in_full(1000 * limit)} ms" for name, limit in limits.items()
    }
    idle = alone(session)
    for name, limit in limits.items():
        if idle[name] > limit:
            session.claim_folder()
            tuning.binding = f"one query alone takes {figure(1000 * idle[name])} ms, over {named[name]}"
            return None

    def record(tried: Probe) -> bool:
        tuning.probes.append(tried)
        latencies = ", ".join(f"{name.upper()} {tried.get(f'{name}_p99_ms'):,.1f} ms" for name in limits)
        verdict = f"{outcome_of(tried)}, with p99 {latencies}"
        session.reporter.inform(f"{in_full(tried['target_qps'])} queries/s: {verdict}.")
        if missed := tried["missed"]:  # the last failure is the nearest to the final rate
            tuning.binding = named[missed]
        return tried["passed"]

    ceiling = session.measure_rate()
    start = min(max(settings.rate or FIRST_SHARE * ceiling, LEAST_FIRST_SHARE * ceiling), ceiling)
    least = IDLE_SHARE / idle["latency"]
    most = 0.5 * MOST_QUERIES / max(settings.test.min_duration_ms / 1000, 1)
    tuning.binding = "the most queries that one test can hold"
    rate = highest_passing(lambda rate: record(probe(session, rate)), start, min(least, most), most)
    settings.rate = rate or least
    session.claim_folder()
    if rate is None:
        tuning.binding += f" is missed even at {figure(least)} queries/s"
        return None
    return confirm(session, rate, least, record)
