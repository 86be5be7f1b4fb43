"""Two runs' figures, how far each change may lie from the true one, and what it then shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from accuracy import stats
from accuracy.graders import ROUGE_METRICS
from accuracy.scheme import COUNTS
from sut.comparison.load import Requests, Run
from sut.comparison.outcome import Difference, Kind
from sut.comparison.work import answer_length, both_tuned, scored_answers

LABELS = {
    "tokens_per_second": "Tokens/s",
    "samples_per_second": "Samples/s",
    "ttft_p50": "TTFT median",
    "ttft_p90": "TTFT p90",
    "ttft_p99": "TTFT p99",
    "tpot_p50": "TPOT median",
    "tpot_p90": "TPOT p90",
    "tpot_p99": "TPOT p99",
    "latency_p90": "Latency p90",
    "prefill_p50": "Prefill median",
    "per_token_p50": "Per-token median",
}
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 10
# Where the repeats are too few or not stored: how much whole runs, and rounds, are taken to scatter.
_RUN_SCATTER, _ROUND_SCATTER = 0.06, 0.25
_SAMPLES_IN_A_ROUND = 10  # where that is unknown
_MEDIANS_ERROR = math.sqrt(math.pi / 2)  # over the mean's
_CAUTION = 5  # divides the doubt, since a slow spell or a queue can outlast a block
_ROUNDING = 1e-9
_TUNING_STEP = 1.052


@dataclass(frozen=True)
class Figure:
    """A rate or a time, with the evidence for it."""

    value: float
    interval: stats.Interval | None = None  # 95%
    rounds: float | None = None  # of requests in flight together. None if the interval allows for them
    samples: np.ndarray | None = None  # in the order of time
    statistic: Callable[[np.ndarray], float] | None = None  # of the samples

    def reach(self, end: int) -> float:
        """From the figure to the lower (0) or upper (1) end of its interval, as a logarithm."""
        bound = self.interval[end] if self.interval else self.value
        return abs(math.log(bound / self.value)) if bound and bound > 0 else math.inf

    def by_block(self, blocks: int) -> np.ndarray:
        assert self.samples is not None and self.statistic
        return stats.by_block(self.samples, blocks, self.statistic)


def differences(where: str, old: Run, new: Run) -> Iterator[tuple[Difference, Callable[[float], None]]]:
    """Each figure that both have, and a function that gives it its interval at a doubt."""
    before, after = _figures(old), _figures(new)
    lengths = answer_length(old), answer_length(new)
    stretch = math.log(lengths[1] / lengths[0]) if lengths[0] and lengths[1] else 0
    for name, label in LABELS.items():
        if name in before and name in after:
            kind: Kind = "throughput" if name.endswith("per_second") else "latency"
            each = Difference.of(name, label, kind, before[name].value, after[name].value, where)
            by_length = stretch if name in ("tokens_per_second", "latency_p90") else 0
            pair = (_tuned(old), _tuned(new)) if kind == "throughput" and both_tuned(old, new) else None
            yield each, partial(_bound_change, each, *(pair or (before[name], after[name])), by_length)
    for name, score in scores_of(old).items():
        if (later := scores_of(new).get(name)) is not None:
            each = Difference.of(name, name, "count" if name in COUNTS else "score", score, later, where)
            yield each, partial(_bound_score, each, _rows_of_a_metric(old), _rows_of_a_metric(new))


def scores_of(run: Run) -> dict[str, float]:
    """An older result may hold NaN, which would pass any tolerance."""
    return {name: score for name, score in (run.result.scores or {}).items() if math.isfinite(score)}


def _bound_change(each: Difference, old: Figure, new: Figure, by_length: float, doubt: float) -> None:
    """`by_length` is as much of the change as longer or shorter answers could explain."""
    doubt /= _CAUTION
    normal, rounds = stats.student_t(math.inf, doubt), [one.rounds for one in (old, new) if one.rounds]
    if old.samples is not None and new.samples is not None and min(rounds) >= _FEWEST_BLOCKS:
        # Requests that meet in a batch or a queue share their luck, so whole blocks are the repeats.
        # Pairing the blocks takes out what both runs share, such as long prompts that come first.
        blocks = int(min(*rounds, _MOST_BLOCKS, len(old.samples), len(new.samples)))
        least = stats.block_margin(new.by_block(blocks) - old.by_block(blocks), doubt)
    else:
        error = math.sqrt(sum(_RUN_SCATTER**2 + _ROUND_SCATTER**2 / count for count in rounds))
        least = stats.student_t(math.inf, _CAUTION * doubt) * error
    scale = normal / stats.student_t(math.inf)
    down, up = (max(least, scale * math.hypot(new.reach(end), old.reach(1 - end))) for end in (0, 1))
    down, up = down + max(by_length, 0) + _ROUNDING, up - min(by_length, 0) + _ROUNDING
    each.low = each.new * math.exp(-down) - each.old if down < 100 else None
    each.high = each.new * math.exp(up) - each.old if up < 100 else None


def _bound_score(each: Difference, old_rows: float, new_rows: float, doubt: float) -> None:
    """Without answers to pair. No score from 0 to 100 scatters more than a right-or-wrong one."""
    if each.kind == "count" or not (old_rows and new_rows) or max(each.old, each.new) > 100:
        return
    old, new = (
        [abs(100 * end - score) for end in stats.share_interval(rows * score / 100, rows, doubt)]
        for score, rows in ((each.old, old_rows), (each.new, new_rows))
    )
    each.low = each.new - each.old - math.hypot(new[0], old[1])
    each.high = each.new - each.old + math.hypot(new[1], old[0])


def _rows_of_a_metric(run: Run) -> float:
    """A benchmark of several graders shares its rows among them."""
    graders = {"rouge" if name in ROUGE_METRICS else name for name in scores_of(run) if name not in COUNTS}
    return scored_answers(run) / max(len(graders), 1)


def _figures(run: Run) -> dict[str, Figure]:
    result, rounds = run.result, max(run.result.samples / _SAMPLES_IN_A_ROUND, 1)
    if run.points:
        (point,) = run.points
        streamed = ["tpot_p90_ms"] if point.tokens_per_second_per_user else []
        return {
            name.removesuffix("_ms"): Figure(value, point.intervals.get(name, (None, None)))
            for name in ("tokens_per_second", "ttft_p90_ms", *streamed)
            if (value := getattr(point, name))
        }
    if result.mode == "bench":
        return _of_bench(run)
    if run.tuning and not run.tuning.target_qps:  # its last run was at a rate that it could not hold
        return {}
    stated = {"tokens_per_second": result.tokens_per_second, "samples_per_second": result.samples_per_second}
    found = {}
    for name, value in (stated | result.latency_ms).items():
        if not (value and 0 < value < math.inf and name in LABELS):
            continue
        if name in stated:
            found[name] = _of_rate(run, value, name == "tokens_per_second") or Figure(value, None, rounds)
        else:
            latency, percent = name.split("_p")
            found[name] = _of_latency(run, value, latency, int(percent), rounds)
    return found


def _rounds(requests: Requests) -> float:
    """How many times the backend's requests were replaced by others."""
    waits = requests.finished - requests.taken
    return min(len(waits), max(requests.finished.max() / max(waits.mean(), 1e-9), 1))


def _of_rate(run: Run, value: float, in_tokens: bool) -> Figure | None:
    if requests := run.requests:
        order, rounds = requests.finished.argsort(kind="stable"), _rounds(requests)
        tokens, seconds = requests.tokens[order], np.diff(requests.finished[order], prepend=0)
    elif run.generations:
        tokens, seconds = np.array([(each.output_tokens, each.seconds) for each in run.generations]).T
        rounds = min(len(tokens), max((run.result.seconds or 0) / max(seconds.mean(), 1e-9), 1))
    else:
        return None
    samples = np.column_stack([tokens if in_tokens else np.ones(len(tokens)), seconds])
    return Figure(value, None, rounds, samples, lambda kept: kept[:, 0].sum() / max(kept[:, 1].sum(), 1e-9))


def _of_latency(run: Run, value: float, latency: str, percent: int, rounds: float) -> Figure:
    if run.requests and len(samples := getattr(run.requests, f"{latency}_ms")) >= _FEWEST_BLOCKS:
        # LoadGen's clock starts a little before ours, so the interval moves with the figure.
        shift = value - stats.percentile(samples, percent)
        low, high = (
            None if end is None else end + shift for end in stats.percentile_interval(samples, percent)
        )
        statistic = partial(stats.percentile, percent=percent)
        return Figure(value, (low, high), _rounds(run.requests), samples + max(shift, 0), statistic)
    if logged := run.percentiles.get(latency):
        samples = np.interp(np.linspace(0, 100, int(min(rounds, 10**6))), list(logged), list(logged.values()))
        return Figure(value, stats.percentile_interval(samples, percent), rounds)
    return Figure(value, (None, None))


def _of_bench(run: Run) -> dict[str, Figure]:
    count = len(run.iterations) or run.result.options.get("iterations", 1)

    def timed(value: float, scatter: float) -> Figure:
        if count < 2:
            return Figure(value, None, 1)
        reach = math.exp(min(stats.student_t(count - 1) * scatter / math.sqrt(count), 100))
        return Figure(value, (value / reach, value * reach))

    found = {
        f"{phase}_p50": timed(spread.median, _MEDIANS_ERROR * spread.deviation / spread.mean)
        for phase, spread in run.times.items()
        if spread and spread.median
    }
    if rate := run.result.tokens_per_second:
        totals = np.array([each.total_ms for each in run.iterations])
        known = len(totals) > 1
        found["tokens_per_second"] = (
            timed(rate, totals.std(ddof=1) / totals.mean()) if known else Figure(rate, None, count)
        )
    return found


def _tuned(run: Run) -> Figure:
    """The highest rate lies anywhere among those at which probes both passed and failed."""
    assert run.tuning and run.tuning.target_qps
    rate = run.tuning.target_qps
    passed, failed = (
        [rate, *(probe["target_qps"] for probe in run.tuning.probes if probe["passed"] is outcome)]
        for outcome in (True, False)
    )
    rounds = max(run.result.samples / _SAMPLES_IN_A_ROUND, 1)
    return Figure(rate, (min(failed), _TUNING_STEP * max(passed)), rounds)
