"""How near llm-sut comes to the machine's limits at real model sizes, and what the harness alone costs."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from peers.contestants import checked_run
from peers.limit import decode_kv_values, decode_weights, prefill_operations

from sut import RunOptions
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.models import read_config
from sut.model_files import ModelFiles

SHAPES = Path(__file__).with_name("shapes")
PROMPT, OUTPUT = 870, 128
ROUNDS = 3


def one_at_a_time(options: RunOptions, config: str, dtype: str) -> tuple[float, float, dict[str, Any]]:
    """The median seconds to the first token and for each later one, and what the backend says."""
    result = checked_run(
        replace(
            options,
            model=config,
            dtype=dtype,
            scenario="SingleStream",
            input_tokens=PROMPT,
            max_new_tokens=OUTPUT,
        )
    )
    requests = [json.loads(line) for line in Path(result.out, "requests.jsonl").read_text().splitlines()]
    ttft, tpot = (statistics.median(each[key] for each in requests) / 1000 for key in ("ttft_ms", "tpot_ms"))
    return ttft, tpot, result.backend


def real_size(options: RunOptions, shape_name: str) -> None:
    config = str(SHAPES / f"{shape_name}.json")
    ttft, tpot, backend = one_at_a_time(
        replace(options, device="peers.probes:MeasuredCpuSUT"), config, "int8"
    )
    shape = read_config(ModelFiles(config).settings)
    operations, peak_operations = prefill_operations(shape, PROMPT) / ttft, backend["peaks"]["operations"]
    read = (decode_weights(shape) + decode_kv_values(shape, PROMPT, OUTPUT) / (OUTPUT - 1)) / tpot
    bandwidth = backend["peaks"]["bandwidth"]
    print(
        f"{shape_name}, int8, {PROMPT} tokens in and {OUTPUT} out, one at a time\n"
        f"  prefill: {PROMPT / ttft:.0f} tokens/s, {operations / 1e9:.0f} of {peak_operations / 1e9:.0f} "
        f"G operations/s ({operations / peak_operations:.0%})\n"
        f"  decode: {1 / tpot:.1f} tokens/s, {read / 1e9:.1f} of {bandwidth / 1e9:.1f} "
        f"GB/s ({read / bandwidth:.0%})\n"
        f"  memory: {backend['peak_memory_bytes'] / 1e9:.2f} GB at its peak, of which weights "
        f"{backend['weight_bytes'] / 1e9:.2f} and KV {backend['kv_peak_bytes'] / 1e9:.2f}",
        flush=True,
    )


def precisions(options: RunOptions, shape_name: str, scratch: Path, rounds: int = ROUNDS) -> None:
    dense, kernels = SHAPES / f"{shape_name}.json", CpuKernels("int8", 1)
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
            ttft, tpot, backend = one_at_a_time(replace(options, device="cpu"), str(config), dtype)
            laps[name].append((PROMPT / ttft, 1 / tpot, backend["weight_bytes"]))
            print(f"{name}: {1 / tpot:.1f} tokens/s", file=sys.stderr)
    medians = {name: np.median(each, axis=0) for name, each in laps.items()}
    for name, (prefill, decode, size) in medians.items():
        speeds = [speed for _, speed, _ in laps[name]]
        print(
            f"{name}: decode {decode:.1f} tokens/s ({decode / medians['int8'][1]:.2f}x, "
            f"range {min(speeds):.1f}-{max(speeds):.1f}), prefill "
            f"{prefill:.0f} tokens/s ({prefill / medians['int8'][0]:.2f}x), weights {size / 1e9:.2f} GB"
        )


def harness(options: RunOptions) -> None:
    options = replace(
        options, model=str(SHAPES / "llama-3.2-1b.json"), device="peers.probes:InstantSUT", input_tokens=100
    )
    for tokens, samples in ((2, 24_576), (2, 245_760), (OUTPUT, 24_576), (OUTPUT, 245_760)):
        result = checked_run(replace(options, samples=samples, max_new_tokens=tokens))
        print(
            f"Offline, {samples:,} answers of {tokens} tokens: {result.samples_per_second:,.0f} "
            f"samples/s, {result.seconds:.2f} s, {(result.peak_memory_bytes or 0) / 1e6:,.0f} MB",
            flush=True,
        )
    result = checked_run(replace(options, scenario="Server", target_qps=500, min_duration=20))
    print(f"Server at 500 queries/s: p99 TTFT {result.latency_ms['ttft_p99']:.2f} ms")


def main() -> None:
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["harness", *shapes])
    parser.add_argument("--samples", type=int, default=3, help="for a model's shape; the median counts")
    parser.add_argument("--precisions", action="store_true", help="time int4 and sparse int8 beside int8")
    parser.add_argument("--repeats", type=int, default=ROUNDS, help="rounds of --precisions")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        options = RunOptions(random_weights=True, out=Path(scratch), overwrite=True)
        if arguments.subject == "harness":
            harness(options)
        elif arguments.precisions:
            options = replace(options, samples=arguments.samples)
            precisions(options, arguments.subject, Path(scratch), arguments.repeats)
        else:
            real_size(replace(options, samples=arguments.samples), arguments.subject)


if __name__ == "__main__":
    main()
