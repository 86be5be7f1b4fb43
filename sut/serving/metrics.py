"""What a server has done, for Prometheus and for its result."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

# cancelled: its client left. refused: a 4xx other than overloaded's 429. failed: a 5xx, or a cut stream.
OUTCOMES = ("completed", "cancelled", "refused", "overloaded", "failed")
_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        requests = Counter("sut_requests", "Requests for text, by their end.", ["outcome"], registry=registry)
        self.requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        self.prompt_tokens = Counter("sut_prompt_tokens", "Of the prompts queued.", registry=registry)
        self.cached_tokens = Counter("sut_cached_prompt_tokens", "From the prefix cache.", registry=registry)
        self.output_tokens = Counter("sut_output_tokens", "Generated for clients.", registry=registry)
        self._open = Gauge("sut_open_answers", "Answers that run or wait.", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"sut_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.ttft = seconds("time_to_first_token", "From a request's arrival.")
        self.tpot = seconds("time_per_output_token", "A completed request's mean, after its first token.")
        self.latency = seconds("request_duration", "Of completed requests.")

    def watch_open(self, count: Callable[[], int]) -> None:
        self._open.set_function(count)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def total(self, name: str, **labels: str) -> int:
        return int(self._registry.get_sample_value(f"sut_{name}_total", labels) or 0)

    def outcomes(self) -> dict[str, int]:
        return {outcome: self.total("requests", outcome=outcome) for outcome in OUTCOMES}
