"""A model's precision and context, from the several places in which a checkpoint may state them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qsl import InputError

# By torch's names and by those of safetensors. No engine runs float64, and float32 is the nearest.
_DTYPES = {
    **dict.fromkeys(["float32", "float", "F32", "float64", "double", "F64"], "float32"),
    **dict.fromkeys(["float16", "half", "F16"], "float16"),
    **dict.fromkeys(["bfloat16", "BF16"], "bfloat16"),
}


def first_float(names: Iterable[object]) -> str | None:
    return next(filter(None, (_DTYPES.get(str(name).removeprefix("torch.")) for name in names)), None)


def named_dtype(settings: Mapping[str, Any]) -> str | None:
    return first_float(settings.get(key) for key in ("dtype", "torch_dtype"))


def types_in_file(path: Path) -> dict[str, object]:
    """Those of a weight file's tensors, by name. It reads no values."""
    try:
        if path.suffix == ".safetensors":
            from safetensors import safe_open

            with safe_open(path, "numpy") as file:
                return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        else:
            import torch

            return {name: each.dtype for name, each in torch.load(path, "meta", weights_only=True).items()}
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def types_on_hub(model: str, file: str, revision: str | None) -> dict[str, object]:
    """The same, from the header of a safetensors file that has not been downloaded."""
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        tensors = parse_safetensors_file_metadata(model, file, revision=revision).tensors
    except Exception as error:
        raise InputError(f"The header of {file} in {model} cannot be read: {error}") from error
    return {name: tensors[name].dtype for name in sorted(tensors)}


def stretched_context(stated: int, settings: Mapping[str, Any]) -> int:
    """People add RoPE scaling to a config.json and leave max_position_embeddings as it was."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not (isinstance(rope, dict) and isinstance(factor := rope.get("factor"), int | float)):
        return stated
    # Llama 3's factor is no multiple of any context, and Gemma 3's is for some layers only.
    stretches = rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic")
    if not stretches or str(settings.get("model_type")).startswith("gemma3"):
        return stated
    original = rope.get("original_max_position_embeddings")
    return max(stated, int(factor * (original if isinstance(original, int) else stated)))
