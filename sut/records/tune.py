"""tune.json: the rate that `sut tune` found, and its probes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import FiniteFloat
from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic refuses typing's own

from sut.records.folder import Folder
from sut.records.result import TUNING_FILE
from sut.records.storage import json_text, read_json

FORMAT = 1
CONF_FILE = "user.conf"


class Probe(TypedDict):
    """The outcome of trying one rate."""

    target_qps: FiniteFloat
    samples: int
    seconds: float
    tokens_per_second: float | None
    missed: NotRequired[str | None]  # if it failed, the latency that was furthest over its limit
    abandoned: bool
    confirmation: bool  # whether it was a real LoadGen test
    passed: bool
    # Each is None unless that latency has a limit.
    ttft_p99_ms: FiniteFloat | None
    tpot_p99_ms: FiniteFloat | None
    latency_p99_ms: NotRequired[FiniteFloat | None]  # of the whole answer


def outcome_of(probe: Probe) -> str:
    return "passed" if probe["passed"] else "abandoned" if probe["abandoned"] else "failed"


@dataclass(kw_only=True)
class Tuning:
    """docs/tuning.md describes each key."""

    format: int = FORMAT
    benchmark: str = ""
    scenario: str = ""
    target_qps: FiniteFloat | None = None  # None unless a VALID run confirmed it
    tokens_per_second: float | None = None
    binding: str = ""
    ttft_ms: FiniteFloat | None = None
    tpot_ms: FiniteFloat | None = None
    probes: list[Probe] = field(default_factory=list)
    out: str = ""

    def save(self) -> None:
        Folder(self.out).write(TUNING_FILE, json_text(self) + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> Tuning:
        return read_json(Path(folder, TUNING_FILE), cls, FORMAT)
