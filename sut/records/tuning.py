"""tune.json: the rate that `sut tune` found, and its probes."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sut.records.result import TUNING_FILE, write_whole

CONF_FILE = "user.conf"


@dataclass(frozen=True)
class Probe:
    target_qps: float
    samples: int
    seconds: float
    p99_ms: dict[str, float]  # of each limited latency
    tokens_per_second: float | None
    missed: str | None  # the limit that it missed by most, if it failed
    abandoned: bool = False
    confirmation: bool = False  # a real LoadGen test

    @property
    def passed(self) -> bool:
        return self.missed is None


@dataclass(kw_only=True)
class Tuning:
    """docs/tuning.md describes each key."""

    format: int = 1
    benchmark: str
    scenario: str
    target_qps: float | None = None  # None unless a VALID run confirmed it
    tokens_per_second: float | None = None
    binding: str = ""
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    probes: list[dict[str, Any]] = field(default_factory=list)
    out: str

    def add(self, probe: Probe) -> None:
        facts = asdict(probe)
        latencies = dict.fromkeys(("ttft", "tpot")) | facts.pop("p99_ms")
        facts |= {"passed": probe.passed} | {f"{name}_p99_ms": value for name, value in latencies.items()}
        self.probes.append(facts)

    def save(self) -> None:
        write_whole(Path(self.out, TUNING_FILE), json.dumps(asdict(self), indent=2) + "\n")
