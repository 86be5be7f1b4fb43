"""What a user asks of a command."""

from sut.options.flag import Flag, choose, flags_of
from sut.options.generation import BenchOptions, GenerateOptions
from sut.options.run import SCENARIOS, RunOptions

__all__ = ["SCENARIOS", "BenchOptions", "Flag", "GenerateOptions", "RunOptions", "choose", "flags_of"]
