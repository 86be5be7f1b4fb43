"""What a user asks of a command."""

from sut.options.generation import BenchOptions, GenerateOptions
from sut.options.run import DTYPES, ENGINES, KV_DTYPES, ROUNDS, SCENARIOS, RunOptions, choose

__all__ = [
    "DTYPES",
    "ENGINES",
    "KV_DTYPES",
    "ROUNDS",
    "SCENARIOS",
    "BenchOptions",
    "GenerateOptions",
    "RunOptions",
    "choose",
]
