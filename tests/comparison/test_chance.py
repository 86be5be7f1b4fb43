"""Simulated systems, in each kind of folder: chance gets no verdict, and a real difference gets one."""

import heapq
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from accuracy.stats import percentile
from sut import RunResult
from sut.commands.sweep.estimates import Answered, Mark, Window, point_of
from sut.comparison.any_harness import read_any
from sut.comparison.verdict import judge
from sut.records.generation import Answer, Iteration
from sut.records.samples import AnswerRecord, RequestRecord
from sut.records.storage import json_line
from sut.records.sweep import Curve, Sizing, Sweep
from sut.records.tune import Tuning

RUNS = 30  # of one system, and each is compared with the two before it
TOKENS = 21


def save(out, lines=None, **facts):
    out.mkdir(exist_ok=True)
    usual = {"status": "valid", "reasons": [], "scenario": "Offline", "mode": "performance", "started": ""}
    result = RunResult(benchmark="demo", device="cpu", out=str(out), **usual | facts)
    result.save()
    for name, records in (lines or {}).items():
        (out / f"{name}.jsonl").write_text("".join(map(json_line, records)))
    return result


def seconds(random, count, slowness, scatter=0.2):
    """The machine drifts a little between runs, and a slow spell lasts for several requests."""
    spells = np.repeat(random.normal(0, scatter / 2, count), 4)[:count]
    return 0.1 * slowness * np.exp(random.normal(0, 0.01) + spells + random.normal(0, scatter, count))


def served(random, scenario, slowness, count):
    """Through a queue. In Offline, four at a time and the longest first."""
    work, free = seconds(random, count, slowness), [0.0] * (4 if scenario == "Offline" else 1)
    work *= np.linspace(2, 0.5, count) if scenario == "Offline" else 1
    arrivals = random.exponential(1 / 6, count).cumsum() * (scenario == "Server")
    for arrival, took in zip(arrivals.tolist(), work.tolist(), strict=True):
        start = max(heapq.heappop(free), arrival)
        heapq.heappush(free, start + took)
        issued = start if scenario == "SingleStream" else arrival
        queue_ms = 1000 * (start - issued)
        yield RequestRecord(
            output_tokens=TOKENS,
            issued_s=issued,
            queue_ms=queue_ms,
            ttft_ms=queue_ms + 500 * took,
            tpot_ms=500 * took / (TOKENS - 1),
        )


def performance(scenario, count, out, random, slowness, foreign=False):
    requests = list(served(random, scenario, slowness, count))
    issued, ttft, tpot = np.array([(each.issued_s, each.ttft_ms, each.tpot_ms) for each in requests]).T
    times = {"ttft": ttft, "tpot": tpot, "latency": ttft + tpot * (TOKENS - 1)}
    rate = count / (issued + times["latency"] / 1000).max()
    if foreign:
        return summary(out, scenario, count, rate, times)
    latency_ms = {f"{name}_p{rank}": percentile(times[name], rank) for name in times for rank in (50, 90, 99)}
    shown = ("ttft_p50", "ttft_p99", "tpot_p50", "tpot_p99", "latency_p90") * (scenario != "Offline")
    save(
        out,
        {"requests": requests},
        scenario=scenario,
        samples=count,
        tokens_per_second=rate * TOKENS,
        samples_per_second=rate,
        latency_ms={name: latency_ms[name] for name in shown},
        settings={"target_qps": 6},
    )


def summary(out, scenario, count, rate, times):
    lines = [
        "MLPerf Results Summary",
        f"Scenario : {scenario}",
        "Mode : PerformanceOnly",
        "Result is : VALID",
    ]
    lines += [f"Samples per second : {rate}", f"Tokens per second : {rate * TOKENS}", "target_qps : 6"]
    for name, label in (("ttft", "First Token latency"), ("tpot", "Time per Output Token")):
        lines.append(f"Min {label} (ns) : {1e6 * times[name].min():.0f}")
        for rank in (50, 90, 95, 97, 99, 99.9):
            lines.append(
                f"{rank:.2f} percentile {label.lower()} (ns) : {1e6 * percentile(times[name], rank):.0f}"
            )
    lines += [f"min_query_count : {count}", "No errors encountered during test."]
    out.mkdir()
    (out / "mlperf_log_summary.txt").write_text("\n".join(lines))


def accuracy(graded, count, out, random, slowness, foreign=False):
    """Four metrics, each with its own rows."""
    ease = np.tile(np.linspace(0.3, 0.95, count), (4, 1)) / slowness
    scores = 100 * (random.beta(20 * ease, 20 * (1 - ease)) if graded else random.random(ease.shape) < ease)
    totals = {f"metric{number}": float(each.mean()) for number, each in enumerate(scores)}
    if foreign:
        out.mkdir()
        return (out / "accuracy.txt").write_text(str(totals | {"gen_num": scores.size}))
    answers = [
        AnswerRecord(row, f"metric{row // count}", float(score), str(score), None, None)
        for row, score in enumerate(scores.flat)
    ]
    # A bound at the system's mean makes half of its runs INVALID.
    missed = totals["metric0"] < (least := 100 * slowness * ease[0].mean())
    facts = {"status": "invalid" if missed else "valid", "bounds": {"metric0": {"minimum": least}}}
    save(out, {"answers": answers}, mode="accuracy", scores=totals, samples=scores.size, **facts)


def tune(out, random, slowness):
    """Each probe meets a capacity of its own."""
    low, high, probes = 2, 20, []
    for capacity in 1 / seconds(random, 6, slowness, 0.06):
        rate = (low * high) ** 0.5
        low, high = (rate, high) if rate < capacity else (low, rate)
        usual = dict.fromkeys(["tokens_per_second", "ttft_p99_ms", "tpot_p99_ms"]) | {
            "samples": 459,
            "seconds": 9,
        }
        outcome = {"passed": bool(rate < capacity), "abandoned": False, "confirmation": False}
        probes.append(usual | outcome | {"target_qps": rate})
    save(out, scenario="Server", samples=459, tokens_per_second=low * TOKENS, settings={"target_qps": low})
    Tuning(target_qps=low, probes=probes, out=str(out)).save()


def bench(count, out, random, slowness):
    prefill, per_token = (1000 * seconds(random, 4 * count, slowness, 0.15)[::4] for _ in range(2))
    iterations = list(map(Iteration, prefill, per_token, total := prefill + 2 * per_token))
    save(out, {"iterations": iterations}, mode="bench", tokens_per_second=3000 / total.mean())


def generate(count, batch, out, random, slowness):
    took = seconds(random, count // batch, slowness)
    answers = [Answer(row, 0, "", "", 1, TOKENS, each, 1) for row, each in enumerate(np.repeat(took, batch))]
    facts = {"mode": "generate", "seconds": took.sum(), "tokens_per_second": TOKENS * count / took.sum()}
    save(out, {"generations": answers}, **facts)


def sweep(rounds, out, random, slowness):
    """Two curves of three points. The users of a round are one batch, and so have one latency."""
    result, points = save(out, mode="sweep"), []
    for label, users in ((label, users) for label in "ab" for users in (1, 8, 32)):
        took = seconds(random, rounds, slowness)
        ends = np.cumsum([0, *took])
        answers = [Answered(0, each, 500 * each, 25 * each, 9, TOKENS) for each in np.repeat(took, users)]
        marks = [Mark(end, TOKENS * users * done, users * done) for done, end in enumerate(ends)]
        points.append(replace(point_of(users, Window(marks), answers, {}), configuration=label))
    curves = [Curve(label, result) for label in "ab"]
    Sweep(answer=Sizing(text=""), points=points, curves=curves, out=str(out)).save()


# How to write the folder, and how much slower or less often right a system must be to be found.
KINDS = {
    "Offline": (partial(performance, "Offline", 200), 1.25),
    "Offline, short": (partial(performance, "Offline", 8), 3),
    "Server": (partial(performance, "Server", 460), 1.3),
    "Server, short": (partial(performance, "Server", 40), 3),
    "SingleStream": (partial(performance, "SingleStream", 64), 1.5),
    "right or wrong": (partial(accuracy, False, 48), 2.5),
    "graded": (partial(accuracy, True, 24), 1.3),
    "tune": (tune, 1.6),
    "bench": (partial(bench, 10), 1.5),
    "bench, short": (partial(bench, 3), 6),
    "generate": (partial(generate, 64, 2), 1.6),
    "generate, one batch": (partial(generate, 8, 8), 5),
    "sweep": (partial(sweep, 40), 1.4),
    "sweep, short": (partial(sweep, 6), 4),
    "another's Offline": (partial(performance, "Offline", 200, foreign=True), 1.5),
    "another's Server": (partial(performance, "Server", 1000, foreign=True), 1.6),
    "another's scores": (partial(accuracy, False, 500, foreign=True), 1.25),
}


@pytest.mark.parametrize("kind", KINDS)
def test_chance_gets_no_verdict_and_a_real_difference_does(kind, tmp_path):
    (write, slowness), random = KINDS[kind], np.random.default_rng(0)
    runs = []
    for number in range(RUNS + 1):
        write(out := tmp_path / str(number), random, slowness if number == RUNS else 1)
        runs.append(read_any(out, str(number)))
    *same, slower = runs
    verdicts = [judge(same[at - back], same[at]).verdict for at in range(RUNS) for back in (1, 2)]
    assert np.isin(verdicts, ["better", "worse", "mixed"]).mean() <= 0.05
    assert np.mean([judge(old, slower).verdict == "worse" for old in same[:10]]) >= 0.8
    assert judge(slower, same[0]).verdict != "worse"
