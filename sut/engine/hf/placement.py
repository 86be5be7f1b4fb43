"""Puts a transformers model on one GPU, or over several when it does not fit one."""

from __future__ import annotations

import importlib.util
from typing import Any, NamedTuple

import torch
import transformers

from qsl import InputError
from sut.engine.config import EngineConfig
from sut.engine.devices.cuda import Cuda
from sut.engine.hf.loading import load_model
from sut.engine.kernels.cuda.gpu import Gpu
from sut.model_files import ModelFiles

WEIGHT_SHARE = 0.85  # of a GPU's free memory. The rest is for a batch's KV cache and activations.


class Placement(NamedTuple):
    attention: dict[str, Any]  # for `from_pretrained`
    blocks: dict[str, int] | None  # a GPU for each block, or None if all fit on one


def place(files: ModelFiles, dtype: str, random_weights: bool, device: Cuda) -> Placement:
    """Reads no weights, though it needs the files of a quantised checkpoint, for their size."""
    outline = load_model(files, dtype, random_weights=True, device_map="meta")
    attention, needed = _best_attention(outline, dtype, device.gpu), outline.get_memory_footprint()
    if files.settings.get("quantization_config") and not random_weights:
        needed = sum(path.stat().st_size for path in files.weight_files)
    free = [device.free_bytes()]
    if needed > WEIGHT_SHARE * free[0] and device.may_spread:
        free = device.gpu.free_bytes_of_all()
    if len(free) == 1 and needed < free[0]:
        return Placement(attention, None)
    blocks = _spread(outline, free) if needed < WEIGHT_SHARE * sum(free) else None
    if blocks is None:
        others = "" if device.may_spread else ", or every GPU with --device cuda"
        raise InputError(
            f"In {dtype} the weights need {needed / 2**30:.1f} GiB and room to work, and "
            f"{sum(free) / 2**30:.1f} GiB are free on {len(free)} GPU{'s' * (len(free) > 1)}. "
            f"Use a smaller --dtype or model{others}."
        )
    return Placement(attention, blocks)


def check_room(config: EngineConfig, files: ModelFiles) -> None:
    """Refuses a model that fits on no GPUs, unless finding that out would need a download."""
    sized_by_files = files.settings.get("quantization_config") and not config.random_weights
    if isinstance(config.device, Cuda) and (files.is_local or not sized_by_files):
        place(files, config.dtype, config.random_weights, config.device)


def load_on_gpus(files: ModelFiles, dtype: str, random_weights: bool, device: Cuda) -> Any:
    # cuDNN's attention builds a plan for each new length, which here means at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    attention, blocks = place(files, dtype, random_weights, device)
    if blocks is None:
        if random_weights or importlib.util.find_spec("accelerate"):
            return load_model(files, dtype, random_weights, device_map=device.gpu.device, **attention)
        # Without accelerate, from_pretrained loads only into the host's memory.
        return load_model(files, dtype, **attention).to(device.gpu.device)
    if not random_weights:
        return load_model(files, dtype, device_map=blocks, **attention)
    from accelerate import dispatch_model

    return dispatch_model(load_model(files, dtype, random_weights, **attention), blocks)


def _best_attention(outline: Any, dtype: str, gpu: Gpu) -> dict[str, Any]:
    """FlashAttention where it is installed and applies. transformers' own choice is otherwise the best."""
    # Neither version has gpt-oss's attention sinks, and transformers would drop them or fetch other kernels.
    special = getattr(outline, "_compatible_flash_implementations", None) or any(
        name.endswith(".sinks") for name, _ in outline.named_parameters()
    )
    if dtype == "float32" or special or not outline._supports_flash_attn:
        return {}
    # Older models, such as GPT-Neo, have attention classes of their own, and none for version 3.
    modern = outline._supports_attention_backend
    if modern and gpu.capability[0] == 9 and transformers.utils.is_flash_attn_3_available():
        return {"attn_implementation": "flash_attention_3"}
    if gpu.capability[0] >= 8 and transformers.utils.is_flash_attn_2_available():
        return {"attn_implementation": "flash_attention_2"}
    return {}


def _spread(outline: Any, free: list[int]) -> dict[str, int] | None:
    """A GPU for each block, or None if some block finds no room."""
    if not importlib.util.find_spec("accelerate"):
        raise InputError("The model does not fit one GPU. To use several, run: pip install accelerate")
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    whole = {"no_split_module_classes": list(outline._no_split_modules or ())}
    room = {index: int(WEIGHT_SHARE * size) for index, size in enumerate(free)}
    places = infer_auto_device_map(outline, get_balanced_memory(outline, room, **whole), **whole)
    return dict(places) if set(places.values()) <= set(room) else None
