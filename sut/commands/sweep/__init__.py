"""`sut sweep`: throughput against latency, and the configuration that serves a traffic best."""
