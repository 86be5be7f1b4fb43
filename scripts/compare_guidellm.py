"""Measures one `sut serve` with guidellm and then with `sut sweep`. docs/performance.md has the results."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import sut
from sut.workloads.benchmark import load_benchmark

PROMPT, PROMPT_DEVIATION, ANSWER, ANSWER_DEVIATION = 96, 16, 48, 12
WARM_UP_SECONDS = 3
# guidellm's own "time per output token" includes the first token. Its inter-token latency is MLPerf's TPOT.
LATENCIES = {"ttft": "time_to_first_token_ms", "tpot": "inter_token_latency_ms"}


def guidellm_metrics(command: str, url: str, load: str, environment: dict[str, str]) -> dict[str, Any]:
    """`load` holds its --profile, --constraint and --data. The server has the demo's model."""
    words = (
        f"run --disable-console --backend kind=openai_http,target={url} --output kind=json,path=report.json "
        f"--tokenizer kind=huggingface_auto,model={load_benchmark('demo').model} {load}"
    )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([command, *words.split()], cwd=folder, env=os.environ | environment, check=True)
        return json.loads(Path(folder, "report.json").read_text())["benchmarks"][0]["metrics"]


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, tuple[float, float]]:
    """Each figure, as guidellm and as the sweep found it."""
    # One thread, so that on a small machine neither client takes time from the model.
    served = sut.ServeOptions(device=arguments.device, dtype="int8", threads=1, port=0, out=folder / "serve")
    load = (
        f"--profile kind=concurrent,streams={arguments.concurrency},warmup={WARM_UP_SECONDS} "
        f"--constraint kind=max_duration,seconds={WARM_UP_SECONDS + arguments.seconds} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT},prompt_tokens_stdev={PROMPT_DEVIATION},"
        f"output_tokens={ANSWER},output_tokens_stdev={ANSWER_DEVIATION}"
    )
    with sut.serve(served) as server:
        one_worker = {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}  # its ten would crowd a small machine
        metrics = guidellm_metrics(arguments.guidellm, server.url, load, one_worker)
        prompt = metrics["prompt_token_count"]["successful"]["mean"]  # with the chat template
        options = sut.SweepOptions(
            endpoint=[server.url],
            input_tokens=f"{round(prompt)}+-{PROMPT_DEVIATION}",
            output_tokens=f"{ANSWER}+-{ANSWER_DEVIATION}",
            concurrency=[arguments.concurrency],
            min_duration=arguments.seconds,
            max_duration=arguments.seconds,
            out=folder / "sweep",
        )
        answer = sut.sweep(options).answer
    if not (point := answer.point or answer.candidate):
        raise SystemExit(" ".join([answer.text, *answer.notes]))
    # "total" has the tokens of the requests that the end of guidellm's window cut off.
    figures = {"tokens/s": (metrics["output_tokens_per_second"]["total"]["mean"], point.tokens_per_second)}
    # On a busy machine guidellm may fail to keep up its load, and then nothing else is comparable.
    figures["in flight"] = metrics["request_concurrency"]["total"]["mean"], point.concurrency
    for ours, theirs in LATENCIES.items():
        for rank in ("p50", "p90"):
            found = metrics[theirs]["successful"]["percentiles"][rank]
            figures[f"{ours.upper()} {rank}, ms"] = found, getattr(point, f"{ours}_{rank}_ms")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guidellm", default="guidellm", help="its command")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=60, help="that each client measures for")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(parser.parse_args(), Path(folder))
    print(f"{'':14}{'guidellm':>10}{'sweep':>10}")
    for name, (theirs, ours) in figures.items():
        print(f"{name:14}{theirs:10.1f}{ours:10.1f}{ours / theirs - 1:+8.1%}")


if __name__ == "__main__":
    main()
