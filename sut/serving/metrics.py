"""What a server has done, for Prometheus and for its result."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sut.backends.occupancy import Occupancy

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
        self.cache_hits = Counter("sut_cache_hits", "Requests that had cached tokens.", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"sut_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.ttft = seconds("time_to_first_token", "From a request's arrival.")
        self.tpot = seconds("time_per_output_token", "A completed request's mean, after its first token.")
        self.latency = seconds("request_duration", "Of completed requests.")

    def text(self, open_answers: int, occupancy: Occupancy) -> bytes:
        now, running = CollectorRegistry(), min(occupancy.running, open_answers)  # a report may lag
        for name, meaning, value in (
            ("open_answers", "Answers that run or wait.", open_answers),
            ("running_answers", "In the SUT's batch.", running),
            ("waiting_answers", "For a place in the batch.", open_answers - running),
            ("kv_cache_usage_ratio", "The share that running answers hold.", occupancy.kv_share),
        ):
            if value is not None:
                Gauge(f"sut_{name}", meaning, registry=now).set(value)
        return generate_latest(self._registry) + generate_latest(now)

    def total(self, name: str, **labels: str) -> int:
        return int(self._registry.get_sample_value(f"sut_{name}_total", labels) or 0)

    def outcomes(self) -> dict[str, int]:
        return {outcome: self.total("requests", outcome=outcome) for outcome in OUTCOMES}
