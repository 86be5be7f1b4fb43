"""How replicas scale, two real ones against one or many simulated against ideal."""

from __future__ import annotations

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from peers.contestants import checked_run

from sut import SUT, Inbox, Request, RunOptions, RunResult

SLOTS, STEP_SECONDS = 32, 0.02
SHORTEST, LONGEST = 32, 128


class SimulatedSUT(SUT):
    """A card that batches continuously, and stands still while its host takes requests and reports tokens.

    Being woken late costs it nothing: that comes of so many hosts sharing a few cores.
    """

    engine = "simulated"
    sorts_by_length = False

    def serve(self, inbox: Inbox) -> None:
        running: list[Request] = []
        eos = min(self.setup.rules.eos)
        due = woke = time.perf_counter()
        while running or inbox.wait():
            running += inbox.take(SLOTS - len(running))
            now = time.perf_counter()
            due += now - woke + STEP_SECONDS
            time.sleep(max(due - now, 0))
            woke = time.perf_counter()
            for request in running:
                length = SHORTEST + request.index % (LONGEST - SHORTEST + 1)
                request.add(eos if len(request.output) + 1 == length else eos + 1)
            running = [request for request in running if not request.done]


def measure(options: RunOptions) -> tuple[float, RunResult]:
    result = checked_run(options)
    assert result.tokens_per_second
    early = max((each["finished_early_s"] for each in result.backend.get("replicas", [])), default=0)
    print(
        f"{options.replicas or 'no'} replicas: {result.tokens_per_second:,.0f} tokens/s over "
        f"{result.samples:,} samples in {result.seconds:.1f} s; the first replica ended {early:.2f} s early",
        flush=True,
    )
    return result.tokens_per_second, result


def real(options: RunOptions, samples: int) -> None:
    """Two replicas answer each row twice. Both runs then last as long, as real Offline runs do."""
    options = replace(options, dtype="int8", threads=1, total_sample_count=samples)

    def passes(count: int) -> RunOptions:
        conf = Path(str(options.out), "passes.conf")
        conf.write_text(f"*.*.min_query_count = {count * samples}\n*.*.sample_concatenate_permutation = 1\n")
        return replace(options, user_conf=conf, min_duration=0, target_qps=1)

    one, alone = measure(replace(passes(1), ray_address=None))
    two, together = measure(replace(passes(2), replicas=2))
    if 2 * alone.output_tokens != together.output_tokens:
        raise SystemExit("The two runs gave different answers.")
    print(f"Two one-core replicas reach {two / one:.2f} times one core.")


def simulated(options: RunOptions, replicas: int, seconds: float) -> None:
    ideal = replicas * SLOTS / STEP_SECONDS
    rate = ideal / ((SHORTEST + LONGEST) / 2)
    device = f"{Path(__file__).stem}:{SimulatedSUT.__name__}"
    reached, _ = measure(
        replace(options, device=device, replicas=replicas, target_qps=rate, min_duration=seconds)
    )
    print(f"That is {reached / ideal:.1%} of the ideal {ideal:,.0f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["real", "simulated"])
    parser.add_argument("--samples", type=int, default=128, help="for real: each replica's")
    parser.add_argument("--replicas", type=int, default=64, help="for simulated")
    parser.add_argument("--seconds", type=float, default=40, help="for simulated")
    parser.add_argument("--ray-address")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options = RunOptions(out=Path(scratch), overwrite=True, ray_address=arguments.ray_address)
        if arguments.subject == "real":
            real(options, arguments.samples)
        else:
            simulated(options, arguments.replicas, arguments.seconds)


if __name__ == "__main__":
    main()
