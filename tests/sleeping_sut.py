"""Real LoadGen tests of a SUT that only sleeps, set up through a user.conf as any harness would."""

import itertools
import os
import sys
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlperf_loadgen as loadgen

# The limits are far beyond any delay of a busy machine.
USUAL = {"use_token_latencies": 1, "min_duration": 0, "ttft_latency": 20_000, "tpot_latency": 20_000}
TOKENS = array("i", [5, 6])


def run_test(
    out,
    scenario,
    lines=(),
    *,
    accuracy=False,
    rows=20,
    first=None,
    rest=None,
    tokens=2,
    workers=8,
    audit=None,
    **conf,
):
    """`first` and `rest` give the seconds until the n-th query's first token, and from then to its end."""
    out.mkdir(parents=True, exist_ok=True)
    usual = [f"*.*.{key} = {value}" for key, value in (USUAL | {"min_query_count": 1} | conf).items()]
    (out / "user.conf").write_text("\n".join([*usual, *lines]) + "\n")
    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario = getattr(loadgen.TestScenario, scenario)
    settings.mode = loadgen.TestMode.AccuracyOnly if accuracy else loadgen.TestMode.PerformanceOnly
    assert settings.FromConfig(str(out / "user.conf"), "model", scenario, 2) == 0
    if audit:
        (out / "audit.config").write_text("".join(f"*.*.{key} = {value}\n" for key, value in audit.items()))
    logs.enable_trace, logs.log_output.outdir = False, str(out)
    numbers, address = itertools.count(), TOKENS.buffer_info()[0]

    def answer(response_id, number):
        time.sleep(first(number) if first else 0)
        if scenario != "Offline" and settings.use_token_latencies:
            loadgen.FirstTokenComplete([loadgen.QuerySampleResponse(response_id, address, 4)])
        time.sleep(rest(number) if rest else 0)
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(response_id, address, 4 * tokens, tokens)])

    with ThreadPoolExecutor(workers) as pool:

        def issue(samples):
            for sample in samples:
                pool.submit(answer, sample.id, next(numbers))

        sut = loadgen.ConstructSUT(issue, lambda: None)
        qsl = loadgen.ConstructQSL(rows, rows, lambda _: None, lambda _: None)
        loadgen.StartTestWithLogSettings(sut, qsl, settings, logs, str(out / "audit.config") if audit else "")
    loadgen.DestroyQSL(qsl)
    loadgen.DestroySUT(sut)
    return out


def die(number):
    if number == 10:
        time.sleep(0.2)  # for LoadGen to log what came before
        os._exit(9)
    return 0


if __name__ == "__main__":
    run_test(Path(sys.argv[1]), "Offline", accuracy=sys.argv[2] == "accuracy", first=die, min_query_count=20)
