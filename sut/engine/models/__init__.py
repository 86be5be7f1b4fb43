"""The model families of the native engine, and the one decoder that runs them all."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from qsl import InputError
from sut.engine.models.config import ModelConfig, Unsupported
from sut.engine.models.deepseek import DeepseekV3
from sut.engine.models.family import Family
from sut.engine.models.gemma import Gemma3, Gemma4, Gemma4Unified
from sut.engine.models.gpt_oss import GptOss
from sut.engine.models.granite import Granite, GraniteMoe
from sut.engine.models.llama import Llama
from sut.engine.models.mistral import Mistral, Mixtral
from sut.engine.models.phi import Phi3
from sut.engine.models.qwen import Qwen2, Qwen3, Qwen3Moe
from sut.engine.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from sut.engine.models.smollm import SmolLM3
from sut.engine.weights.compression import unread_quantisation

# By config.json's model_type.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "gpt_oss": GptOss,
    "deepseek_v3": DeepseekV3,
    **dict.fromkeys(["gemma3", "gemma3_text"], Gemma3),
    **dict.fromkeys(["gemma4", "gemma4_text"], Gemma4),
    **dict.fromkeys(["gemma4_unified", "gemma4_unified_text"], Gemma4Unified),
    "phi3": Phi3,
    "smollm3": SmolLM3,
}


def read_config(settings: Mapping[str, Any]) -> ModelConfig:
    """From config.json's keys. Raises Unsupported for a sound model that the native engine cannot run."""
    if (model_type := str(settings.get("model_type"))) not in FAMILIES:
        raise Unsupported(f"it runs {', '.join(FAMILIES)} models, and this is {model_type}")
    if obstacle := unread_quantisation(settings):
        raise Unsupported(obstacle)
    if isinstance(text := settings.get("text_config"), Mapping):  # of a model that also reads images
        settings = {key: settings[key] for key in ["tie_word_embeddings"] if key in settings} | dict(text)
    try:
        return FAMILIES[model_type].model_validate(settings).to_config()
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "its RoPE"
        raise InputError(f"The model's config.json cannot be used: {where}: {fault['msg']}.") from error
