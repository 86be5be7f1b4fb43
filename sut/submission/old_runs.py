"""Finding the runs that were stored without a fingerprint. Only the folder's name tells what made them."""

from __future__ import annotations

import hashlib
from dataclasses import asdict
from pathlib import Path

from qsl.files import sha256_of
from sut import host
from sut.harness.runs.checking import Inputs
from sut.options import RunOptions, flags_of
from sut.records.result import RunResult

# The dataset and the user.conf count by their content and not their path.
_LEFT_OUT = ("dataset", "user_conf", *(flag.name for flag in flags_of(RunOptions) if not flag.changes_result))


def was_made_from(result: RunResult, step: str, options: RunOptions, inputs: Inputs) -> bool:
    """`inputs` are those of the performance run. The key must stay as those runs' release computed it."""
    model, settings = inputs.workload.model, inputs.settings
    files = sorted(path for path in model.folder.iterdir() if path.is_file()) if model.is_local else []
    shared = (
        model.folder.name,  # of a download, its revision
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files],
        inputs.benchmark.generation,
        host.describe()["processor"],
        result.versions.get("llm-sut"),
    )
    flags = {name: value for name, value in asdict(options).items() if name not in _LEFT_OUT and value}
    if options.quant_config:
        flags["quant_config"] = sha256_of(options.quant_config)
    more = (settings.describe(), settings.user_conf()) if step == "performance" else ()
    key = repr((shared, flags, options.dataset and sha256_of(options.dataset), more))
    return Path(result.out).name.endswith(hashlib.sha256(key.encode()).hexdigest()[:10])
