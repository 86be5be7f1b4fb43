"""The steady part of a run, as a client from October 2026 on finds it. Its figures are the official ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, ValidationError

from sut.records.endpoints import ClientSummary, CurvePoint
from sut.submission.endpoints.config import Json

FEWEST_PASSES = 4
_STATES = {"steady": "Plateau", "up": "Drifting Up", "down": "Drifting Down"}


class _Window(BaseModel):
    sp_lo: int
    sp_hi: int  # exclusive
    n_samples: int
    start_ns: int
    end_ns: int


class _Latency(BaseModel):
    p90: PositiveFloat = Field(validation_alias=AliasChoices("p90_ns", "p90"))  # nanoseconds


class _Rates(BaseModel):
    system: PositiveFloat


class SteadyState(BaseModel):
    found: Literal[True]
    superpass_size: int
    window: _Window
    tps: _Rates
    ttft: _Latency
    tpot: _Latency
    global_trend: dict[str, str] | None = None
    anomaly: Json | None = None

    @classmethod
    def of(cls, summary: ClientSummary, least_seconds: float) -> SteadyState | None:
        """None where the rules fall back on the whole run."""
        try:
            steady = cls.model_validate(summary.steady_state)
        except ValidationError:
            return None
        passes = steady.window.sp_hi - steady.window.sp_lo
        return steady if passes >= FEWEST_PASSES and steady.seconds >= least_seconds else None

    @property
    def seconds(self) -> float:
        return (self.window.end_ns - self.window.start_ns) / 1e9

    def narrow(self, whole: CurvePoint) -> CurvePoint:
        return replace(
            whole,
            tokens_per_second=self.tps.system,
            tokens_per_second_per_user=1e9 / self.tpot.p90,
            ttft_p90_ms=self.ttft.p90 / 1e6,
            seconds=self.seconds,
            requests=self.window.n_samples,
            steady=True,
        )

    def disclosure(self) -> Json:
        """For point.yaml."""
        window, trends = self.window, self.global_trend or {}
        anomaly = {"anomaly": self.anomaly} if (self.anomaly or {}).get("detected") else {}
        drifts = [f"drifting_{way}" for way in ("up", "down") if way in trends.values()]
        return anomaly | {
            "status": "windowable",
            "verdict": [*anomaly, *drifts, "STEADY STATE"][0],
            "window": {
                "super_pass_start": window.sp_lo,
                "super_pass_end": window.sp_hi - 1,
                "super_pass_size": self.superpass_size,
                "n_samples": window.n_samples,
                "duration_s": self.seconds,
            },
            "state": {metric: _STATES[way] for metric, way in trends.items() if way in _STATES},
        }
