"""Each engine behind one interface: the same prompts in; seconds, tokens and memory out."""

from __future__ import annotations

import hashlib
import json
import subprocess
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

import sut
from sut import RunOptions, RunResult, StopRules
from sut.model_files import ModelFiles

# The best that we have found, by export format. With float32 as the hint, activations are quantised too.
OPENVINO_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "openvino-int8": ("int8", {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}),
    "openvino-int8-weights": ("int8", {}),
    "openvino-16bit": ("fp16", {"KV_CACHE_PRECISION": "bf16"}),
}
OPENVINO_CACHE_GB = 4
OPENVINO_DRAFT_TOKENS = 3  # faster than 5, 7 or a threshold of confidence


@dataclass(frozen=True)
class Task:
    options: RunOptions  # a trial of exactly these prompts
    prompts: list[list[int]]
    rules: StopRules
    scratch: Path

    @property
    def one_at_a_time(self) -> bool:
        return self.options.scenario == "SingleStream"


@dataclass(frozen=True)
class Lap:
    tokens_per_second: float
    samples_per_second: float
    outputs: list[list[int]]
    peak_memory: int | None

    @classmethod
    def timed(cls, outputs: list[list[int]], seconds: float, peak_memory: int | None) -> Lap:
        return cls(sum(map(len, outputs)) / seconds, len(outputs) / seconds, outputs, peak_memory)


Contestant = Callable[[Task], Lap]
FAILURES = (RuntimeError, OSError, HTTPException, subprocess.CalledProcessError)


def checked_run(options: RunOptions) -> RunResult:
    result = sut.run(options)
    if result.tokens_per_second is None:
        raise RuntimeError(" ".join(result.reasons))
    return result


def through_loadgen(task: Task, **flags: Any) -> Lap:
    # As in a compliance test, this has LoadGen log every answer of a performance run.
    audit, out = task.scratch / "log-answers.config", task.scratch / "run"
    audit.write_text(f"*.*.accuracy_log_sampling_target = {2 * len(task.prompts)}\n")
    result = checked_run(replace(task.options, **flags, audit_conf=audit, out=out))
    entries = sorted(
        json.loads((out / "mlperf_log_accuracy.json").read_bytes()), key=lambda each: each["qsl_idx"]
    )
    outputs = [np.frombuffer(bytes.fromhex(entry["data"]), np.int32).tolist() for entry in entries]
    assert result.tokens_per_second and result.samples_per_second and len(outputs) == len(task.prompts)
    return Lap(result.tokens_per_second, result.samples_per_second, outputs, result.peak_memory_bytes)


def openvino(python: Path, exports: Path, name: str, stateful: bool, task: Task, draft: str = "") -> Lap:
    weight_format, properties = OPENVINO_SETTINGS[name]
    own = {
        "model": _exported(python, exports, str(task.options.model), weight_format),
        "draft": draft and _exported(python, exports, draft, weight_format),
        "draft_tokens": OPENVINO_DRAFT_TOKENS,
        "properties": properties | {"INFERENCE_NUM_THREADS": task.options.threads},
        "cache_gb": OPENVINO_CACHE_GB,
        "stateful": stateful,
    }
    return in_worker(python, "openvino_worker", task, own)


def _exported(python: Path, exports: Path, name: str, weight_format: str) -> str:
    files = [(str(path), path.stat().st_mtime) for path in ModelFiles(name).weight_files]
    model = exports / f"{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}-{weight_format}"
    if not (model / "openvino_model.xml").exists():
        export = ["export", "openvino", "--model", name, "--weight-format", weight_format]
        command = [
            str(python.with_name("optimum-cli")),
            *export,
            "--task",
            "text-generation-with-past",
            str(model),
        ]
        subprocess.run(command, check=True, stdout=2)
    return str(model)


def pace(python: Path, task: Task) -> Lap:
    folder = ModelFiles(str(task.options.model)).weight_files[0].parent
    return in_worker(python, "pace_worker", task, {"model": str(folder), "threads": task.options.threads})


def in_worker(python: Path, module: str, task: Task, own: dict[str, Any]) -> Lap:
    job = own | {
        "one_at_a_time": task.one_at_a_time,
        "prompts": task.prompts,
        "max_new_tokens": task.rules.max_new_tokens,
        "min_new_tokens": task.rules.min_new_tokens,
        "eos": sorted(task.rules.eos),
    }
    job_file = task.scratch / "job.json"
    job_file.write_text(json.dumps(job))
    command = [str(python.absolute()), "-E", "-s", "-m", f"peers.{module}", str(job_file)]
    subprocess.run(command, check=True, stdout=2, cwd=Path(__file__).parents[1])
    return Lap.timed(**json.loads(job_file.read_bytes()))


def llama_cpp(url: str, task: Task) -> Lap:
    """ik_llama.cpp's server too. It returns no ids, so its text is tokenised again for the agreement."""

    def post(path: str, body: dict[str, Any]) -> dict[str, Any]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url.rstrip('/')}/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=3600) as response:
            return json.load(response)

    def complete(prompt: list[int]) -> dict[str, Any]:
        body = {
            "prompt": prompt,
            "n_predict": task.rules.max_new_tokens,
            "temperature": 0,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        return post("completion", body)

    complete(task.prompts[0])
    start = time.perf_counter()
    with ThreadPoolExecutor(1 if task.one_at_a_time else 64) as clients:
        replies = list(clients.map(complete, task.prompts))
    seconds = time.perf_counter() - start
    outputs = [
        (reply if "tokens" in reply else post("tokenize", {"content": reply["content"]}))["tokens"]
        for reply in replies
    ]
    return Lap(
        sum(reply["tokens_predicted"] for reply in replies) / seconds, len(replies) / seconds, outputs, None
    )
