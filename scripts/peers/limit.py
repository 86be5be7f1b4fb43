"""The least time that a workload can take on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sut.engine.kernels.cpu import VALUE_BYTES, CpuKernels
from sut.engine.models.config import ModelConfig


@dataclass(frozen=True)
class Peaks:
    operations: float  # per second, of the dtype's multiply instruction
    bandwidth: float  # bytes per second

    @classmethod
    def measure(cls, kernels: CpuKernels) -> Peaks:
        return cls(kernels.peak_operations(), kernels.peak_bandwidth())


def prefill_operations(model: ModelConfig, prompt: int) -> float:
    """Linear layers and causal attention. Of most tokens, the last layer needs only keys and values."""
    last_layer = model.layer_parameters / model.layers - 2 * model.hidden * model.kv_heads * model.head_dim
    linear = prompt * model.layer_parameters - (prompt - 1) * last_layer + model.vocab * model.hidden
    return 2 * linear + 2 * (model.layers - 1) * model.heads * model.head_dim * prompt * (prompt + 1)


def decode_weights(model: ModelConfig) -> int:
    return model.layer_parameters + model.vocab * model.hidden


def decode_kv_values(model: ModelConfig, prompt: int, output: int) -> float:
    """The keys and values that all of a sample's decode steps read."""
    return (output - 1) * (prompt + output / 2) * 2 * model.layers * model.kv_heads * model.head_dim


def best_tokens_per_second(
    model: ModelConfig, dtype: str, peaks: Peaks, lengths: Sequence[tuple[int, int]], one_at_a_time: bool
) -> float:
    """Matmuls at the instruction's peak, and what decode must read at memory speed. Nothing else costs."""
    per_value = VALUE_BYTES[dtype] / peaks.bandwidth
    per_weight = max(2 / peaks.operations, per_value if one_at_a_time else 0)
    seconds = sum(
        prefill_operations(model, prompt) / peaks.operations
        + (output - 1) * decode_weights(model) * per_weight
        + decode_kv_values(model, prompt, output) * per_value
        for prompt, output in lengths
    )
    return sum(output for _, output in lengths) / seconds
