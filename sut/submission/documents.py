"""The texts that a submission must carry, written from what really ran."""

from __future__ import annotations

import json
import shlex
from typing import Any

from sut.options import RunOptions, flags_of
from sut.records.measurements import Measurements
from sut.records.result import RunResult
from sut.submission.definition import Definition
from sut.submission.runs import Measured

REHEARSAL = "This is a rehearsal, and no MLPerf submission."
_NATIVE_INT8 = (
    "Weights are quantised to int8 at load: each row is rotated by a 64-point Hadamard transform and "
    "rounded to nearest, with one scale per output channel. Activations get the same rotation and one "
    "scale per token, computed as they pass. lm_head's four highest logits are computed again from a "
    "bfloat16 copy of it. No calibration data is used."
)
_NATIVE_FP8 = (
    "Weights are rounded to FP8 (E4M3) at load, with one scale per output channel. Activations get one "
    "scale per token, computed as they pass. No calibration data is used."
)


def weight_transformations(definition: Definition, result: RunResult) -> str:
    techniques, cache = definition.techniques, result.backend.get("kv_dtype")
    at_load = {"int8": _NATIVE_INT8, "fp8": _NATIVE_FP8}.get(result.dtype or "")
    gaudi = result.backend.get("quant_config")
    steps = [
        "The weights are pruned." if techniques.pruned or result.declarations.pruned else None,
        techniques.quantisation,
        at_load if result.engine == "native" else None,
        f"Intel's Neural Compressor quantises to FP8, with {json.dumps(gaudi)}." if gaudi else None,
    ]
    described = " ".join(filter(None, steps)) or f"None: the weights run as {result.dtype}."
    return described + (f" The KV cache is held as {cache}." if cache else "")


def measurements(definition: Definition, result: RunResult) -> Measurements:
    return Measurements(
        input_data_types="int32",
        retraining=definition.techniques.retraining or "No",
        starting_weights_filename=str(result.model),
        weight_data_types=str(result.dtype),
        weight_transformations=weight_transformations(definition, result),
    )


def _command(result: RunResult) -> str:
    options: dict[str, Any] = result.options | {
        "model": result.model,
        "dataset": result.dataset["path"],
        "user_conf": "user.conf",
        "min_duration": None,  # the user.conf holds it
    }
    words = ["sut", "run"]
    for flag in flags_of(RunOptions):
        stated = flag.submission or flag.name in ("benchmark", "round", "scenario", "accuracy")
        if not stated or "timeout" in flag.name:
            continue
        given = options.get(flag.name)  # a run that finished under an earlier version lacks the newer flags
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag.spelling)
            elif value is not False and value not in (None, "auto"):
                words += [flag.spelling, str(value)]
    return shlex.join(words)


def result_readme(definition: Definition, measured: Measured, rehearsal: bool) -> str:
    run = measured.performance
    speculation = definition.techniques.speculation or run.declarations.speculation
    facts = {
        "Tokens/s": f"{run.tokens_per_second or 0:,.1f}",
        **{f"{name} (ms)": f"{value:,.1f}" for name, value in run.latency_ms.items()},
        **{f"{name[:4]} limit (ms)": run.settings.get(name) for name in ("ttft_ms", "tpot_ms")},
        **measured.scores,
        "Engine": f"{run.engine}, {run.dtype}, on {run.device}",
        "Speculative decoding": speculation,
        "Dataset's SHA-256": run.dataset["sha256"],
    }
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items() if value is not None)
    warning = f"{REHEARSAL}\n\n" if rehearsal else ""
    warning += f"{measured.note}\n\n" if measured.note else ""
    return (
        f"# {run.benchmark}, {run.scenario}\n\n{warning}"
        f"| | |\n|---|---|\n{rows}\n"
        "To repeat it, install the code in this submitter's `src/llm-sut`, and run in this folder:\n\n"
        f"```sh\n{_command(run)}\n{_command(measured.accuracy)}\n```\n"
    )


def source_readme(versions: dict[str, str]) -> str:
    rows = "".join(f"- {name} {version}\n" for name, version in versions.items())
    return (
        "# llm-sut\n\nThese are the packages that ran, copied from their installation. They used:\n\n"
        f"{rows}\nEach result's README has its commands.\n"
    )


def calibration(sections: dict[str, str]) -> str:
    return "# Calibration and quantisation\n" + "".join(
        f"\n## {title}\n\n{text}\n" for title, text in sections.items()
    )


def rehearsal_marker(shortfalls: list[str]) -> str:
    return f"# Not a submission\n\n{REHEARSAL}\n\n" + "".join(f"- {fault}\n" for fault in shortfalls)
