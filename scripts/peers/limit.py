"""The least time that a workload can take on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sut.engine.devices.cpu import layer_bytes
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.formats import VALUE_BYTES
from sut.engine.models.config import ModelConfig


@dataclass(frozen=True)
class Peaks:
    operations: float  # per second, of the dtype's multiply instruction
    bandwidth: float  # bytes per second

    @classmethod
    def measure(cls, kernels: CpuKernels) -> Peaks:
        # Twice, some seconds apart: a shared machine may give half its speed for all of one try.
        operations, bandwidth = kernels.peak_operations(), kernels.peak_bandwidth()
        return cls(max(operations, kernels.peak_operations()), bandwidth)


def keys_seen(model: ModelConfig, context: float) -> float:
    """By one query, in all layers together."""
    return sum(min(window or context, context) for window in model.windows)


def kv_values(model: ModelConfig, context: float) -> float:
    """The least that a sequence of this length has in the KV cache, which is also what a step reads."""
    return keys_seen(model, context) * model.kv_heads * model.head_dim * (1 if model.latent else 2)


def prefill_operations(model: ModelConfig, prompt: int) -> float:
    """Linear layers and causal attention. Of most tokens, the last layer needs only keys and values."""
    last_layer = model.active_parameters / model.layers - model.hidden * kv_values(model, 1) / model.layers
    linear = prompt * model.active_parameters - (prompt - 1) * last_layer + model.vocab * model.hidden
    pairs = sum(keys_seen(model, position + 1) for position in range(prompt)) * (1 - 1 / model.layers)
    latent = model.latent
    per_pair = latent.plain_dim + model.rotary_dim + latent.value_dim if latent else 2 * model.head_dim
    return 2 * (linear + pairs * model.heads * per_pair)


def decode_weights(model: ModelConfig) -> int:
    return model.active_parameters + model.vocab * model.hidden


def decode_bytes(model: ModelConfig, dtype: str) -> float:
    """The weights that one token reads."""
    return layer_bytes(model, dtype, model.expert_share) + model.vocab * model.hidden * VALUE_BYTES[dtype]


def best_tokens_per_second(
    model: ModelConfig, dtype: str, peaks: Peaks, lengths: Sequence[tuple[int, int]], one_at_a_time: bool
) -> float:
    """Matmuls at the instruction's peak, and what decode must read at memory speed. Nothing else costs."""
    reading = decode_bytes(model, dtype) / peaks.bandwidth if one_at_a_time else 0
    per_token = max(2 * decode_weights(model) / peaks.operations, reading)
    per_value = VALUE_BYTES[dtype] / peaks.bandwidth
    seconds = sum(
        prefill_operations(model, prompt) / peaks.operations
        + (output - 1) * (per_token + kv_values(model, prompt + output / 2) * per_value)
        for prompt, output in lengths
    )
    return sum(output for _, output in lengths) / seconds
