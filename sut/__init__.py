"""Run a language model under MLPerf Inference's LoadGen, and score it."""

import sys
from typing import TYPE_CHECKING

from qsl.lazy import on_first_use
from sut.moved import MovedModules

if TYPE_CHECKING:
    from qsl import InputError
    from sut.generation.commands import Answer, Bench, bench, generate
    from sut.hardware import SUT, CpuSUT, CudaSUT, Setup
    from sut.harness.logs.explain import Explanation, explain
    from sut.harness.runs.checking import Check, check
    from sut.harness.runs.running import run
    from sut.harness.runs.scoring import score
    from sut.harness.tuning import Tuning, tune
    from sut.options import RunOptions
    from sut.options.generation import BenchOptions, GenerateOptions
    from sut.pages.page import write_report
    from sut.progress import Watcher
    from sut.records.result import RunResult
    from sut.request import Inbox, Request, StopRules
    from sut.submission.compliance import Compliance, run_compliance, verify_compliance
    from sut.submission.outcome import Submission
    from sut.submission.submitting import submit

_EXPORTS = {
    "qsl": ("InputError",),
    "sut.generation.commands": ("Answer", "Bench", "bench", "generate"),
    "sut.options.generation": ("BenchOptions", "GenerateOptions"),
    "sut.hardware": ("SUT", "CpuSUT", "CudaSUT", "Setup"),
    "sut.harness.runs.checking": ("Check", "check"),
    "sut.harness.logs.explain": ("Explanation", "explain"),
    "sut.harness.runs.scoring": ("score",),
    "sut.harness.runs.running": ("run",),
    "sut.harness.tuning": ("Tuning", "tune"),
    "sut.options": ("RunOptions",),
    "sut.progress": ("Watcher",),
    "sut.pages.page": ("write_report",),
    "sut.request": ("Inbox", "Request", "StopRules"),
    "sut.records.result": ("RunResult",),
    "sut.submission.compliance": ("Compliance", "run_compliance", "verify_compliance"),
    "sut.submission.outcome": ("Submission",),
    "sut.submission.submitting": ("submit",),
}
__getattr__ = on_first_use(__name__, _EXPORTS)
sys.meta_path.append(MovedModules())

__all__ = [
    "SUT",
    "Answer",
    "Bench",
    "BenchOptions",
    "Check",
    "Compliance",
    "CpuSUT",
    "CudaSUT",
    "Explanation",
    "GenerateOptions",
    "Inbox",
    "InputError",
    "Request",
    "RunOptions",
    "RunResult",
    "Setup",
    "StopRules",
    "Submission",
    "Tuning",
    "Watcher",
    "bench",
    "check",
    "explain",
    "generate",
    "run",
    "run_compliance",
    "score",
    "submit",
    "tune",
    "verify_compliance",
    "write_report",
]
