"""tune.json: the rate that `sut tune` found, and its probes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import FiniteFloat
from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic refuses typing's own

from sut.records.result import TUNING_FILE
from sut.records.storage import json_text, read_json, write_whole

FORMAT = 1
CONF_FILE = "user.conf"


@dataclass(frozen=True)
class Probe:
    """The outcome of trying one rate."""

    target_qps: float
    samples: int
    seconds: float
    p99_ms: dict[str, float]  # of each latency that has a limit
    tokens_per_second: float | None
    missed: str | None  # if it failed, the latency that was furthest over its limit
    abandoned: bool = False
    confirmation: bool = False  # whether it was a real LoadGen test

    @property
    def passed(self) -> bool:
        return self.missed is None


class ProbeRecord(TypedDict):
    """A probe as tune.json holds it. It is a dict because users of `Tuning.probes` index it."""

    target_qps: FiniteFloat
    samples: int
    seconds: float
    tokens_per_second: float | None
    missed: NotRequired[str | None]
    abandoned: bool
    confirmation: bool
    passed: bool
    ttft_p99_ms: FiniteFloat | None
    tpot_p99_ms: FiniteFloat | None
    latency_p99_ms: NotRequired[FiniteFloat]  # where the limit is on the whole answer


def outcome_of(probe: ProbeRecord) -> str:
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
    probes: list[ProbeRecord] = field(default_factory=list)
    out: str = ""

    def add(self, probe: Probe) -> None:
        record = ProbeRecord(
            target_qps=probe.target_qps,
            samples=probe.samples,
            seconds=probe.seconds,
            tokens_per_second=probe.tokens_per_second,
            missed=probe.missed,
            abandoned=probe.abandoned,
            confirmation=probe.confirmation,
            passed=probe.passed,
            ttft_p99_ms=probe.p99_ms.get("ttft"),
            tpot_p99_ms=probe.p99_ms.get("tpot"),
        )
        if "latency" in probe.p99_ms:
            record["latency_p99_ms"] = probe.p99_ms["latency"]
        self.probes.append(record)

    def save(self) -> None:
        write_whole(Path(self.out, TUNING_FILE), json_text(self) + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> Tuning:
        return read_json(Path(folder, TUNING_FILE), cls, FORMAT)
