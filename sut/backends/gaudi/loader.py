"""Puts the model on a card, or its share of it through Habana's DeepSpeed. Runs in the card's process."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qsl import InputError
from sut.backends.gaudi.quant_config import QuantConfig
from sut.model_files import ModelFiles, first_line

if TYPE_CHECKING:
    import torch

_SOURCES = {
    "habana_frameworks.torch.core": "It comes with Intel's Gaudi software.",
    "optimum.habana": "Install llm-sut's `gaudi` extra, in the environment of Intel's habana-torch-plugin.",
    "neural_compressor.torch.quantization": "It comes with Intel's Gaudi software.",
    "deepspeed": "--tensor-parallel needs Habana's fork, github.com/HabanaAI/DeepSpeed.",
}
_SCOPED_ALL_REDUCE = ("llama", "falcon", "qwen2", "starcoder2", "gemma")  # their layers reduce for themselves


@dataclass(frozen=True)
class Loading:
    model: str
    dtype: str  # before any quantising
    random_weights: bool
    quant_config: QuantConfig | None
    cards: int
    rendezvous: Path  # a file where the ranks meet, so that no port is needed


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, IndexError) as error:  # optimum-habana indexes the output of `pip list | grep`
        raise InputError(
            f"--device hpu needs {module}, which cannot be imported ({first_line(error)}). {_SOURCES[module]}"
        ) from error


def check(loading: Loading) -> ModelFiles:
    """Refuses missing software, too few cards and a model without static shapes. Reads no weights."""
    require("habana_frameworks.torch.core")
    from habana_frameworks.torch import hpu

    if (found := hpu.device_count()) < loading.cards:
        raise InputError(f"Gaudi cards needed: {loading.cards}. The driver shows {found}; see hl-smi.")
    require("optimum.habana")
    from optimum.habana.checkpoint_utils import model_is_optimized
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()
    files = ModelFiles(loading.model)  # only now, because the patches replace config classes too
    if not model_is_optimized(files.config):
        raise InputError(
            f"optimum-habana has no static shapes for {files.config.model_type} models, so {files.name} "
            "would be compiled again for every token."
        )
    if loading.quant_config:
        require("neural_compressor.torch.quantization")
    if loading.cards > 1:
        require("deepspeed")
    return files


def load(loading: Loading) -> Any:
    files = check(loading)
    core = require("habana_frameworks.torch.core")
    from habana_frameworks.torch import hpu

    if loading.quant_config:
        core.hpu_set_env()
    if loading.cards > 1:
        model = _quantise(_split(files, loading), loading)
    else:
        model = hpu.wrap_in_hpu_graph(_quantise(_whole(files, loading), loading).eval().to("hpu"))
    if loading.quant_config:
        core.hpu_initialize(model, mark_only_scales_as_const=True)
    return model


def _whole(files: ModelFiles, loading: Loading) -> Any:
    from sut.engine.hf.loader import load_model

    return load_model(files, loading.dtype, loading.random_weights, attn_implementation="eager")


def _quantise(model: Any, loading: Loading) -> Any:
    if not loading.quant_config:
        return model
    compressor = require("neural_compressor.torch.quantization")
    config = compressor.FP8Config.from_json_file(str(loading.quant_config.path))
    return (compressor.prepare if loading.quant_config.measures else compressor.convert)(model, config)


def _split(files: ModelFiles, loading: Loading) -> Any:
    import torch
    import transformers
    from optimum.habana.checkpoint_utils import get_ds_injection_policy, model_on_meta

    from sut.engine.weights.checkpoint import Safetensors

    deepspeed, config, dtype = require("deepspeed"), files.config, getattr(torch, loading.dtype)
    deepspeed.init_distributed(
        dist_backend="hccl",
        auto_mpi_discovery=False,
        init_method=f"file://{loading.rendezvous}",
        rank=int(os.environ["RANK"]),
        world_size=loading.cards,
    )
    shards = [] if loading.random_weights else files.weight_files
    source = {}
    if model_on_meta(config) and shards and shards[0].suffix == ".safetensors":
        # Each rank then reads one shard at a time, where all would otherwise hold the whole model at once.
        with deepspeed.OnDevice(dtype=dtype, device="meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, torch_dtype=dtype, attn_implementation="eager"
            )
        stored = Safetensors(shards)
        for name, parameter in model.named_parameters():
            stored.reader(name, tuple(parameter.shape))  # DeepSpeed leaves a missing weight uninitialised
        source["checkpoint"] = {"type": "ds_model", "checkpoints": list(map(str, shards)), "version": 1.0}
    else:
        model = _whole(files, loading)
    model = deepspeed.init_inference(
        model.eval(),
        dtype=dtype,
        tensor_parallel={"tp_size": loading.cards},
        enable_cuda_graph=True,  # HPU graphs, in this fork
        injection_policy=get_ds_injection_policy(config),
        **source,
    ).module
    if config.model_type in _SCOPED_ALL_REDUCE:
        _scope_all_reduces(model)
    return model


def _scope_all_reduces(model: torch.nn.Module) -> None:
    from deepspeed.module_inject.layers import LinearAllreduce
    from optimum.habana.transformers.models.modeling_all_models import ScopedLinearAllReduce

    for name, module in list(model.named_modules()):
        # lm_head's class derives from this one, and no layer would reduce for it.
        if type(module) is LinearAllreduce:
            model.set_submodule(name, ScopedLinearAllReduce(mod=module))
