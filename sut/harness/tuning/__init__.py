"""Finding the highest rate at which a run is VALID."""

from sut.harness.tuning.command import tune
from sut.records.tuning import Tuning

__all__ = ["Tuning", "tune"]
