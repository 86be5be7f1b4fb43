"""The parts in their order, what they are told, and what they hand back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PASSED, FAILED, UNUSABLE, UNFINISHED = range(4)  # exit codes
SKIPPED = 4  # only of a part
STATE_FILE, FINDINGS_FILE = "check.json", "findings.json"


class Part(NamedTuple):
    function: str  # module:name
    limit: float  # seconds


# The most telling come first.
PARTS = {
    "machine": Part(".machine:describe", 60),
    "logits": Part(".logits:compare", 180),
    "steps": Part(".steps:time_variants", 180),
    "fp8": Part(".runs:offline", 240),
    "cpu-build": Part(".commands:build_kernels", 240),
    "cpu-scaling": Part(".commands:measure_scaling", 200),
    "cpu-tests": Part(".commands:test_cpu_kernels", 150),
    "server": Part(".runs:server", 240),
    "fp8-switches": Part(".runs:offline", 240),
    "fp8-sampling": Part(".runs:offline", 240),
    "kernel-tests": Part(".commands:test_cuda_kernels", 420),
    "engine-tests": Part(".commands:test_cuda_engine", 420),
    "bfloat16": Part(".runs:offline", 240),
    "fp8-weights": Part(".runs:offline", 240),
    "transformers": Part(".runs:offline", 240),
}


@dataclass(frozen=True)
class CheckSettings:
    device: str = "cuda"
    model: str = str(ROOT / "scripts/shapes/llama-3.1-8b.json")
    cpu_model: str = str(ROOT / "scripts/shapes/llama-3.2-1b.json")
    samples: int = 4096
    input_tokens: int = 870
    max_new_tokens: int = 128
    step_tokens: int = 4096
    kv_memory: float | None = None
    server_seconds: float = 60
    target_qps: float | None = None

    @property
    def kv_limit(self) -> float:
        """In bytes."""
        return (self.kv_memory or float("inf")) * 2**30


class Skipped(Exception):
    """A part does not apply here, for the reason given."""


class Findings:
    """Saved as they come, so that a part which is cut off loses nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / FINDINGS_FILE
        stored = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.lines: list[str] = stored.get("lines", [])
        self.figures: dict[str, Any] = stored.get("figures", {})
        self.failed = False

    def add(self, line: str, figures: dict[str, Any] | None = None, passed: bool = True) -> None:
        self.failed |= not passed
        self.lines.append(line if passed else f"FAILED: {line}")
        self.figures |= figures or {}
        print(self.lines[-1], flush=True)
        save(self._file, {"lines": self.lines, "figures": self.figures})


def save(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all."""
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)
