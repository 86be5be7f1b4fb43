"""The precision in which a run held its weights, for a submission of either suite."""

from __future__ import annotations

from typing import Any

from sut.engine.weights.compression import MXFP4, is_compressed, quant_method
from sut.records.result import RunResult

LIBRARIES = ("transformers", "optimum-habana")  # the engines that leave loading to transformers


def held_precision(result: RunResult, settings: dict[str, Any]) -> str | None:
    """A run's `dtype` does not cover weights that stay as the checkpoint with these `settings` has them."""
    if result.engine in LIBRARIES and is_compressed(settings):
        return f"as stored by {quant_method(settings)}, and otherwise {result.dtype}"
    if result.engine == "native" and quant_method(settings) == MXFP4:
        return f"{MXFP4} for the experts, and otherwise {result.dtype}"
    return result.dtype
