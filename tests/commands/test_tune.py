import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sut
from sut.cli.tune import tune_summary
from sut.commands.tune.confirmation import confirm
from sut.commands.tune.search import highest_passing
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.settings.counts import arrivals
from sut.loadgen.settings.early_stopping import most_late


def simulated_server(capacity):
    """Whether a single queue of that capacity passes a Server test whose limit is 150 service times."""

    def passes(rate):
        due = arrivals(1, rate, 20_000) / 1e9 * capacity
        served = np.arange(len(due))
        waits = np.maximum.accumulate(due - served) + served - due
        return (waits > 150).sum() <= most_late(len(due), 0.99)

    return passes


@pytest.mark.parametrize("start", [0.1, 0.37, 1, 2.9, 10])
def test_the_search_ends_within_5_percent_in_8_probes(start):
    generator = random.Random(start)
    for capacity in [10 ** generator.uniform(-1, 4) for _ in range(10)]:
        tried, passes = [], simulated_server(capacity)
        rate = highest_passing(lambda rate: tried.append(rate) or passes(rate), start * capacity, 1e-4, 1e6)  # noqa: B023
        assert passes(rate)
        assert not passes(rate / 0.95)
        assert len(tried) <= 8


def test_the_search_ends_at_its_bounds():
    assert highest_passing(lambda rate: False, 10, 0.5, 100) is None
    assert highest_passing(lambda rate: True, 10, 0.5, 100) == 100


class SessionWithCapacity:
    """Its tests are VALID up to a rate, and write that rate wherever a real one leaves a trace."""

    def __init__(self, out, capacity, error=False):
        self.out, self.capacity, self.error, self.probes = out, capacity, error, []
        self.settings = SimpleNamespace(rate=None, limits={"ttft": 1})
        self.result = SimpleNamespace(out=str(out), samples=459, seconds=1, settings={})

    def test(self):
        rate = self.result.settings["target_qps"] = self.settings.rate
        values = {"result_validity": "VALID" if rate <= self.capacity else "INVALID", "rate": rate}
        entries = [{"key": key, "value": value} for key, value in values.items()]
        entries += [{"key": "error", "value": "A fault", "is_error": True}] * self.error
        (self.out / "mlperf_log_detail.txt").write_text("\n".join(map(json.dumps, entries)))
        (self.out / "requests.jsonl").write_text(str(rate))
        return DetailLog.read(self.out)

    def confirm(self):
        return confirm(self, 100, 1, lambda probe: self.probes.append(probe) or probe["passed"]).values


@pytest.mark.parametrize(
    ("capacity", "runs"), [(99, 2), (93, 3), (85, 5), (90, 5), (70, 7), (83, 7), (30, 10)]
)
def test_failed_confirmations_leave_no_gap_and_the_best_run_is_kept(tmp_path, capacity, runs):
    session = SessionWithCapacity(tmp_path, capacity)
    log = session.confirm()
    rate = session.settings.rate
    assert (log["result_validity"], len(session.probes)) == ("VALID", runs)
    lowest_failure = min(probe["target_qps"] for probe in session.probes if probe["missed"])
    assert rate <= capacity < lowest_failure < rate / 0.95
    assert log["rate"] == session.result.settings["target_qps"] == rate
    assert float((tmp_path / "requests.jsonl").read_text()) == rate
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("capacity", "error", "last"),
    [(100, False, (100, "VALID")), (0, False, (25, "INVALID")), (0, True, (100, "INVALID"))],
)
def test_confirming_ends_at_a_first_pass_at_the_least_rate_or_at_an_error(tmp_path, capacity, error, last):
    log = SessionWithCapacity(tmp_path, capacity, error).confirm()
    assert (log["rate"], log["result_validity"]) == last


def test_a_high_rate_is_printed_without_an_exponent():
    result = sut.RunResult(
        status="valid",
        benchmark="demo",
        scenario="Offline",
        mode="performance",
        device="cpu",
        out="",
        started="",
        seconds=1,
    )
    assert "12,340" in tune_summary(sut.Tuning(target_qps=12340.0), result)


@pytest.fixture
def tune(tiny_llama, tiny_dataset, tmp_path):
    def tune(backend, **options):
        inputs = {"model": tiny_llama, "dataset": tiny_dataset, "device": f"tests.suts:{backend}"}
        return sut.tune(sut.RunOptions(**inputs | {"out": tmp_path / "out", "min_duration": 1} | options))

    return tune


@pytest.mark.slow
def test_a_tuned_server_rate_is_confirmed_and_written(tune, tiny_llama, tiny_dataset):
    tuning, result = tune("Counter", scenario="Server", ttft=250, target_qps=4000)
    assert (result.status, tuning.binding) == ("valid", "the TTFT limit of 250 ms")
    assert tuning.target_qps < 600  # at which 459 queries leave a backlog of more than 250 ms
    confirmed = [probe["target_qps"] for probe in tuning.probes if probe["confirmation"] and probe["passed"]]
    assert max(confirmed) == tuning.target_qps
    assert any(probe["abandoned"] for probe in tuning.probes)
    assert (
        json.loads(Path(result.out, "tune.json").read_text())["tokens_per_second"] == result.tokens_per_second
    )
    assert "against load" in Path(result.out, "report.html").read_text()
    conf = Path(result.out, "user.conf")
    repeat = sut.check(
        sut.RunOptions(model=tiny_llama, dataset=tiny_dataset, scenario="Server", user_conf=conf)
    )
    assert (repeat.settings, repeat.samples) == (result.settings, result.samples)


@pytest.mark.parametrize("backend", ["Paced", "HoldsBack"])
def test_impossible_limits_get_a_plain_answer(tune, backend):
    tuning, result = tune(backend, scenario="Server", tpot=1)
    assert (tuning.target_qps, result.exit_code, result.tokens_per_second) == (None, 1, None)
    assert result.reasons[0].startswith("No rate passes: one query alone takes")
    assert "TPOT limit of 1 ms" in result.reasons[0]
    assert not Path(result.out, "user.conf").exists()


def test_tuning_keeps_a_conf_that_is_there(tune, tmp_path):
    (conf := tmp_path / "user.conf").write_text("# mine")
    with pytest.raises(sut.InputError, match=r"already holds user\.conf"):
        tune("Echo", out=tmp_path)
    with pytest.raises(sut.InputError, match="its own --user-conf"):
        tune("Echo", out=tmp_path, user_conf=conf, overwrite=True)
    assert conf.read_text() == "# mine"
