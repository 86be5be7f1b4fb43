"""Finding the highest rate at which a run is VALID."""

from sut.commands.tune.command import tune
from sut.records.tune import Tuning

__all__ = ["Tuning", "tune"]
