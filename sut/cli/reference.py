"""The flags of MLCommons' reference programs, which --help leaves out. docs/reference.md lists them."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.options.run import DEMO
from sut.system.streams import print_error

# Each one's type, and the field that it sets.
_RENAMED: dict[str, tuple[type, str]] = {
    "tensor_parallel_size": (int, "tensor_parallel"),
    "input_file": (Path, "dataset"),
    "mode": (str, "scenario"),
    "max_samples": (int, "total_sample_count"),
    "num_samples": (int, "samples"),
    "server_url": (str, "endpoint"),
    "max_concurrency": (int, "batch_size"),
    "log_dir": (Path, "out"),
}
_NEEDLESS = {
    "mlperf_conf": "LoadGen has mlperf.conf built in. Put lines that you changed in --user-conf, and choose "
    "a round's seeds with --round.",
    "num_workers": "requests are served as they come, up to --batch-size at once.",
}
_REPLACED = {
    "enable_log_trace": "Each sample's times are in requests.jsonl, and --profile traces the model.",
    "generation_config": "Use --max-new-tokens, or set `generation` in a file for --benchmark.",
    "output_file": "Use `sut run --accuracy --out FOLDER`, which writes the answers to answers.jsonl there.",
    "skip_samples": "Give a --dataset without those rows.",
}
_SGLANG = "--endpoint http://localhost:30000"  # where gpt-oss-120b's reference looks for its server


def reference_flags(fields: Collection[str]) -> dict[str, Any]:
    """The type of each that a command with these fields takes. All are None or False unless given."""
    if not {"scenario", "out"} <= set(fields):
        return {"vllm": bool}
    kinds: dict[str, Any] = {name: kind | None for name, (kind, field) in _RENAMED.items() if field in fields}
    kinds |= dict.fromkeys([*_NEEDLESS, *_REPLACED, "backend"], str | None)
    return kinds | {"output_dir": Path | None, "enable_log_trace": bool, "vllm": bool}


def translate(theirs: Mapping[str, Any], ours: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Sets in `ours` what the reference's flags ask for, or refuses them and names the replacement."""

    def put(name: str, field: str, value: object) -> None:
        if ours[field] and ours[field] not in (defaults[field], value):
            raise InputError(f"{_spelt(name)} is the reference's name for {_spelt(field)}. Give only one.")
        ours[field] = value

    given = {name: value for name, value in theirs.items() if value is not None and value is not False}
    for name, value in given.items():
        if name in _REPLACED:
            raise InputError(f"The reference's {_spelt(name)} has no place here. {_REPLACED[name]}")
        if name in _NEEDLESS:
            print_error(f"Note: {_spelt(name)} has no effect: {_NEEDLESS[name]}")
        elif name in _RENAMED and (name, value) != ("tensor_parallel_size", 1):  # which any hardware does
            put(name, _RENAMED[name][1], value)
    if "output_dir" in given and "log_dir" not in given:
        mode = "accuracy" if ours.get("accuracy") else "performance"
        put("output_dir", "out", given["output_dir"] / ours["scenario"].lower() / mode)
    if "input_file" in given and ours["benchmark"] == DEMO and not ours["model"]:
        raise InputError(
            "The reference knows its benchmark by its folder. In place of gpt-oss-120b's, add --benchmark "
            f"gpt-oss-120b {_SGLANG}. In place of deepseek-r1's, add --benchmark deepseek-r1, and --engine "
            "vllm or sglang with --tensor-parallel 8. For the demo's model, write --dataset for --input-file."
        )
    has_server = ours.get("endpoint") or ours.get("launch")
    if "backend" in given and not has_server:
        raise InputError(f"--backend needs a server: add {_SGLANG}, or --engine sglang to start one.")
    if "vllm" in given and not has_server:  # a running server's kind is found by asking it
        if not shutil.which("vllm"):
            raise InputError(
                "--vllm is --engine vllm here, and there is no vllm on PATH. Install it, add --endpoint for "
                "one that is running, or drop --vllm to run on llm-sut's own engine."
            )
        put("vllm", "engine", "vllm")


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
