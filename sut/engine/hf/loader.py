"""Loads a model with transformers, and refuses what that would pass over with a warning."""

from __future__ import annotations

import pickle
from typing import Any

import torch
import transformers

from qsl import InputError
from sut.engine.weights.checkpoint import WEIGHT_SCALE, Safetensors
from sut.engine.weights.compression import MODELOPT, is_compressed, quant_method, unread_quantisation
from sut.model_files import ModelFiles, first_line


def require_causal_model(files: ModelFiles) -> None:
    if type(files.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not files.trust_remote_code:
        raise InputError(f"{files.name} is a {files.config.model_type} model, not a causal language model.")


def require_quantiser(files: ModelFiles, random_weights: bool) -> None:
    """Refuses a quantised checkpoint that transformers would not run as it is stored."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

    if not is_compressed(files.settings):
        return
    method = quant_method(files.settings)
    if random_weights:
        raise InputError(
            f"{files.name} is quantised by {method}, and transformers' random weights would be dense, so "
            "their speed would not be this model's. Drop --random-weights, or give an unquantised model."
        )
    if method == MODELOPT:
        advice = (
            "Use a serving engine"
            if unread_quantisation(files.settings)
            else "Only the native engine and serving engines such as vLLM read them"
        )
        raise InputError(
            f"ModelOpt quantised the weights of {files.name}, which transformers cannot load. {advice}."
        )
    if method not in (*AUTO_QUANTIZER_MAPPING, "bitsandbytes"):  # it would only warn, and skip the scales
        raise InputError(
            f"{files.name} is quantised by {method}, which transformers lacks. Use a serving engine."
        )
    if stated := files.settings.get("quantization_config"):
        try:
            AutoHfQuantizer.from_config(dict(stated), pre_quantized=True).validate_environment(
                device_map=None
            )
        except ImportError as error:
            raise InputError(f"The weights of {files.name} cannot be loaded: {first_line(error)}") from error
        except Exception:  # the rest depends on the arguments of loading, which will name it
            return


def load_model(files: ModelFiles, dtype: str, random_weights: bool = False, **placement: Any) -> Any:
    """`placement` goes to `from_pretrained`: device_map, attn_implementation."""
    transformers.utils.logging.disable_progress_bar()
    require_causal_model(files)
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    settings = {keyword: getattr(torch, dtype), "trust_remote_code": files.trust_remote_code} | placement
    if random_weights:
        torch.manual_seed(0)
        device = settings.pop("device_map", None)  # from_config takes none
        with torch.device("cpu" if device is None else device):
            return transformers.AutoModelForCausalLM.from_config(files.config, **settings).eval()
    if files.weight_files[0].suffix == ".safetensors":
        Safetensors(files.weight_files).require_scales()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder,
            config=files.config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **settings,
        )
    except torch.OutOfMemoryError:
        raise  # no fault of the checkpoint's
    except (EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"The weights of {files.name} are truncated, a Git LFS pointer, or hold more than tensors."
        ) from error
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"The weights of {files.name} cannot be loaded: {first_line(error)}") from error
    unread = set(report["unexpected_keys"])
    for name in sorted(filter(WEIGHT_SCALE.search, unread)):
        if f"{name.rpartition('.')[0]}.weight" not in unread:  # else the whole layer is unused, as MTP's is
            raise InputError(
                f"The checkpoint of {files.name} is quantised in a way that transformers does not follow: "
                f"it would drop its scales, such as {name}."
            )
    _require_whole_blocks(files, model)
    # transformers fills these with random numbers and only warns.
    for key, fault in (
        ("missing_keys", "lacks"),
        ("mismatched_keys", "has another shape than config.json for"),
    ):
        if names := sorted(map(str, report[key])):
            raise InputError(
                f"The checkpoint of {files.name} {fault} {len(names)} weights, such as {names[0]}."
            )
    return model


def _require_whole_blocks(files: ModelFiles, model: Any) -> None:
    """To expand FP8, transformers makes all blocks equal, though the last may be short."""
    block = (files.settings.get("quantization_config") or {}).get("weight_block_size")
    if not block or any(weight.dtype == torch.float8_e4m3fn for weight in model.parameters()):
        return
    stored = Safetensors(files.weight_files)
    for scale in (name for name in stored.names() if name.endswith("_scale_inv")):
        sides = stored.shape(name := scale.removesuffix("_scale_inv"))[-2:]
        if any(side > size and side % size for side, size in zip(sides, block, strict=True)):
            raise InputError(
                f"{name} of {files.name} does not divide into its blocks, and transformers would misplace "
                "its scales. Use the native engine or a serving engine."
            )
