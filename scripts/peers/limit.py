"""The least time that a workload can take on this machine."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sut.engine.devices.cpu import layer_bytes
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.formats import VALUE_BYTES
from sut.engine.models.config import ModelConfig

PROBE_SECONDS = 6  # a shared host may give 60% of its speed for several seconds on end
BEATEN = "withheld, since the run was faster than the probe of this machine's peak"


@dataclass
class Peaks:
    """The best that any probe has seen. Probe both before and after a run, which then lies between them."""

    kernels: CpuKernels
    operations: float = 0  # per second, of the dtype's multiply instruction
    bandwidth: float = 0  # bytes per second

    def probe(self) -> None:
        end = time.monotonic() + PROBE_SECONDS
        while time.monotonic() < end:
            self.operations = max(self.operations, self.kernels.peak_operations())
            self.bandwidth = max(self.bandwidth, self.kernels.peak_bandwidth())


def unbeaten(limit: float, reached: float) -> float | None:
    """What a run has passed is no limit."""
    return limit if reached <= limit else None


def share_of(peak: float, reached: float, unit: str) -> str:
    share = (
        f"{reached / peak:.0%} of {peak / 1e9:.1f}" if unbeaten(peak, reached) else f"its share is {BEATEN}"
    )
    return f"{reached / 1e9:.1f} {unit} ({share})"


def keys_seen(model: ModelConfig, layer: int, context: float) -> float:
    return min(model.layer_kinds[layer].window or context, context)


def token_kv(model: ModelConfig, layer: int) -> int:
    own = model.of_layer(layer)
    return own.kv_heads * own.head_dim * (1 if model.latent else 2)


def kv_values(model: ModelConfig, context: float) -> float:
    """The least that a sequence of this length has in the KV cache, and so the least that a step reads."""
    return sum(keys_seen(model, layer, context) * token_kv(model, layer) for layer in model.kv_layers)


def prefill_operations(model: ModelConfig, prompt: int) -> float:
    """Linear layers and causal attention. Most tokens need nothing after the last keys and values."""
    last, latent, experts = model.kv_layers[-1], model.latent, model.experts
    dense = list(map(model.dense_parameters, range(model.layers)))
    routed = sum(layer < last for layer in experts.layers) / len(experts.layers) if experts else 0
    each = (
        sum(dense[:last])
        + routed * (model.active_parameters - sum(dense))
        + model.hidden * token_kv(model, last)
    )
    products = (prompt - 1) * each + decode_weights(model)
    for layer in model.kv_layers[:-1]:
        pairs = sum(keys_seen(model, layer, position + 1) for position in range(prompt))
        per_pair = (
            latent.plain_dim + model.rotary_dim + latent.value_dim
            if latent
            else 2 * model.of_layer(layer).head_dim
        )
        products += pairs * model.heads * per_pair
    return 2 * products


def decode_weights(model: ModelConfig) -> int:
    return model.active_parameters + model.vocab * model.hidden


def decode_bytes(model: ModelConfig, kernels: CpuKernels) -> float:
    """The weights that one token reads."""
    form = "int4_trellis" if kernels.dtype == "int4" and kernels.has_trellis else kernels.dtype
    return layer_bytes(model, form, model.expert_share) + model.vocab * model.hidden * VALUE_BYTES[form]


def best_tokens_per_second(
    model: ModelConfig, peaks: Peaks, lengths: Sequence[tuple[int, int]], one_at_a_time: bool
) -> float:
    """Matmuls at the instruction's peak, and what decode must read at memory speed. Nothing else costs."""
    reading = decode_bytes(model, peaks.kernels) / peaks.bandwidth if one_at_a_time else 0
    per_token = max(2 * decode_weights(model) / peaks.operations, reading)
    per_value = VALUE_BYTES[peaks.kernels.kv_dtype] / peaks.bandwidth
    seconds = sum(
        prefill_operations(model, prompt) / peaks.operations
        + (output - 1) * (per_token + kv_values(model, prompt + output / 2) * per_value)
        for prompt, output in lengths
    )
    return sum(output for _, output in lengths) / seconds
