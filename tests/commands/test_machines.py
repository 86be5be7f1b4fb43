"""The machines that `sut sweep` names, against servers whose true rate is known."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import sut
from sut.commands.sweep.machines import Search, machines_for
from sut.commands.sweep.recommendation import priced
from sut.commands.sweep.trial import Trial
from tests.commands.queues import Batches, Slots, true_rate
from tests.commands.test_sweep import point as made_point

SERVERS = {
    "one place": (Slots(1, 0.0002, spread=0.5), {"ttft": 100}),
    "a tight limit": (Slots(8, 0.002), {"ttft": 100}),
    "a loose limit, and stalls": (Slots(8, 0.002, stalls=0.02), {"ttft": 2000}),
    "long tails": (Slots(16, 0.004, spread=0.8), {"ttft": 500}),
    "a limit on TPOT": (Batches(64, 0.002, each=0.0002), {"ttft": 1000, "tpot": 8}),
    "a batch that hides overload": (Batches(256, 0.002, each=0.0002), {"ttft": 300}),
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


def machines_named(server, limits_ms, target_qps, seed):
    random, points = np.random.default_rng(seed), []
    options = sut.SweepOptions(target_qps=target_qps, **limits_ms)

    def prove(rate):
        seconds = options.trial_seconds(rate, search.answer_seconds)
        points.append(hold(server, Trial(rate, limits_ms, options.durations[0], seconds, True), random))
        return points[-1]

    # A short curve places the capacity only roughly.
    curve = [
        point(users, server.capacity * random.uniform(0.85, 1.1))
        for users in (server.places, 2 * server.places)
    ]
    (search := Search.after(curve, target_qps, options.proof_seconds)).run(prove)
    return min(machines_for(target_qps, each.rate) for each in points if each.proven)


@pytest.mark.slow
def test_the_machines_hold_the_limits_and_few_are_spare():
    cases = [(server, limits_ms, true_rate(server, limits_ms)) for server, limits_ms in SERVERS.values()]
    needs = np.random.default_rng(0).uniform(30, 300, 100)
    named = [
        machines_named(server, limits_ms, need * truth, seed)
        for (seed, need), (server, limits_ms, truth) in zip(enumerate(needs), itertools.cycle(cases))
    ]
    ratios = named / np.ceil(needs)
    assert (ratios >= 1).sum() >= 95
    assert (ratios <= 1.15).sum() >= 95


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
    assert Search.after(curve, 1000, 600, most_machines=8) is None
    assert Search.after(curve, 1000, 600, most_machines=0) is None
    assert machines_for(1000, Search.after(curve, 1000, 600, most_machines=11).least) == 11


def point(users, rate):
    return made_point(users, 10 * rate)


def test_without_limits_a_machine_counts_for_what_it_served_and_not_for_what_it_was_sent():
    overloaded = replace(point(4, 10), rate=12.5)
    assert priced(overloaded, sut.SweepOptions(target_qps=1000)).machines == 100
