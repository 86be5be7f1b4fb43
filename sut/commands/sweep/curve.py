"""The jobs of `sut sweep` in the supervised process: one configuration, under each load in turn."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import cast

from qsl.wording import counted
from sut.commands.configurations import unlike
from sut.commands.sweep.arrivals import ArrivalMeter
from sut.commands.sweep.choice import SMALL_GAIN, best_point, gain
from sut.commands.sweep.count import Count
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF, TOLERANCE
from sut.commands.sweep.machines import Search, least_machines, machines_for, proven_machines
from sut.commands.sweep.point import PointMeter
from sut.commands.sweep.trial import Trial
from sut.harness.fingerprint import backend_changes
from sut.harness.loads.traffic import Traffic
from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.options.sweep import SweepOptions
from sut.records.folder import Folder
from sut.records.result import POINTS_FILE, RunResult
from sut.records.storage import json_line, read_json_lines, write_whole
from sut.records.sweep import Point
from sut.system.failure import RunFailure
from sut.wording import duration, figure, in_full, rounded
from sut.workloads.prompts import Chats

HIGHEST_CHOSEN = 4096
MOST_UNDECIDED = 2  # points that may use up the time for a proof
HALVINGS = 3  # of the gap between the last concurrency within the limits and the next
CLOSE_CALL = 5  # times the usual time of a count
PLENTY = 1.4  # times the service's rate. Beyond it, a point tells nothing of how many machines it needs
WHOLE_ANSWERS = "The backend gives each answer in one piece, so its TTFT is the whole answer's time."


class _Curve:
    def __init__(self, session: Session) -> None:
        self.session, self.options = session, cast(SweepOptions, session.options)
        self._file = Path(session.result.out, POINTS_FILE)
        claim = session.reporter.claim
        self.earlier = list(read_json_lines(self._file, Point)) if claim.resumes else []
        self.points: list[Point] = []
        session.record_code()
        for part in claim.whole.kept_parts if claim.whole else ():
            if changes := backend_changes(RunResult.load(claim.path.parent / part), session.result):
                raise unlike(Folder(claim.path.parent), part, changes)
        session.claim_folder()
        if self.earlier:
            session.reporter.inform(f"Going on from {counted(len(self.earlier), 'point')} of an earlier run.")
        if shared := self.options.shared_prefix:
            session.result.traffic = f"{shared:,} shared and {session.result.traffic}"
        turns = fmean(map(len, session.workload.turns)) if isinstance(session.workload, Chats) else 1
        self._turns = turns if turns > 1 else None
        if self._turns and (target := self.options.target_qps):
            session.reporter.notice(
                f"--target-qps counts turns, so {in_full(target)} is {figure(target / turns)} new chats "
                f"a second. For {in_full(target)} of those, give --target-qps "
                f"{rounded(target * turns, 4):.10g}."
            )
        self._evenly, self._at_random = (
            Traffic(session.dispatcher, self.options, each) for each in (False, True)
        )
        self._start = time.perf_counter()

    def hold_users(self, count: int, proving: bool = False) -> Point:
        self.session.reporter.enter(
            Phase.RUNNING, f"{'Proving' if proving else 'Holding'} concurrency {count:,}"
        )
        return self._hold(PointMeter(self.session, self._evenly, count, self.options, proving))

    def hold_rate(self, rate: float, proof_seconds: float = 0) -> Point:
        least, most = self.options.durations
        return self.hold_trial(
            Trial(rate, self.options.limits_ms, least, proof_seconds or most, bool(proof_seconds))
        )

    def hold_trial(self, trial: Trial) -> Point:
        rate, patience = figure(trial.rate), max(self.options.durations[1], 1)
        if trial.proving:
            span = " to ".join(duration(trial.looks[end] / trial.rate) for end in (0, -1))
            self.session.reporter.inform(f"A proof at {rate} requests/s takes {span}.")
        self.session.reporter.enter(Phase.RUNNING, f"{rate} requests/s at random", trial.looks[-1])
        meter = ArrivalMeter(self.session.dispatcher, self._at_random, trial, patience)
        # The few seconds of a --rate may meet none of a server's pauses, so nobody must buy by them.
        return self._hold(meter, may_prove=trial.proving or not self.options.counts_machines)

    def _hold(self, meter: PointMeter | ArrivalMeter, may_prove: bool = True) -> Point:
        point, result = replace(meter.hold(), mean_turns=self._turns), self.session.result
        if not may_prove:
            point = replace(
                point, unproven=[name for name in self.options.limits_ms if name not in point.missed]
            )
        self.points[:] = [*(each for each in self.points if each.load != point.load), point]
        latest = {each.load: each for each in (*self.earlier, *self.points)}
        write_whole(self._file, "".join(map(json_line, latest.values())))  # a stop or a failure loses none
        self.session.reporter.inform(
            f"{point.load.capitalize()}: {figure(point.tokens_per_second)} tokens/s, with a median TTFT of "
            f"{figure(point.ttft_p50_ms)} ms, in {counted(point.requests, 'request')}"
            + "".join(f", {doubt}" for doubt in point.doubts)
            + "."
        )
        for answer in meter.answers:
            result.add_sample(answer.input_tokens, answer.output_tokens)
        return point

    def recalls(self, users: int = 0, rate: float = 0) -> bool:
        """Takes over the earlier run's point under this load, if it has one."""
        found = [
            each for each in self.earlier if (each.rate == rate if each.rate else each.concurrency == users)
        ]
        self.points += found
        return bool(found)

    def conclude(self) -> None:
        session, result, reporter = self.session, self.session.result, self.session.reporter
        if not all(point.tokens_per_second_per_user for point in self.points):
            reporter.notice(WHOLE_ANSWERS)
        if self._evenly.outgrown or self._at_random.outgrown:
            reporter.notice("Some conversations ended early, when they had outgrown the model's context.")
        try:
            session.conclude_trial(time.perf_counter() - self._start)
        except RunFailure:  # the backend declares that it broke a rule, as it did in every point
            self._file.unlink(missing_ok=True)
            raise
        result.tokens_per_second = result.samples_per_second = None  # a mean over all the loads says nothing
        room = result.backend.get("batch_size")
        if (
            self.options.device == "endpoint"
            and room
            and any(each.concurrency > room for each in self.points)
        ):
            reporter.notice(
                f"The servers got at most {room:,} requests at once, by their slots or by --batch-size. "
                "The others waited here, which counts in their TTFT."
            )


def measure_curve(session: Session) -> None:
    curve = _Curve(session)
    options, points = curve.options, curve.points
    is_given = options.concurrency or options.rate
    for count in options.concurrency if is_given else chosen_concurrencies(points, options):
        if not curve.recalls(users=count):
            curve.hold_users(count)
    for rate in options.rate:
        if not curve.recalls(rate=rate):
            curve.hold_rate(rate)
    for best in () if options.counts_machines else points_to_prove(points, options.proof_seconds):
        if best.rate:
            seconds = min(options.trial_seconds(best.rate, best.answer_seconds), options.proof_seconds)
            curve.hold_rate(best.rate, seconds)
        else:
            most = duration(options.proof_seconds)
            session.reporter.inform(f"Measuring on at {best.load}, for up to {most}.")
            curve.hold_users(best.concurrency, proving=True)
    curve.conclude()


def search_rate(search: Search, session: Session) -> None:
    curve, target = _Curve(session), search.target_qps
    curve.points += curve.earlier

    def hold(rate: float, seconds: float) -> Point:
        if (proven := proven_machines(curve.points, target)) < math.inf:
            least = least_machines([*search.curve, *curve.points], target)
            span = f"{least:,} to " * (least < proven) + counted(int(proven), "machine")
            session.reporter.inform(f"So far: {span}. Ctrl-C ends with what is known.")
        session.reporter.inform(f"Trying {counted(machines_for(target, rate), 'machine')}.")
        return curve.hold_trial(search.trial(rate, seconds))

    most = curve.options.counting_seconds
    usual, close = (duration(min(rounded(n * search.usual_seconds, 2), most)) for n in (1, CLOSE_CALL))
    session.reporter.inform(
        f"Counting should take about {usual}, or {close} if it is a close call, and at most {duration(most)}."
    )
    Count(search, hold, curve.earlier).run()
    curve.conclude()


def chosen_concurrencies(points: list[Point], options: SweepOptions) -> Iterator[int]:
    """Doubles, and then closes in on the limits. The caller adds each one's point to `points`.

    To count machines, the curve only shows where random arrivals should begin, and so has fewer points.
    """
    yield 1
    while _worth_doubling(points, options):
        users = points[-1].concurrency
        yield users * (4 if options.counts_machines and users < 16 and not points[-1].missed else 2)
    for _ in range(1 if options.counts_machines else HALVINGS):
        ordered = sorted(points, key=lambda point: point.concurrency)
        last = max((place for place, point in enumerate(ordered) if not point.missed), default=None)
        if last is None or last == len(ordered) - 1:
            return
        within, beyond = ordered[last : last + 2]
        if beyond.concurrency == within.concurrency + 1 or gain(within, beyond) < TOLERANCE:
            return
        yield (within.concurrency + beyond.concurrency) // 2


def points_to_prove(points: list[Point], seconds: float) -> Iterator[Point]:
    """The best, until one is proven. The caller replaces each in `points`."""
    tried: set[str] = set()
    while best := best_point([each for each in points if each.proven or each.load not in tried]):
        undecided = sum(each.load in tried and not each.missed for each in points)
        needed = FEWEST_FOR_A_PROOF / best.requests_per_second if best.unproven else 0
        if (
            best.proven
            or best.lacks_tpot
            or max(needed, best.seconds) >= seconds
            or undecided == MOST_UNDECIDED
        ):
            return
        tried.add(best.load)
        yield best


def _worth_doubling(points: list[Point], options: SweepOptions) -> bool:
    if len(points) < 2:
        return True
    before, last = points[-2:]
    if last.concurrency >= HIGHEST_CHOSEN or (before.missed and last.missed):  # one miss may be a hiccup
        return False
    is_long = 2 * last.answer_seconds > options.durations[1] / 2
    is_enough = last.missed or last.requests_per_second >= PLENTY * (options.target_qps or 0)
    if is_long and options.counts_machines and is_enough:
        return False
    return gain(before, last) >= (SMALL_GAIN if is_long else TOLERANCE)
