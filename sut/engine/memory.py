"""Whether the weights and the KV cache fit. `sut check` and loading ask the same questions."""

from qsl import InputError
from sut.engine.config import NativeConfig
from sut.engine.models.config import ModelConfig

MIB, GIB = 2**20, 2**30


def require_weights(config: NativeConfig, model: ModelConfig, free: int) -> int:
    """Returns the bytes that will be left."""
    if (needed := config.device.weight_bytes(model, config.dtype)) > free:
        raise InputError(
            f"In {config.dtype} the weights need {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free. "
            f"Use a smaller --dtype or model{config.device.advice_for_large_models}."
        )
    return free - needed


def page_bytes(config: NativeConfig) -> int:
    """One page in every layer, a draft model's included."""
    return sum(model.layers * config.device.page_bytes(model, config.kv_dtype) for model in config.models)


def kv_pages(config: NativeConfig, free: int) -> int:
    """The size of the KV cache, given the bytes that are free once the weights are loaded."""
    device = config.device
    sampled_rows = min(config.batch_size * config.block_size, config.step_tokens)
    spare = free - device.working_bytes(config.model, config.dtype, config.step_tokens, sampled_rows)
    kv_bytes = int(min(device.kv_share * max(spare, 0), config.kv_limit))
    longest_pages = -(-config.longest // device.page_tokens)
    if kv_bytes < (needed := longest_pages * page_bytes(config)):
        raise InputError(
            f"The longest sample ({config.longest:,} tokens with its output) needs {needed / MIB:,.1f} MiB "
            f"of KV cache, and {kv_bytes / MIB:,.1f} MiB are allowed or free. Lower --max-new-tokens or "
            "--kv-dtype."
        )
    return min(kv_bytes // page_bytes(config), (longest_pages + 1) * config.batch_size)
