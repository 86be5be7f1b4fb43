"""What a user asks of a command."""

from sut.options.flag import Flag, choose, flags_of
from sut.options.generation import BenchOptions, GenerateOptions
from sut.options.run import DTYPES, ENGINES, KV_DTYPES, SCENARIOS, RunOptions

__all__ = [
    "DTYPES",
    "ENGINES",
    "KV_DTYPES",
    "SCENARIOS",
    "BenchOptions",
    "Flag",
    "GenerateOptions",
    "RunOptions",
    "choose",
    "flags_of",
]
