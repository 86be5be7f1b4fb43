"""The model's shape under LoadGen, with random weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from sut import InputError, RunOptions, run
from sut.engine.kernels.cuda.switches import ALL_SWITCHES, NO_SWITCHES, VARIABLE, Switches
from sut.report.progress import ProgressDisplay

from .devices import require_device
from .plan import CheckSettings, Findings, Skipped

SERVER_SHARE = 0.85


class Contestant(NamedTuple):
    options: dict[str, Any]
    share: float = 1  # of the samples
    switches: Switches = NO_SWITCHES


FP8 = {"engine": "native", "dtype": "fp8", "kv_dtype": "fp8"}
CONTESTANTS = {
    "fp8": Contestant(FP8),
    "fp8-switches": Contestant(FP8, switches=ALL_SWITCHES),
    "fp8-sampling": Contestant(FP8 | {"benchmark": str(Path(__file__).with_name("sampling.yaml"))}),
    "fp8-weights": Contestant({"engine": "native", "dtype": "fp8"}),
    "bfloat16": Contestant({"engine": "native", "dtype": "bfloat16"}, 1 / 2),
    "transformers": Contestant({"engine": "transformers", "dtype": "bfloat16", "batch_size": 64}, 1 / 16),
}
SERVED = ("fp8", "fp8-switches", "fp8-weights", "bfloat16")


def offline(settings: CheckSettings, findings: Findings) -> None:
    name = findings.folder.name
    _run(name, settings, findings, samples=max(1, int(CONTESTANTS[name].share * settings.samples)))


def server(settings: CheckSettings, findings: Findings) -> None:
    earlier = {name: Findings(findings.folder.with_name(name)).figures for name in SERVED}
    rates = {name: figures.get("samples_per_second") or 0 for name, figures in earlier.items()}
    name = max(rates, key=rates.__getitem__)
    if not (rate := settings.target_qps or SERVER_SHARE * rates[name]):
        raise Skipped(f"It needs --target-qps, or the rate of one of {', '.join(SERVED)}.")
    findings.add(f"As {name}, at {rate:.4g} queries/s.")
    _run(name, settings, findings, scenario="Server", target_qps=rate, min_duration=settings.server_seconds)


def _run(name: str, settings: CheckSettings, findings: Findings, **scenario: Any) -> None:
    require_device(settings, findings)
    own, _, switches = CONTESTANTS[name]
    os.environ[VARIABLE] = ",".join(switches.names)
    options = RunOptions(
        device=settings.device,
        model=settings.model,
        random_weights=True,
        input_tokens=settings.input_tokens,
        max_new_tokens=settings.max_new_tokens,
        kv_memory=settings.kv_memory if own["engine"] == "native" else None,
        out=findings.folder / "run",
        **own | scenario,
    )
    try:
        with ProgressDisplay() as display:
            result = run(options, display)
    except InputError as refusal:
        if str(refusal).startswith("FP8 needs a GPU"):
            raise Skipped(str(refusal)) from refusal
        raise
    speed = f"{result.tokens_per_second:,.0f} tokens/s, " if result.tokens_per_second else ""
    rates = {"tokens_per_second": result.tokens_per_second, "samples_per_second": result.samples_per_second}
    findings.add(" ".join([f"{speed}{result.status}.", *result.reasons]), rates, passed=not result.exit_code)
