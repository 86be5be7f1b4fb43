"""The texts that a submission must carry, written from what really ran."""

from __future__ import annotations

import re
import shlex
from typing import Any

from sut.options import RunOptions, flags_of
from sut.records.measurements import Measurements
from sut.records.result import RunResult
from sut.submission.documents import REHEARSAL, plain
from sut.submission.inference.definition import Definition
from sut.submission.inference.runs import Measured
from sut.submission.source import OWN_FOLDER
from sut.workloads.rounds import load_round


def _command(result: RunResult, round: str) -> str:
    options: dict[str, Any] = result.options | {
        "model": result.model,
        "dataset": result.dataset["path"],
        "round": round,
        "user_conf": "user.conf",
        "min_duration": None,  # the user.conf holds it
    }
    words = ["sut", "run"]
    for flag in flags_of(RunOptions):
        stated = flag.submission or flag.name in ("benchmark", "round", "scenario", "accuracy")
        if not stated or "timeout" in flag.name:
            continue
        given = options.get(flag.name)  # a run that finished under an earlier version lacks the newer flags
        words += [] if given == "auto" else flag.words(given)
    return shlex.join(words)


def _server_facts(performance: RunResult, accuracy: RunResult) -> dict[str, str | None]:
    servers, command = performance.backend.get("servers", []), performance.backend.get("command")
    versions = sorted({f"{each['protocol']} {each['version']}" for each in servers if each.get("version")})
    other = accuracy.backend.get("command")
    return {
        "Server's version": ", ".join(versions) or None,
        "Server's command": command,
        "Server's command for accuracy": None if other == command else other,
    }


def _speculation(definition: Definition, run: RunResult) -> str | None:
    stated, declared = definition.techniques.speculation, run.declarations
    if declared.speculation_is_unseen and not stated:
        return "not stated, and the server does not show it" if stated is None else "none, as stated"
    if not ((name := stated or declared.speculation) and declared.draft_tokens):
        return name
    tokens = f"{'up to ' * declared.draft_is_adaptive}{'/'.join(map(str, declared.draft_tokens))}"
    return f"{name}, with {tokens} drafted tokens a step"  # which the rules ask submitters to report


def engine_facts(definition: Definition, run: RunResult, accuracy: RunResult) -> dict[str, str | None]:
    return {
        "Engine": f"{run.engine}, {run.dtype}, on {run.device}",
        **(_server_facts(run, accuracy) if run.device == "endpoint" else {}),
        "Speculative decoding": _speculation(definition, run),
    }


def summary(title: str, facts: dict[str, Any], rehearsal: bool) -> str:
    rows = "".join(f"| {name} | {plain(value)} |\n" for name, value in facts.items() if value is not None)
    warning = f"{REHEARSAL}\n\n" if rehearsal else ""
    return f"# {title}\n\n{warning}| | |\n|---|---|\n{rows}\n"


def result_readme(definition: Definition, measured: Measured, source: str, rehearsal: bool) -> str:
    """`source` is the code's folder, from the submitter's."""
    run = measured.performance
    facts = {
        "Tokens/s": f"{run.tokens_per_second or 0:,.1f}",
        **{f"{name} (ms)": f"{value:,.1f}" for name, value in run.latency_ms.items()},
        **{f"{name[:4]} limit (ms)": run.settings.get(name) for name in ("ttft_ms", "tpot_ms")},
        **measured.scores,
        **engine_facts(definition, run, measured.accuracy),
        "Dataset's SHA-256": run.dataset["sha256"],
    }
    commands = [f"pip install ../../../../{source}"]
    if ":" in run.device and not run.device.startswith("cuda:"):
        commands.append(f'export PYTHONPATH="$PWD/../../../../{source}/{OWN_FOLDER}"')
    round = load_round(definition.round).name  # the source has its file
    script = "\n".join([*commands, _command(run, round), _command(measured.accuracy, round)])
    fence = max(["``", *re.findall("`+", script)], key=len) + "`"  # a path may hold backticks
    return (
        f"{summary(f'{run.benchmark}, {run.scenario}', facts, rehearsal)}"
        f"To repeat it, install the code in this submitter's `{source}`, and run in this folder:\n\n"
        f"{fence}sh\n{script}\n{fence}\n"
    )


def calibration(results: dict[str, Measurements]) -> str:
    return "# Calibration and quantisation\n" + "".join(
        f"\n## {title}\n\n{plain(each.weight_transformations)}\n\n"
        f"- Starting weights: {plain(each.starting_weights_filename)}\n"
        f"- Weight data types: {plain(each.weight_data_types)}\n"
        f"- Retraining: {plain(each.retraining)}\n"
        for title, each in results.items()
    )
