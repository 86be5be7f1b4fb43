"""Finds room for a transformers model: on one GPU, or over several when it does not fit one."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
import transformers

from qsl import InputError
from sut.engine.config import EngineConfig
from sut.engine.devices.cuda import Cuda
from sut.engine.hf.loader import load_model
from sut.engine.kernels.cuda.gpu import Gpu
from sut.engine.weights.compression import is_compressed
from sut.model_files import ModelFiles, first_line

WEIGHT_SHARE = 0.85  # of a GPU's free memory. The rest is for a batch's KV cache and activations.


def _outline(files: ModelFiles, dtype: str, random_weights: bool) -> tuple[Any, int]:
    """The model without values, and the bytes that it will take. A quantised one is sized by its files."""
    outline = load_model(files, dtype, random_weights=True, device_map="meta")
    if is_compressed(files.settings) and not random_weights:
        return outline, sum(path.stat().st_size for path in files.weight_files)
    return outline, outline.get_memory_footprint()


def _smaller(dtype: str) -> str:
    return "--dtype bfloat16 or " * (dtype == "float32") + "a smaller model"


def _place(
    outline: Any, needed: int, dtype: str, device: Cuda, assume_idle: bool = False
) -> dict[str, int] | None:
    """A GPU for each block, or None if all fit on one."""
    gpu = device.gpu
    free = [gpu.total_bytes if assume_idle else device.free_bytes()]
    if needed > WEIGHT_SHARE * free[0] and device.may_spread:
        free = gpu.total_bytes_of_all() if assume_idle else gpu.free_bytes_of_all()
    if len(free) == 1 and needed < free[0]:
        return None
    blocks = _spread(outline, free) if needed < WEIGHT_SHARE * sum(free) else None
    if blocks is None:
        others = "" if device.may_spread else ", or every GPU with --device cuda"
        raise InputError(
            f"In {dtype} the weights need {needed / 2**30:.1f} GiB and room to work, and "
            f"{sum(free) / 2**30:.1f} GiB are free on {len(free)} GPU{'s' * (len(free) > 1)}. "
            f"Use {_smaller(dtype)}{others}."
        )
    return blocks


def check_room(config: EngineConfig, files: ModelFiles, replicas: int | None) -> None:
    """Refuses a model that cannot be built or cannot fit, unless finding that out would need a download."""
    device, dtype, random_weights = config.device, config.dtype, config.random_weights
    if is_compressed(files.settings) and not (random_weights or files.is_local):
        return
    try:
        outline, needed = _outline(files, dtype, random_weights)
    except ValueError as error:
        raise InputError(f"The model {files.name} cannot be built: {first_line(error)}") from error
    except (RuntimeError, NotImplementedError):  # some models' constructors need real values
        return
    if isinstance(device, Cuda):
        _place(outline, needed, dtype, device, assume_idle=True)
    # Weights that are used as they are stored stay mapped from their files, and may exceed the memory.
    elif (random_weights or dtype != files.stored_dtype) and needed > (
        free := device.expected_bytes(replicas)
    ):
        raise InputError(
            f"In {dtype} the weights need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free. "
            f"Use {_smaller(dtype)}."
        )


def load_on_gpus(files: ModelFiles, dtype: str, random_weights: bool, device: Cuda) -> Any:
    # cuDNN's attention builds a plan for each new length, which here means at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    outline, needed = _outline(files, dtype, random_weights)
    attention, blocks = _best_attention(outline, dtype, device.gpu), _place(outline, needed, dtype, device)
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
