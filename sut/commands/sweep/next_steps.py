"""The commands that take a sweep's answer further. One that would be refused is left out."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.harness.inputs import Inputs
from sut.options import RunOptions, flags_of
from sut.options.sweep import SweepOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.sweep import Sizing, Sweep
from sut.wording import rounded

LOOSE = 3  # times the measured p99, for a limit that `sut tune` needs and the user did not give
BY_PRECISION = ("float32", "auto", "bfloat16", "float16", "int8", "fp8", "int7", "int4")
_THE_SWEEPS_OWN = ("scenario", "ttft", "tpot", "target_qps", "min_duration", "out", "overwrite", "profile")


def with_commands(sweep: Sweep, configurations: Mapping[str, SweepOptions]) -> Sizing:
    if not (best := sweep.answer.point or sweep.answer.candidate):
        return sweep.answer
    options, tune = configurations[best.configuration], None
    # LoadGen repeats its rows, and sends them without a shared prefix or a history: that is other traffic.
    if sweep.limits_ms and not (options.prefix_cache or options.shared_prefix):
        loose = {name: max(rounded(LOOSE * best.p99_ms(name), 2), 1) for name in ("ttft", "tpot")}
        tune = _command("tune", options, scenario="Server", **loose | options.limits_ms)
    finest = min(
        (configurations[point.configuration].dtype for point in sweep.points), key=BY_PRECISION.index
    )
    return replace(
        sweep.answer, tune_command=tune, accuracy_commands=_accuracy_commands(options, finest, sweep)
    )


def _accuracy_commands(options: SweepOptions, finest: str, sweep: Sweep) -> list[str]:
    """They score the chosen precision against the finest that was swept, if the dataset has references."""
    if finest == options.dtype:
        return []
    folders = {dtype: Path(sweep.out, f"accuracy-{dtype}") for dtype in (finest, options.dtype)}
    real = {"accuracy": True, "input_tokens": None, "output_tokens": None}
    runs = [_command("run", options, dtype=dtype, out=folder, **real) for dtype, folder in folders.items()]
    comparison = shlex.join(["sut", "compare", *map(str, folders.values())])
    return [*filter(None, runs), comparison] if all(runs) else []


def _command(name: str, options: SweepOptions, **changes: Any) -> str | None:
    flags = flags_of(RunOptions)
    given = {flag.name: getattr(options, flag.name) for flag in flags if flag.name not in _THE_SWEEPS_OWN}
    given |= changes
    try:
        Claim.of(asked := RunOptions(**given)).check()
        if Inputs.load(asked, Watcher()).schedule.violations:
            return None
    except InputError:
        return None
    words = (flag.words(given.get(flag.name)) for flag in flags if given.get(flag.name) != flag.default)
    return shlex.join(["sut", name, *(word for each in words for word in each)])
