"""How the CPU engine's prefill and decode scale with threads, on a shape with random weights."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from sut import InputError
from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, cpu
from sut.engine.models import read_config
from sut.engine.models.config import ModelConfig
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.weights.checkpoint import RandomWeights
from sut.model_files import ModelFiles
from sut.report.terminal import columns
from sut.system import host

SHOWN_SHARE = 0.01  # operations with less of a step's time are left out of the table


@dataclass(frozen=True)
class StepTiming:
    tokens_per_second: float
    operation_ms: dict[str, float]  # in one step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cores = parser.add_argument, host.default_threads()
    doubling = sorted({2**power for power in range(cores.bit_length())} | {cores})
    add("--model", default=str(Path(__file__).parent / "shapes/llama-3.2-1b.json"), help="a config.json")
    add("--dtype", default="int8", choices=["int8", "int4", "bfloat16", "float32"])
    add("--threads", type=int, nargs="+", default=doubling, help="default: 1, 2, 4, ... and all cores")
    add("--input-tokens", type=int, default=128)
    add("--prompts", type=int, default=4, help="in a step of prefill")
    add("--batch-size", type=int, default=16, help="the sequences that decode together")
    add("--repeats", type=int, default=5, help="the most timed steps of each kind")
    add("--seconds", type=float, default=600, help="steps are repeated less, to end in about this time")
    add("--out", type=Path, help="a JSON file for all the figures")
    arguments = parser.parse_args()
    counts = (arguments.input_tokens, arguments.prompts, arguments.batch_size, arguments.repeats)
    if min(*counts, *arguments.threads) < 1:
        parser.error("counts must be at least 1")
    return arguments


def measure(
    config: ModelConfig, threads: int, arguments: argparse.Namespace, seconds: float
) -> dict[str, StepTiming]:
    """`seconds` is for each kind of step, which is timed once however long that takes."""
    kernels = cpu.CpuKernels(arguments.dtype, threads)
    model = Model(config, RandomWeights(), kernels)  # anew, so that these threads place its memory
    length, prompts, batch = arguments.input_tokens, arguments.prompts, arguments.batch_size
    each, sequences, generator = length // kernels.page_tokens + 1, max(prompts, batch), random.Random(0)
    cache = cache_spec(config, [LayerGroup(each * sequences)], length + 1)
    step = kernels.build(partial(model.forward, eos=[]), cache, max(prompts * length, batch))

    def chunks(members: range, start: int, count: int) -> list[Chunk]:
        tables = (list(range(member * each, (member + 1) * each)) for member in members)
        return [
            Chunk(generator.choices(range(config.vocab), k=count), start, [own], 1, False) for own in tables
        ]

    def timing(work: list[Chunk]) -> StepTiming:
        laps: list[float] = []
        operations: Counter[str] = Counter()
        while not laps or (len(laps) < arguments.repeats and sum(laps) + laps[-1] < seconds):
            start = time.perf_counter()
            step(work)
            laps.append(time.perf_counter() - start)
            for name, took in step.timeline():
                operations[name] += took  # type: ignore[assignment]
        by_operation = {name: 1e3 * took / len(laps) for name, took in operations.most_common()}
        return StepTiming(sum(len(chunk.tokens) for chunk in work) / statistics.median(laps), by_operation)

    for first in range(0, sequences, prompts):  # gives every sequence its own keys, and warms up
        step(chunks(range(first, min(first + prompts, sequences)), 0, length))
    return {
        "prefill": timing(chunks(range(prompts), 0, length)),
        f"decode of {batch}": timing(chunks(range(batch), length, 1)),
        "decode of 1": timing(chunks(range(1), length, 1)),
    }


def table(kind: str, timings: dict[int, StepTiming]) -> str:
    """Efficiency is the speed of each thread, over what it is with the fewest."""
    fewest = min(timings)
    shown = {
        name: None
        for timing in timings.values()
        for name, ms in timing.operation_ms.items()
        if ms >= SHOWN_SHARE * sum(timing.operation_ms.values())
    }
    rows = [["threads", "tokens/s", "efficiency", *shown]]
    for threads, timing in sorted(timings.items()):
        efficiency = timing.tokens_per_second / threads / (timings[fewest].tokens_per_second / fewest)
        times = (f"{timing.operation_ms[name]:.2f}" for name in shown)
        rows.append([str(threads), f"{timing.tokens_per_second:,.1f}", f"{efficiency:.0%}", *times])
    return "\n".join([f"{kind}, with each operation's ms in a step:", *columns(rows)])


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # it only reads the weights, and its idle threads would spin
    try:
        if obstacle := cpu.missing():
            raise InputError(f"The native engine cannot run: {obstacle}.")
        config, isa = read_config(ModelFiles(arguments.model).settings), cpu.chosen_isa()
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    machine, counts = host.describe(), sorted(set(arguments.threads), reverse=True)
    print(
        f"{Path(arguments.model).name} in {arguments.dtype}, on {machine['processor']} with {isa}", flush=True
    )
    found: dict[str, dict[int, StepTiming]] = {}
    for threads in counts:  # the quickest first, in case time runs out
        print(f"Timing {threads} threads ...", file=sys.stderr, flush=True)
        # Three kinds of step share half of the time. The rest goes to loading and to filling the cache.
        for kind, timing in measure(config, threads, arguments, arguments.seconds / len(counts) / 6).items():
            found.setdefault(kind, {})[threads] = timing
        if arguments.out:
            figures = {
                kind: {count: asdict(each) for count, each in own.items()} for kind, own in found.items()
            }
            facts = {"host": machine, "isa": isa, "arguments": vars(arguments), "timings": figures}
            arguments.out.write_text(json.dumps(facts, indent=1, default=str))
    for kind, timings in found.items():
        print(table(kind, timings))
    return 0


if __name__ == "__main__":
    sys.exit(main())
