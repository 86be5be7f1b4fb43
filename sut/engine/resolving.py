"""Decides what will run, and refuses what cannot. It reads config files, and never weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from qsl import InputError
from sut.engine import memory
from sut.engine.config import EngineConfig, NativeConfig
from sut.engine.devices.base import Device, default_kv_dtype
from sut.engine.kernels.formats import LEAST_GROUP
from sut.engine.models import read_config
from sut.engine.models.config import ModelConfig, Unsupported
from sut.engine.speculative.kinds import resolve_draft
from sut.engine.weights.compression import MXFP4, Compression
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.progress import Watcher
from sut.request import StopRules

FLOAT_DTYPES = ("float32", "bfloat16", "float16")  # all that the transformers engine has


@dataclass(frozen=True)
class Traffic:
    """What the engine will be asked."""

    rules: StopRules
    prompt_lengths: np.ndarray = field(repr=False)
    tpot: float | None = None  # the Server limit, in seconds

    @property
    def longest(self) -> int:
        """Tokens of a prompt with its output."""
        return int(self.prompt_lengths.max()) + self.rules.max_new_tokens


def resolve_config(
    options: RunOptions,
    files: ModelFiles,
    device: Device,
    traffic: Traffic,
    watcher: Watcher | None = None,
    padded_batch: int = 16,
) -> EngineConfig:
    """The native engine where it can be used, and otherwise transformers, in batches of `padded_batch`."""
    watcher, stored = watcher or Watcher(), files.stored_dtype
    dtype = stored if options.dtype == "auto" else options.dtype
    device.check_dtypes(options.dtype, options.kv_dtype)
    if dtype not in (choices := (*FLOAT_DTYPES, *device.quantised_dtypes)):
        raise InputError(
            f"On {device.name} --dtype is one of {', '.join(choices)}, not {dtype}. Set --dtype or --device."
        )
    if not options.random_weights:
        files.check_weights()
    if options.engine != "transformers":
        try:
            model = _native_model(options, files, device, traffic)
            if missing := device.kernel_obstacle():
                raise Unsupported(missing)
        except Unsupported as obstacle:
            if options.engine == "native" or dtype not in FLOAT_DTYPES or _native_flag(options):
                flag = _native_flag(options) or ("This run" if dtype in FLOAT_DTYPES else f"--dtype {dtype}")
                raise InputError(
                    f"{flag} needs the native engine, which cannot be used: {obstacle}."
                ) from None
            watcher.notice(
                f"Using the slower transformers engine. The native engine cannot be used: {obstacle}."
            )
        else:
            return _native(options, files, device, traffic, model, dtype, watcher)
    _check_transformers(options, files, dtype)
    # Each beam has a KV cache of its own.
    batch_size = options.batch_size or max(1, padded_batch // traffic.rules.decoding.beams)
    return EngineConfig(
        device=device,
        dtype=dtype,
        batch_size=batch_size,
        random_weights=options.random_weights,
        longest=traffic.longest,
    )


def check_memory(config: EngineConfig, files: ModelFiles, replicas: int | None = None) -> None:
    """Refuses now what loading would find too large."""
    if isinstance(config, NativeConfig):
        room = config.device.expected_bytes(replicas)
        memory.kv_pages(config, memory.require_weights(config, config.model, room))
    else:
        from sut.engine.hf.placement import check_room

        check_room(config, files, replicas)


def _native_flag(options: RunOptions) -> str | None:
    """One that was given, and that only the native engine follows."""
    return "--draft" if options.draft else "--prefix-cache" if options.prefix_cache else None


def _native_model(options: RunOptions, files: ModelFiles, device: Device, traffic: Traffic) -> ModelConfig:
    if options.dtype == "float16" and not device.has_float16:
        raise Unsupported("it has no float16 kernels")
    if traffic.rules.decoding.method == "beams":
        raise Unsupported("this run asks for beams, which it lacks")
    if not options.random_weights and not files.has_safetensors:
        raise Unsupported("it reads only safetensors checkpoints")
    model = read_config(files.settings)
    if obstacle := device.model_obstacle(model):
        raise Unsupported(obstacle)
    if model.rope.rope_type == "dynamic" and traffic.longest > (
        context := model.rope.max_position_embeddings
    ):
        raise Unsupported(f"it lacks dynamic RoPE beyond {context:,} tokens")
    return model


def _check_transformers(options: RunOptions, files: ModelFiles, dtype: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise InputError(
            f"Only the native engine runs {dtype}. Drop --engine transformers, or change --dtype."
        )
    if flag := _native_flag(options):
        raise InputError(f"{flag} needs the native engine. Drop it, or --engine transformers.")
    refuse_kv_flags(options, dtype, "The transformers engine")

    from sut.engine.hf.loader import require_causal_model, require_quantiser

    require_causal_model(files)
    require_quantiser(files, options.random_weights)


def refuse_kv_flags(options: RunOptions, dtype: str, engine: str) -> None:
    """For an engine whose KV cache has the model's precision, and grows as it likes."""
    if options.kv_dtype not in ("auto", dtype):
        raise InputError(f"{engine} keeps its KV cache in {dtype}. Drop --kv-dtype {options.kv_dtype}.")
    if options.kv_memory:
        raise InputError(f"{engine} cannot cap its KV cache. Drop --kv-memory, and lower --batch-size.")
    if options.prefix_cache:
        raise InputError(f"{engine} has no prefix cache. Drop --prefix-cache.")


def _native(
    options: RunOptions,
    files: ModelFiles,
    device: Device,
    traffic: Traffic,
    model: ModelConfig,
    dtype: str,
    watcher: Watcher,
) -> NativeConfig:
    compression = Compression.of(files.settings)
    if options.dtype == "auto":
        dtype = _stored_precision(dtype, compression, device, watcher)
    if dtype == "int4" and compression and (compression.int4_group or 0) % LEAST_GROUP:
        raise InputError(
            f"The checkpoint's 4-bit weights have groups of {compression.int4_group}, and the int4 kernels "
            f"need a multiple of {LEAST_GROUP}. Use --dtype int8 or bfloat16."
        )
    if options.draft and options.random_weights and options.block_size != 1:
        if options.draft != "mtp" or options.draft_policy == "joined":
            raise InputError(
                "Random weights accept a draft far more or less often than trained ones, so the speed would "
                "be false. Drop --draft or --random-weights."
            )
        watcher.notice(
            "A random MTP head guesses nothing right, so this shows its cost and none of its gain."
        )
        # Random weights loop, which ngram would guess, and a draft that follows its chances would stop.
        options = replace(options, draft_policy="fixed")
    batch_size, step_tokens = device.step_limits(model, options.batch_size)
    device.check_model(model, dtype)
    kv_dtype = _kv_dtype(options.kv_dtype, dtype, model, device)
    draft = resolve_draft(options, files, model, dtype, kv_dtype, device) if options.draft else None
    if draft and draft.fixed:  # every sequence needs rows for its whole block
        step_tokens = device.step_limits(model, batch_size * draft.block_size)[1]
        batch_size = max(min(batch_size, step_tokens // draft.block_size), 1)
    return NativeConfig(
        device=device,
        dtype=dtype,
        batch_size=batch_size,
        random_weights=options.random_weights,
        model=model,
        compression=compression,
        draft=draft,
        rules=traffic.rules,
        kv_dtype=kv_dtype,
        kv_limit=(options.kv_memory or math.inf) * memory.GIB,
        prefix_cache=options.prefix_cache,
        longest=traffic.longest,
        length_flags=options.length_flags,
        step_tokens=step_tokens,
        busy_tokens=_busy_tokens(traffic, batch_size, step_tokens) if options.scenario == "Offline" else 0,
        tpot=traffic.tpot,
        prefill_first=options.needs.prefill_apart,
        greedy=traffic.rules.decoding.needs == ["greedy"] and not options.needs.may_sample,
        keeps_logits=options.needs.reads_logits,
    )


def _kv_dtype(asked: str, dtype: str, model: ModelConfig, device: Device) -> str:
    if asked == "auto":
        return default_kv_dtype(model, dtype)
    if asked not in device.kv_dtypes:
        raise InputError(f"On {device.name} --kv-dtype is one of {', '.join(device.kv_dtypes)}, not {asked}.")
    if model.latent and asked == "int8":
        raise InputError(
            "This model caches a latent beside a rotary key of another magnitude, and one int8 scale cannot "
            "serve both. Use --kv-dtype bfloat16."
        )
    if model.qkv_bias and asked == "fp8":
        raise InputError(
            "This model's keys have a bias, which can make a few channels so large that FP8 loses the rest. "
            "Use --kv-dtype bfloat16."
        )
    return asked


def _stored_precision(dtype: str, compression: Compression | None, device: Device, watcher: Watcher) -> str:
    """What `--dtype auto` means. `dtype` is that of the checkpoint's unquantised weights."""
    if compression and compression.dtype == MXFP4:
        watcher.notice(
            "The experts stay in MXFP4. With --dtype int8 --kv-dtype bfloat16 they meet 8-bit activations, "
            "which is faster."
        )
    elif compression and compression.dtype:
        name, quantised = compression.name, compression.dtype
        if device.multiplies(quantised):
            watcher.notice(f"The model is {name}, so it runs in {quantised}, with 8-bit activations.")
            return quantised
        watcher.notice(f"The model is {name}, which this hardware cannot multiply, so it is expanded.")
    if dtype == "float16" and not device.has_float16:
        watcher.notice("The checkpoint is float16, which the native engine holds exactly as float32.")
        return "float32"
    return dtype


def _busy_tokens(traffic: Traffic, batch_size: int, step_tokens: int) -> int:
    """What Offline keeps in the KV cache once it flows. Answers may end early, so this assumes short ones."""
    prompt, answer = traffic.prompt_lengths.mean(), min(0.75 * traffic.rules.max_new_tokens, 128)
    in_flight = min(len(traffic.prompt_lengths), batch_size, step_tokens * answer / (prompt + answer))
    return int(in_flight * (prompt + answer / 2))
