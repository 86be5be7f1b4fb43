"""What config.json says of a quantised or pruned checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qsl import InputError
from sut.engine.sparsity import is_pruned

COMPRESSED_TENSORS, MODELOPT, FP8, MXFP4 = METHODS = ("compressed-tensors", "modelopt", "fp8", "mxfp4")
# ModelOpt's FP8 algorithms, with the channels and columns that share a scale.
MODELOPT_BLOCKS = {"FP8": (None, None), "FP8_PER_CHANNEL_PER_TOKEN": (1, None), "FP8_PB_WO": (128, 128)}
# The keys that tell a method where no quant_method does. Without any, it is compressed-tensors.
_BY_KEY = {
    "quant_algo": MODELOPT,
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "bits": "an unnamed method",
}
BITMASK_FORMATS = ("dense", "sparse-bitmask", "sparse-24-bitmask")
STRATEGIES = ("tensor", "channel", "group", "block")
# By the weights' type and bits and the activations' bits: the name, our dtype, and the formats that hold it.
_FP8 = ("FP8", "fp8", ("float-quantized", "naive-quantized"))
SCHEMES = {
    ("int", 8, 8): ("W8A8", "int8", ("int-quantized", "naive-quantized")),
    ("int", 4, 16): ("W4A16", "int4", ("pack-quantized",)),
    ("float", 8, 8): _FP8,
    ("float", 8, 16): _FP8,
}


def _stated(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    places = [settings, *([nested] if isinstance(nested := settings.get("text_config"), Mapping) else [])]
    keys = "quantization_config", "compression_config"
    stated: Any = next((place[key] for place in places for key in keys if place.get(key)), {})
    if not isinstance(stated, Mapping):
        raise InputError("The quantization_config in config.json is malformed: it is no JSON object.")
    return stated or (mlx if isinstance(mlx := settings.get("quantization"), Mapping) else {})


def is_compressed(settings: Mapping[str, Any]) -> bool:
    return bool(_stated(settings))


def quant_method(settings: Mapping[str, Any]) -> str:
    """Which library quantised the checkpoint. Older files show that only by their keys."""
    stated = _stated(settings)
    if named := stated.get("quant_method") or stated.get("quant_library"):
        return MODELOPT if str(named).lower().startswith(MODELOPT) else str(named).lower()
    return next((method for key, method in _BY_KEY.items() if stated.get(key)), COMPRESSED_TENSORS)


def _modelopt_algorithm(stated: Mapping[str, Any]) -> str:
    nested = stated.get("quantization")
    return str((nested if isinstance(nested, Mapping) else stated).get("quant_algo")).upper()


def unread_quantisation(settings: Mapping[str, Any]) -> str | None:
    """Why the checkpoint is left to other engines, if it is."""
    if (method := quant_method(settings)) not in METHODS:
        return f"of quantised checkpoints it reads {', '.join(METHODS)}, and this is {method}"
    if method == MODELOPT and (algorithm := _modelopt_algorithm(_stated(settings))) not in MODELOPT_BLOCKS:
        return f"of ModelOpt's checkpoints it reads those in FP8, and this is {algorithm}"
    if method == MXFP4 and settings.get("model_type") != "gpt_oss":
        return "it reads MXFP4 only in gpt-oss's experts"
    return None


def _share_of_zeros(pruning: Mapping[str, Any]) -> float:
    stated = float(pruning.get("global_sparsity") or 0)
    return stated / 100 if stated > 1 else stated  # older files give a percentage


def states_pruning(settings: Mapping[str, Any]) -> bool:
    """llm-compressor has also written a sparsity_config for the zeros that rounding leaves."""
    stated = _stated(settings)
    pruning, groups = stated.get("sparsity_config") or {}, (stated.get("config_groups") or {}).values()
    int4 = any((group.get("weights") or {}).get("num_bits") == 4 for group in groups)
    return pruning.get("format", "dense") != "dense" or is_pruned([(1, _share_of_zeros(pruning))], int4)


def refusal(what: str) -> InputError:
    return InputError(
        f"The checkpoint uses {what}, which the native engine lacks. Of {COMPRESSED_TENSORS} it reads W8A8, "
        "W4A16, FP8 and the two bitmask formats. With that library, --engine transformers may run it."
    )


@dataclass(frozen=True)
class Compression:
    name: str
    dtype: str | None  # None if the weights are only pruned
    sparsity: float  # the share of zeros that the config states
    symmetric: bool
    blocks: tuple[tuple[int | None, int | None], ...]  # channels and columns that share a scale; None: all
    two_of_four: bool = False  # whether it states that at most two of every four columns hold a weight

    @property
    def int4_group(self) -> int | None:
        """The fewest columns that share a scale of 4-bit weights. 0 is all of them."""
        return math.gcd(*(columns or 0 for _, columns in self.blocks)) if self.dtype == "int4" else None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Compression | None:
        """`settings` are config.json's."""
        stated, method = _stated(settings), quant_method(settings)
        if not stated or unread_quantisation(settings):
            return None
        try:
            if method == MXFP4:
                return cls("MXFP4", MXFP4, 0, True, ())
            if method == MODELOPT:
                return cls("FP8", "fp8", 0, True, (MODELOPT_BLOCKS[_modelopt_algorithm(stated)],))
            if method == FP8:
                sizes = stated.get("weight_block_size")
                block = _block({"strategy": "block" if sizes else "tensor", "block_structure": sizes})
                return cls("FP8", "fp8", 0, True, (block,))
            return cls._read(stated, states_pruning(settings))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"The quantization_config in config.json is malformed: {error!r}.") from error

    @classmethod
    def _read(cls, stated: Mapping[str, Any], pruned: bool) -> Compression:
        pruning, groups = stated.get("sparsity_config") or {}, (stated.get("config_groups") or {}).values()
        if stated.get("transform_config"):
            raise refusal("a transform_config")
        if pruning.get("format", "dense") not in BITMASK_FORMATS:
            raise refusal(f"the format {pruning['format']}")
        groups = [{**group, "format": group.get("format") or stated.get("format")} for group in groups]
        groups = [group for group in groups if group.get("weights")]
        kinds = set(map(_kind, groups))
        if len(kinds) > 1:
            raise refusal(f"mixed-precision ({' with '.join(sorted(name for name, _ in kinds))})")
        name, dtype = kinds.pop() if kinds else ("", None)
        return cls(
            name=" and ".join(filter(None, [name, "pruned" if pruned else ""])),
            dtype=dtype,
            sparsity=_share_of_zeros(pruning),
            symmetric=all(group["weights"].get("symmetric", True) for group in groups),
            blocks=tuple(_block(group["weights"]) for group in groups),
            two_of_four=pruning.get("sparsity_structure") == "2:4",
        )


def _kind(group: Mapping[str, Any]) -> tuple[str, str]:
    weights = group["weights"]
    key = weights["type"], weights["num_bits"], (group.get("input_activations") or {}).get("num_bits", 16)
    name, dtype, formats = SCHEMES.get(key, ("", "", ()))
    if group["format"] not in formats:
        raise refusal("W{1}A{2} {0} in the format {3}".format(*key, group["format"]))
    if weights["strategy"] not in STRATEGIES:
        raise refusal(f"scales by {weights['strategy']}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise refusal("actorder by group (weight_g_idx)")
    return name, dtype


def _block(weights: Mapping[str, Any]) -> tuple[int | None, int | None]:
    if weights["strategy"] == "block":
        channels, columns = weights["block_structure"]
        return int(channels), int(columns)
    if weights["strategy"] == "group":
        return 1, max(int(weights["group_size"]), 0) or None  # -1 is a whole channel
    return (1 if weights["strategy"] == "channel" else None), None
