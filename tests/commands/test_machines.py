"""The machines that `sut sweep` names, against servers whose true rate is known."""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import sut
from sut.commands.sweep.count import Count
from sut.commands.sweep.machines import SPARE, Search, machines_for, proven_machines
from sut.commands.sweep.recommendation import answer_of, priced
from sut.commands.sweep.trial import Trial
from sut.comparison.load import read_configurations
from sut.records.result import INTERRUPTED, RunResult
from sut.records.sweep import Curve, Sizing, Sweep
from sut.report.sweep_rows import headlines
from tests.commands.queues import Batches, Slots, true_rate
from tests.commands.test_sweep import point as made_point

SERVERS = {
    "one place": (Slots(1, 0.0002, spread=0.5), {"ttft": 100}),
    "a tight limit": (Slots(8, 0.002), {"ttft": 100}),
    "a loose limit, and stalls": (Slots(8, 0.002, stalls=0.02), {"ttft": 2000}),
    "long tails": (Slots(16, 0.004, spread=0.8), {"ttft": 500}),
    "a limit on TPOT": (Batches(64, 0.002, each=0.0002), {"ttft": 1000, "tpot": 8}),
    "a batch that hides overload": (Batches(256, 0.002, each=0.0002), {"ttft": 300}),
    "slow, with a tight limit": (Slots(8, 0.02), {"ttft": 1000}),
    "slow and wide": (Batches(64, 0.005, each=0.002), {"ttft": 1000}),
}


def hold(server, trial, random):
    """As ArrivalMeter does, but at once."""
    times, answers = np.concatenate(list(trial.times(random))), ()
    seed = random.integers(2**32)
    for look in trial.looks:
        if len(answers) < min(1.1 * look, len(times)):  # the same again, and further
            answers = server.answer(times[: 3 * look], seed)
        over = [answers[:look, 2 + (name == "tpot")] > ms for name, ms in trial.limits_ms.items()]
        late = np.cumsum(over, axis=1).max(axis=0)
        given_up = next((sent for sent in range(20, look, 20) if not trial.allows(late[sent], sent)), None)
        point = trial.point(answers[: given_up or look])
        if given_up or trial.is_settled(point):
            return point


def trials(server, limits_ms, target_qps, seed, **given):
    random, points = np.random.default_rng(seed), {}
    options = sut.SweepOptions(target_qps=target_qps, **limits_ms, **given)

    def prove(rate, seconds):
        points[rate] = hold(server, Trial(rate, limits_ms, options.durations[0], seconds, True), random)
        return points[rate]

    # A short curve places the capacity only roughly.
    curve = [
        point(users, server.capacity * random.uniform(0.85, 1.1))
        for users in (server.places, 2 * server.places)
    ]
    Count(Search.after(curve, options), prove).run()
    return [*curve, *points.values()]


def machines_named(server, limits_ms, target_qps, seed):
    points = trials(server, limits_ms, target_qps, seed)
    return min(machines_for(target_qps, each.rate) for each in points if each.rate and each.proven)


@pytest.mark.slow
def test_the_machines_hold_the_limits_and_few_are_spare():
    cases = [(server, limits_ms, true_rate(server, limits_ms)) for server, limits_ms in SERVERS.values()]
    needs = np.random.default_rng(0).uniform(30, 300, 16)
    named = [
        machines_named(server, limits_ms, need * truth, seed)
        for (seed, need), (server, limits_ms, truth) in zip(enumerate(needs), itertools.cycle(cases))
    ]
    ratios = named / np.ceil(needs)
    assert (ratios >= 1).sum() >= 15
    assert (ratios <= 1.15).sum() >= 15


@pytest.mark.parametrize("need", [0.01, 0.5, 1.3, 2.4])
def test_a_few_machines_are_counted_exactly(need):
    server = Slots(8, 0.01)  # which holds 12.3 requests/s
    named = [machines_named(server, {"ttft": 800}, 12.3 * need, seed) for seed in range(3)]
    assert named == [math.ceil(need)] * 3


@pytest.mark.parametrize("need", [0.85, 1.7])
def test_a_wide_batch_that_fills_up_is_no_growing_queue(need):
    server = Slots(256, 0.03, spread=0.5, tokens=300)  # as a GPU: 27.1 requests/s, of 9 s each
    assert machines_named(server, {"ttft": 2000}, 27.1 * need, 0) == math.ceil(need)


def test_a_backlog_that_grows_unseen_by_the_limits_proves_nothing():
    server = Batches(10**6, 0.02, each=0.002)
    trial = Trial(1.05 * server.capacity, {"ttft": 10**5}, 3, 600, proving=True)
    found = hold(server, trial, np.random.default_rng(0))
    assert (found.missed, found.proven) == ([], False)


def test_a_rival_is_tried_only_at_rates_that_would_win():
    curve = [point(16, 99), point(32, 100)]
    options = sut.SweepOptions(target_qps=1000, ttft=100)
    assert Search.after(curve, options, to_beat=9) is None
    assert Search.after(curve, options, to_beat=1) is None
    assert machines_for(1000, Search.after(curve, options, to_beat=12).least) == 11


@pytest.mark.parametrize("given", [{}, {"max_duration": 3600}])
def test_a_rival_that_could_only_tie_gets_one_brief_trial(given):
    server, held = Batches(10**6, 0.003, each=0.0019), []  # 10.5 requests/s, and never a late first token
    options = sut.SweepOptions(target_qps=10, ttft=1000, **given)
    search = Search.after([point(16, 8.8), point(32, 10.3)], options, to_beat=1, wins_ties=True)

    def prove(rate, seconds):
        trial = search.trial(rate, seconds)
        assert trial.looks[0] == replace(search, to_beat=2).trial(rate, seconds).looks[0]
        held.append(hold(server, trial, np.random.default_rng(0)))
        return held[-1]

    Count(search, prove).run()
    (only,) = held
    assert (only.proven, only.requests / only.rate < (230 if given else 120)) == (False, True)


def answer(points, target_qps, **given):
    options = sut.SweepOptions(target_qps=target_qps, ttft=1000, **given)
    points = [priced(replace(each, configuration="a"), options) for each in points]
    blank = dict.fromkeys(["benchmark", "scenario", "mode", "device", "out", "started"], "")
    curves = [Curve("a", RunResult(status="done", **blank))]
    asked = {"limits_ms": options.limits_ms, "target_qps": target_qps}
    sweep = Sweep(answer=Sizing(text=""), points=points, curves=curves, out="", **asked)
    sweep.answer = answer_of(sweep, {"a": options})
    return sweep


def test_a_slow_server_gets_the_time_that_it_needs_or_else_a_range():
    server, limits_ms = SERVERS["slow, with a tight limit"]  # 100 of them hold 565 requests/s
    settled = answer(trials(server, limits_ms, 565, 0), 565).answer
    assert (settled.least_machines, 100 <= settled.point.machines <= 115) == (None, True)
    assert settled.text.endswith(f" take {settled.point.machines} machines.")

    points = trials(server, limits_ms, 565, 0, max_duration=300)
    assert max(each.requests / each.rate for each in points if each.rate) <= 300
    hurried = answer(points, 565, max_duration=300)
    least, most = hurried.answer.least_machines, hurried.answer.point.machines
    assert least <= 100 <= most
    assert f"take from {least} to {most} machines" in hurried.answer.text
    assert hurried.answer.text.endswith(
        "--max-duration 1200 may narrow that, in a new count of up to 4 h 0 min."
    )
    assert headlines(hurried)[0].text == f"{least} to {most}"


def test_a_generous_max_duration_does_not_lengthen_every_trial():
    server, limits_ms = SERVERS["a tight limit"]  # which holds 56.6 requests/s
    points = trials(server, limits_ms, 85, 0, max_duration=86400)
    assert answer(points, 85).answer.point.machines == 2
    assert sum(each.seconds for each in points if each.rate) < 1200


@pytest.mark.parametrize(
    ("given", "ending"),
    [(30000, "86400 may narrow that, in a new count of up to 96 h 0 min."), (86400, "is proven.")],
)
def test_a_range_asks_for_no_more_time_than_may_be_given(given, ending):
    assert answer([replace(point(4, 10), rate=10.3)], 1000, max_duration=given).answer.text.endswith(ending)


def test_a_lucky_short_proof_is_tried_again_and_another_count_takes_its_place():
    points = {}

    def prove(rate, seconds):
        is_lucky = machines_for(20, rate) == 4 and rate not in points
        passes = is_lucky or machines_for(20, rate) > 4
        points[rate] = replace(point(4, rate), rate=rate, unproven=["ttft"] * (not passes))
        points[rate] = replace(points[rate], ttft_p99_ms=700, requests=500 if is_lucky else 6000)
        return points[rate]

    options = sut.SweepOptions(target_qps=20, ttft=1000)
    Count(Search.after([point(8, 6.5), point(16, 6.5)], options), prove).run()
    assert min(machines_for(20, rate) for rate in points if points[rate].proven) == 5


def test_many_machines_rest_on_a_long_proof():
    points = {}

    def prove(rate, seconds):
        trial = Trial(rate, {"ttft": 1000}, 3, seconds, proving=True)
        verdict = {"unproven": ["ttft"] * (rate > 5 and seconds <= 600), "requests": trial.looks[0]}
        if rate > 5.6:
            verdict |= {"missed": ["ttft"], "refuted": seconds > 600}
        points[rate] = replace(point(4, rate), rate=rate, ttft_p99_ms=700, **verdict)
        return points[rate]

    Count(Search.after([point(4, 6)], sut.SweepOptions(target_qps=500, ttft=1000)), prove).run()
    best = max(rate for rate in points if points[rate].proven)
    assert points[best].requests >= 6000


def counted_with(server, options, seed, earlier=(), stop_after=None):
    """The trials that a count holds, in their order."""
    held, random = [], np.random.default_rng(seed)
    search = Search.after([point(n * server.places, server.capacity) for n in (1, 2)], options)

    def prove(rate, seconds):
        if len(held) == stop_after:
            raise KeyboardInterrupt
        held.append(hold(server, search.trial(rate, seconds), random))
        return held[-1]

    with contextlib.suppress(KeyboardInterrupt):
        Count(search, prove, earlier).run()
    return held


CRAWLS = Slots(4, 0.05, tokens=100, spread=0.4)  # 0.563 requests/s within a TTFT of 10 s


@pytest.mark.parametrize(("given", "hours"), [({}, 24), ({"max_duration": 1800}, 6)])
def test_a_count_ends_in_its_time_with_a_proof(given, hours):
    options = sut.SweepOptions(target_qps=56.3, ttft=10_000, **given)
    for seed in range(3):
        held = counted_with(CRAWLS, options, seed)
        assert sum(each.requests / each.rate for each in held) <= 3600 * hours == options.counting_seconds
        named = proven_machines({each.rate: each for each in held}.values(), 56.3)
        assert 100 <= named <= (250 if given else 120)


def test_a_light_service_on_a_slow_machine_gets_a_longer_proof_and_not_none():
    options = sut.SweepOptions(target_qps=0.15, ttft=7000)
    counts = [counted_with(CRAWLS, options, seed) for seed in range(12)]
    assert any(not held[0].proven for held in counts)
    assert [proven_machines(held, 0.15) for held in counts] == [1] * 12


def test_a_resumed_count_repeats_no_trial_that_decided():
    server, limits_ms = SERVERS["a tight limit"]
    options = sut.SweepOptions(target_qps=56.6 * 40, **limits_ms)
    whole = counted_with(server, options, 0)
    assert counted_with(server, options, 1, whole) == []
    first = counted_with(server, options, 0, stop_after=2)
    rest = counted_with(server, options, 1, first)
    assert not {each.rate for each in first if each.proven or each.refuted} & {each.rate for each in rest}
    assert 40 <= proven_machines(first + rest, 56.6 * 40) <= 46


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize(("reason", "machines"), [("The backend died.", None), (INTERRUPTED, 100)])
def test_no_machines_are_named_of_a_backend_that_failed(reason, machines, stopped, tmp_path):
    sweep = replace(answer([replace(point(4, 10), rate=10.3)], 1000), stopped=stopped, out=str(tmp_path))
    arrivals = replace(sweep.curves[0].result, status="failed", reasons=[reason])
    sweep.curves[0] = replace(sweep.curves[0], arrivals=arrivals)
    found = answer_of(sweep, {"a": sut.SweepOptions(target_qps=1000, ttft=1000)})
    assert (found.point and found.point.machines) == machines
    sweep.save()
    assert read_configurations(tmp_path, "a").failed == (not machines)  # as `sut compare` sees it


def test_nothing_far_above_the_proven_rate_is_tried_while_none_is_refuted():
    search = Search.after([point(4, 6)], sut.SweepOptions(target_qps=500, ttft=1000))
    assert 5 < max(Count(search, None, [replace(point(4, 5), rate=5)])._open_rates()) < 10


def test_a_rival_that_is_not_ruled_out_leaves_the_count_open():
    def tried(configuration, machines, **verdict):
        rate = SPARE * 1000 / machines
        return replace(point(4, rate), configuration=configuration, rate=rate, **verdict)

    def least(*points):
        sweep = answer([tried("a", 10), tried("a", 9, missed=["ttft"], refuted=True)], 1000)
        sweep.points += points
        sweep.curves.append(replace(sweep.curves[0], configuration="b"))
        return answer_of(sweep, dict.fromkeys("ab", sut.SweepOptions())).least_machines

    rival = [replace(point(4, 200), configuration="b"), tried("b", 5, missed=["ttft"], refuted=True)]
    assert least(*rival, tried("b", 9, missed=["ttft"])) == 6
    assert least(*rival, tried("b", 9, missed=["ttft"], refuted=True)) is None


@pytest.mark.parametrize(("late", "refuted"), [(slice(450, 650), False), (slice(0, None, 25), True)])
def test_one_burst_refutes_no_rate(late, refuted):
    answers = Slots(64, 0.002).answer(np.arange(5000) / 10, 0)
    answers[late, 2] = 2000
    found = Trial(10, {"ttft": 1000}, 3, 600, proving=True).point(answers)
    assert (found.missed, found.refuted) == (["ttft"], refuted)


def point(users, rate):
    return replace(made_point(users, 10 * rate), intervals={"tokens_per_second": (None, None)})


def test_without_limits_a_machine_counts_for_what_it_served_and_not_for_what_it_was_sent():
    overloaded = replace(point(4, 10), rate=12.5)
    assert priced(overloaded, sut.SweepOptions(target_qps=1000)).machines == 100
