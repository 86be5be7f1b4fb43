"""Runs the same tokens through llm-sut and its peers, interleaved. docs/performance.md has the method."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import platformdirs
from peers import contestants
from peers.contestants import Contestant, Lap, Task
from peers.limit import BEATEN, Peaks, best_tokens_per_second, unbeaten

from sut import InputError, RunOptions
from sut.commands.fidelity import compare
from sut.engine.build import build_engine
from sut.engine.config import EngineConfig
from sut.engine.devices.cpu import Cpu
from sut.engine.kernels.cpu import CpuKernels, chosen_isa
from sut.engine.models import read_config
from sut.model_files import ModelFiles
from sut.system import host
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import Workload, load_workload

OURS = {"llm-sut-int8": "int8", "llm-sut-int7": "int7", "llm-sut-bf16": "bfloat16"}
# These take part only if --only names them.
VARIANTS: dict[str, dict[str, Any]] = {
    "llm-sut-int4": {"dtype": "int4"},
    "llm-sut-float32": {"dtype": "float32"},
    "llm-sut-int8-ngram": {"dtype": "int8", "draft": "ngram"},
}
TRANSFORMERS = {"transformers-bf16": "bfloat16", "transformers-float32": "float32"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--benchmark", default="demo")
    add("--model")
    add("--dataset", type=Path)
    add("--scenario", default="Offline", choices=["Offline", "SingleStream"])
    add("--samples", type=int, help="default: 128 in Offline, 16 in SingleStream")
    add("--threads", type=int, default=host.default_threads())
    add("--repeats", type=int, default=3)
    add("--agreement-rows", type=int, default=24)
    add("--original", metavar="MODEL", help="what a compressed --model was made from, to agree with")
    add("--only", metavar="NAME,...", help="a part of the contestants")
    add(
        "--openvino",
        type=Path,
        metavar="PYTHON",
        help="of an environment with openvino-genai and optimum-intel",
    )
    add("--pace", type=Path, metavar="PYTHON", help="of an environment with amd-pace")
    add("--llama-cpp", metavar="URL", help="a llama.cpp server that holds the same model")
    add("--draft", default="", metavar="MODEL", help="llm-sut in int8 and OpenVINO also run with this draft")
    add("--llama-cpp-draft", metavar="URL", help="a llama.cpp server that holds the model and that draft")
    add("--ik-llama-cpp", metavar="URL", help="the same of ik_llama.cpp")
    add("--avx2", action="store_true", help="hold llm-sut, OpenVINO and transformers to AVX2")
    add(
        "--server", type=float, metavar="SHARE", help="then run Server in int8 at this share of our samples/s"
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.agreement_rows) < 1:
        parser.error("--repeats and --agreement-rows must be at least 1")
    return arguments


def line_up(arguments: argparse.Namespace) -> dict[str, Contestant]:
    field: dict[str, partial[Lap]] = {}
    for engine, names in (("native", OURS), ("transformers", TRANSFORMERS)):
        for name, dtype in names.items():
            field[name] = partial(contestants.through_loadgen, engine=engine, dtype=dtype)
    exports = platformdirs.user_cache_path("llm-sut") / "openvino"
    if arguments.draft:
        field["llm-sut-int8-draft"] = partial(field["llm-sut-int8"], draft=arguments.draft)
    for name in contestants.OPENVINO_SETTINGS if arguments.openvino else ():
        field[name] = partial(contestants.openvino, arguments.openvino, exports, name, False)
        if arguments.scenario == "SingleStream":
            field[f"{name}-stateful"] = partial(contestants.openvino, arguments.openvino, exports, name, True)
        if arguments.draft:  # which its stateful pipeline refuses
            field[f"{name}-draft"] = partial(field[name], draft=arguments.draft)
    if arguments.pace:
        field["pace-bf16"] = partial(contestants.pace, arguments.pace)
    for name in ("llama.cpp", "llama.cpp-draft", "ik_llama.cpp"):
        if url := getattr(arguments, name.replace(".", "_").replace("-", "_")):
            field[name] = partial(contestants.llama_cpp, url)
    chosen = arguments.only.split(",") if arguments.only else list(field)
    for name, flags in VARIANTS.items():
        field[name] = partial(contestants.through_loadgen, engine="native", **flags)
    if unknown := [name for name in chosen if name not in field]:
        raise InputError(f"--only names {unknown[0]}, but the contestants are {', '.join(field)}.")
    if arguments.server and ("llm-sut-int8" not in chosen or arguments.scenario != "Offline"):
        raise InputError("--server needs the Offline result of llm-sut-int8.")
    return {name: field[name] for name in chosen}


def race(field: dict[str, Contestant], task: Task, repeats: int) -> tuple[dict[str, list[Lap]], list[str]]:
    """The finished laps, and the failures. One lost lap must not cost the others, which take minutes."""
    laps: dict[str, list[Lap]] = {}
    failures = []
    for repeat, (name, contestant) in product(range(1, repeats + 1), field.items()):
        print(f"Round {repeat} of {repeats}: {name} ... ", end="", file=sys.stderr, flush=True)
        try:
            lap = contestant(task)
        except contestants.FAILURES as error:
            failures.append(f"{name} failed in round {repeat}: {error}")
            print(error, file=sys.stderr)
        else:
            laps.setdefault(name, []).append(lap)
            print(f"{rounded(lap.tokens_per_second)} tokens/s", file=sys.stderr)
    return laps, failures


def rounded(speed: float) -> str:
    return f"{speed:.0f}" if speed >= 100 else f"{speed:.3g}"


def summarise(
    laps: dict[str, list[Lap]], task: Task, workload: Workload, rows: int, original: str | None
) -> dict[str, dict[str, Any]]:
    summary: dict[str, dict[str, Any]] = {}
    for name, runs in laps.items():
        summary[name] = {
            "tokens_per_second": statistics.median(lap.tokens_per_second for lap in runs),
            "runs": [lap.tokens_per_second for lap in runs],
            "samples_per_second": statistics.median(lap.samples_per_second for lap in runs),
            "peak_memory_bytes": max(lap.peak_memory or 0 for lap in runs) or None,
        }
    print("Checking agreement with float32 ...", file=sys.stderr)
    config = EngineConfig(device=Cpu(task.options.threads), dtype="float32", batch_size=1)
    oracle = build_engine(config, ModelFiles(original) if original else workload.model)
    for name, runs in laps.items():
        pairs = zip(task.prompts[:rows], runs[0].outputs, strict=False)
        sums = [compare(oracle.predict(prompt, answer, task.rules), answer) for prompt, answer in pairs]
        summary[name]["agreement"] = sum(row.agreed for row in sums) / sum(row.tokens for row in sums)
    return summary


def limit_of(peaks: Peaks, runs: list[Lap], task: Task, workload: Workload) -> dict[str, Any]:
    lengths = [(len(a), len(b)) for a, b in zip(task.prompts, runs[0].outputs, strict=True)]
    shape = read_config(workload.model.settings)
    limit = best_tokens_per_second(shape, peaks, lengths, task.one_at_a_time)
    return {
        "limit": unbeaten(limit, max(lap.tokens_per_second for lap in runs)),
        "peaks": {"operations": peaks.operations, "bandwidth": peaks.bandwidth},
    }


def serve(task: Task, rate: float) -> dict[str, Any]:
    print(f"Server at {rate:.2f} queries/s ...", file=sys.stderr)
    options = replace(task.options, scenario="Server", dtype="int8", engine="native", target_qps=rate)
    result = contestants.checked_run(replace(options, samples=None, total_sample_count=len(task.prompts)))
    return {"target_qps": rate, "status": result.status, "samples": result.samples} | result.latency_ms


def print_report(report: dict[str, Any]) -> None:
    results = report["results"]
    fastest = max(result["tokens_per_second"] for result in results.values())
    print(f"{report['model']}, {report['samples']} samples, {report['scenario']}")
    print(f"{report['hardware']['processor']}, {report['threads']} threads, {report['isa']}\n")
    print(
        "| Engine | Tokens/s | Range | The fastest is | Agreement | Peak memory |\n|---|---|---|---|---|---|"
    )
    for name, result in results.items():
        speed, runs, memory = result["tokens_per_second"], result["runs"], result["peak_memory_bytes"]
        cells = [rounded(speed), f"{rounded(min(runs))}-{rounded(max(runs))}", f"{fastest / speed:.2f}x"]
        cells += [f"{result['agreement']:.1%}", f"{memory / 1e9:.2f} GB" if memory else ""]
        print(f"| {name} | {' | '.join(cells)} |")
    print("", *report["failures"], sep="\n")
    for name in OURS.keys() & results.keys():
        limit, peaks = results[name]["limit"], results[name]["peaks"]
        source = f"{peaks['operations'] / 1e9:.0f} G operations/s and {peaks['bandwidth'] / 1e9:.0f} GB/s"
        print(
            f"The limit for {name}:", f"{rounded(limit)} tokens/s, from {source}." if limit else f"{BEATEN}."
        )
    if server := report.get("server"):
        print(
            f"Server at {server['target_qps']:.2f} queries/s: {server['status'].upper()}, "
            f"p99 TTFT {server['ttft_p99']:.0f} ms, p99 TPOT {server['tpot_p99']:.0f} ms."
        )


def main() -> int:
    arguments = parse_arguments()
    if arguments.avx2:
        os.environ |= {"SUT_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    field = line_up(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        options = RunOptions(
            **{
                name: getattr(arguments, name)
                for name in ("benchmark", "model", "dataset", "scenario", "threads")
            },
            samples=arguments.samples or (128 if arguments.scenario == "Offline" else 16),
            device="cpu",
            timeout=3600,
            out=Path(scratch, "run"),
            overwrite=True,
        )
        workload = load_workload(load_benchmark(options.benchmark), options)
        if workload.rules.stop_sequences or workload.rules.min_new_tokens > 1:
            raise InputError("Not every peer takes stop sequences or a minimum, so they would do other work.")
        prompts = [workload.dataset.prompt(row).tolist() for row in range(len(workload.dataset))]
        task = Task(replace(options, model=workload.model.name), prompts, workload.rules, Path(scratch))
        peaks = {name: Peaks(CpuKernels(OURS[name], arguments.threads)) for name in OURS if name in field}
        for each in peaks.values():
            each.probe()
        laps, failures = race(field, task, arguments.repeats)
        if not laps:
            return 3
        results = summarise(laps, task, workload, arguments.agreement_rows, arguments.original)
        for name in peaks.keys() & laps.keys():
            peaks[name].probe()
            results[name] |= limit_of(peaks[name], laps[name], task, workload)
        report: dict[str, Any] = {
            "model": workload.model.name,
            "scenario": options.scenario,
            "samples": len(prompts),
            "hardware": host.describe(),
            "threads": options.threads,
            "isa": chosen_isa(),
            "results": results,
            "failures": failures,
        }
        if arguments.server and (offline := results.get("llm-sut-int8")):
            try:
                report["server"] = serve(task, arguments.server * offline["samples_per_second"])
            except contestants.FAILURES as error:
                failures.append(f"Server failed: {error}")
    print_report(report)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 3 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
