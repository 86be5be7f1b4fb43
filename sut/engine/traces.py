"""Traces of engine steps and kernels, in the Chrome format that Perfetto opens."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sut.engine.kernels import Chunk, StepOutput


@contextmanager
def torch_trace(owner: Any, step_name: str, path: Path) -> Iterator[None]:
    """For kernels that torch launches. Each call of the owner's `step_name` shows as a step."""
    from torch import profiler

    untraced = getattr(owner, step_name)
    setattr(owner, step_name, profiler.record_function("step")(untraced))
    with profiler.profile(activities=profiler.supported_activities()) as profile:
        yield
    setattr(owner, step_name, untraced)
    profile.export_chrome_trace(str(path))


@contextmanager
def cpu_trace(runner: Any, path: Path) -> Iterator[None]:
    """For the C++ kernels, which time themselves."""
    forward_pass, events = runner.forward_pass, []

    def event(name: str, start: float, seconds: float, **facts: int) -> None:
        times = {"ts": round(1e6 * start, 2), "dur": round(1e6 * seconds, 2)}
        events.append({"name": name, "ph": "X", "pid": 0, "tid": 0, "args": facts} | times)

    def traced(chunks: Sequence[Chunk]) -> StepOutput:
        start = time.perf_counter()
        result = forward_pass(chunks)
        seconds, timeline = time.perf_counter() - start, forward_pass.timeline()
        event("step", start, seconds, sequences=len(chunks), tokens=sum(len(each.tokens) for each in chunks))
        start += (seconds - sum(took for _, took in timeline)) / 2  # Python and planning lie around them
        for name, took in timeline:
            event(name, start, max(took - 2e-8, 0))  # Perfetto drops events that overlap by rounding
            start += took
        return result

    runner.forward_pass = traced
    yield
    runner.forward_pass = forward_pass
    path.write_text(json.dumps({"traceEvents": events}))
