"""How near llm-sut comes to the machine's limits at real model sizes."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from peers.contestants import checked_run
from peers.limit import Peaks, decode_bytes, kv_values, prefill_operations, share_of

from sut import Inbox, Request, RunOptions, RunResult, StopRules
from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.formats import VALUE_BYTES
from sut.engine.models import read_config
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles
from sut.request import Decoding
from sut.system import host

SHAPES = Path(__file__).with_name("shapes")
PROMPT, OUTPUT = 870, 128
ROUNDS = 3
SAMPLED_BATCH, SAMPLED_STEPS = 64, 4


def one_at_a_time(options: RunOptions, config: str, dtype: str) -> tuple[float, float, RunResult]:
    """The median seconds to the first token and for each later one."""
    result = checked_run(replace(options, model=config, dtype=dtype, scenario="SingleStream"))
    requests = [json.loads(line) for line in Path(result.out, "requests.jsonl").read_text().splitlines()]
    ttft, tpot = (statistics.median(each[key] for each in requests) / 1000 for key in ("ttft_ms", "tpot_ms"))
    return ttft, tpot, result


def real_size(options: RunOptions, config: Path, dtype: str, prompt: int, output: int) -> None:
    peaks = Peaks(CpuKernels(dtype, host.default_threads()))
    peaks.probe()
    # In a larger batch the warm-up's samples run together, and theirs would be the peak of KV.
    ttft, tpot, result = one_at_a_time(replace(options, batch_size=1), str(config), dtype)
    peaks.probe()
    backend = result.backend
    shape, per_value = read_config(ModelFiles(str(config)).settings), VALUE_BYTES[backend["kv_dtype"]]
    computed = share_of(peaks.operations, prefill_operations(shape, prompt) / ttft, "G operations/s")
    read = (decode_bytes(shape, peaks.kernels) + kv_values(shape, prompt + output / 2) * per_value) / tpot
    least_kv = kv_values(shape, prompt + output) * per_value
    profile = sorted(backend["operation_seconds"].items(), key=lambda each: -each[1])
    print(
        f"{config.stem}, {shape.layers} layers, {dtype}, {prompt} tokens in and {output} out, one at a time\n"
        f"  prefill: {prompt / ttft:.0f} tokens/s, {computed}\n"
        f"  decode: {1 / tpot:.1f} tokens/s, {share_of(peaks.bandwidth, read, 'GB/s')}\n"
        f"  memory: {(result.peak_memory_bytes or 0) / 1e9:.2f} GB at its peak, of which weights "
        f"{backend['weight_bytes'] / 1e9:.2f} and KV {backend['kv_peak_bytes'] / 1e9:.2f}\n"
        f"  KV in {backend['kv_dtype']}: {backend['kv_peak_bytes'] / least_kv:.3f} times its bare values\n"
        f"  seconds: {', '.join(f'{name} {seconds:.1f}' for name, seconds in profile if seconds >= 0.05)}",
        flush=True,
    )


def precisions(options: RunOptions, dense: Path, prompt: int, scratch: Path, rounds: int) -> None:
    kernels = CpuKernels("int8", 1)
    forms = {"int8": (dense, "int8"), "int4": (dense, "int4")}
    if kernels.expands_sparse or kernels.gathers_sparse:
        sparse, structure = scratch / "sparse.json", "unstructured" if kernels.expands_sparse else "2:4"
        zeros = {"global_sparsity": 0.5, "sparsity_structure": structure}
        pruning = {"quant_method": "compressed-tensors", "sparsity_config": zeros}
        sparse.write_text(json.dumps(json.loads(dense.read_text()) | {"quantization_config": pruning}))
        forms[f"int8, 50% sparse, {structure}"] = sparse, "int8"
    else:
        print(f"Sparse weights are left out: the {kernels.isa} kernels run them dense on this processor.")
    laps: dict[str, list[tuple[float, float, int]]] = {name: [] for name in forms}
    for _ in range(rounds):
        for name, (config, dtype) in forms.items():
            ttft, tpot, result = one_at_a_time(options, str(config), dtype)
            laps[name].append((prompt / ttft, 1 / tpot, result.backend["weight_bytes"]))
            print(f"{name}: {1 / tpot:.1f} tokens/s", file=sys.stderr)
    medians = {name: np.median(each, axis=0) for name, each in laps.items()}
    for name, (prefill, decode, size) in medians.items():
        speeds = [speed for _, speed, _ in laps[name]]
        print(
            f"{name}: decode {decode:.1f} tokens/s ({decode / medians['int8'][1]:.2f}x, "
            f"range {min(speeds):.1f}-{max(speeds):.1f}), prefill "
            f"{prefill:.0f} tokens/s ({prefill / medians['int8'][0]:.2f}x), weights {size / 1e9:.2f} GB"
        )


def sampling(config: Path, dtype: str, rounds: int) -> None:
    """One model decodes a batch greedily and with top-p by turns. Random logits leave top-p many tokens."""
    files, rules = ModelFiles(str(config)), StopRules(SAMPLED_STEPS)
    ways = {"greedy": rules, "top-p": replace(rules, decoding=Decoding(temperature=1, top_p=0.9))}
    options = RunOptions(dtype=dtype, random_weights=True, batch_size=SAMPLED_BATCH)
    engine = build_engine(resolve_config(options, files, Cpu(), Traffic(ways["top-p"], np.array([1]))), files)
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):  # the first warms up
        for name, own in ways.items():
            start = time.perf_counter()
            engine.serve(Inbox.holding(Request(row, np.array([row]), own) for row in range(SAMPLED_BATCH)))
            speeds[name].append(SAMPLED_BATCH * SAMPLED_STEPS / (time.perf_counter() - start))
            print(f"{name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    greedy, drawn = (np.array(each[1:]) for each in speeds.values())
    print(
        f"A batch of {SAMPLED_BATCH}, a vocabulary of {files.vocab_size:,}: "
        f"greedy {np.median(greedy):.1f} tokens/s, "
        f"top-p {np.median(drawn):.1f}, and {np.median(drawn / greedy):.1%} round by round"
    )


def main() -> None:
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=shapes)
    parser.add_argument("--samples", type=int, default=3, help="the median counts")
    parser.add_argument("--precisions", action="store_true", help="time int4 and sparse int8 beside int8")
    parser.add_argument("--repeats", type=int, default=ROUNDS, help="rounds of --precisions or --sampling")
    parser.add_argument("--sampling", action="store_true", help="time top-p beside greedy decoding")
    parser.add_argument("--dtype", default="int8", choices=["float32", "bfloat16", "int8", "int4"])
    parser.add_argument("--kv-dtype", default="auto")
    parser.add_argument("--input-tokens", type=int, default=PROMPT)
    parser.add_argument("--output-tokens", type=int, default=OUTPUT)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=NUMBER",
        help="changes the shape, such as num_hidden_layers=4",
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        options = RunOptions(
            device="cpu", random_weights=True, out=Path(scratch, "run"), overwrite=True, timeout=3600
        )
        config, lengths = (
            Path(scratch, f"{arguments.subject}.json"),
            (arguments.input_tokens, arguments.output_tokens),
        )
        changes = {key: int(value) for key, _, value in (each.partition("=") for each in arguments.set)}
        config.write_text(json.dumps(json.loads((SHAPES / config.name).read_text()) | changes))
        options = replace(
            options,
            samples=arguments.samples,
            kv_dtype=arguments.kv_dtype,
            input_tokens=lengths[0],
            max_new_tokens=lengths[1],
        )
        if arguments.sampling:
            sampling(config, arguments.dtype, arguments.repeats)
        elif arguments.precisions:
            precisions(options, config, lengths[0], Path(scratch), arguments.repeats)
        else:
            real_size(options, config, arguments.dtype, *lengths)


if __name__ == "__main__":
    main()
