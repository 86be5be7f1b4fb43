"""Which kind of draft `--draft` names, and whether it suits the model."""

from __future__ import annotations

from dataclasses import replace

from qsl import InputError
from sut.engine.devices.base import Device, default_kv_dtype
from sut.engine.kernels.formats import INTEGERS
from sut.engine.models import read_config
from sut.engine.models.config import ModelConfig, Unsupported
from sut.engine.speculative.config import DraftConfig, DraftModelConfig
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.speculative.head_config import Eagle3Config, MtpConfig
from sut.engine.weights.compression import Compression
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.request import EXTRAS


def resolve_draft(
    options: RunOptions, files: ModelFiles, model: ModelConfig, dtype: str, kv_dtype: str, device: Device
) -> DraftConfig:
    """`files`, `model` and the precisions are those of the model that is drafted for."""
    name, draft = str(options.draft), DraftConfig()
    if name != "ngram":
        own = None if name == "mtp" else ModelFiles(name, trust_remote_code=files.trust_remote_code)
        try:
            draft = _network(own, files, model) if own else MtpConfig.of(model)
            draft = replace(draft, name=name, files=own, dtype=dtype, kv_dtype=kv_dtype)
            stored = (own or files).stored_dtype
            exact = "float32" if stored == "float16" and not device.has_float16 else stored
            asked = exact if options.draft_dtype == "stored" else options.draft_dtype
            if not isinstance(draft, DFlashConfig):
                draft = _in_own_precision(draft, asked, device)
            elif options.draft_dtype not in ("auto", "stored", dtype):
                raise Unsupported(f"it shares the model's precision, {dtype}. Drop --draft-dtype")
            draft = replace(draft, rounded=draft.dtype not in (stored, "float32"))
            if isinstance(draft, MtpConfig) and not options.random_weights:
                draft = _as_stored(draft, files)
            if own and options.block_size != 1:
                own.check_weights()
                if not (own.has_safetensors or isinstance(draft, Eagle3Config)):
                    raise Unsupported("its weights are not safetensors")
        except (Unsupported, InputError) as fault:
            raise InputError(f"The draft {name} cannot be used: {str(fault).rstrip('.')}.") from None
    if options.block_size == 1:  # which leaves a network nothing to do
        return DraftConfig(name=name, block_size=1)
    if draft.model:
        device.check_model(draft.model, draft.dtype)
    lookup, fixed = options.draft_policy in ("auto", "joined"), options.draft_policy == "fixed"
    draft = replace(draft, confidence=EXTRAS["logprobs"] not in device.lacking_decodings)
    return replace(draft, block_size=options.block_size or draft.block_size, lookup=lookup, fixed=fixed)


def _as_stored(head: MtpConfig, files: ModelFiles) -> MtpConfig:
    names, compression = files.tensor_names, Compression.of(files.settings)
    if not any(name.startswith(f"{head.names.join}.") for name in names):
        raise Unsupported(
            f"the model's checkpoint has no MTP head: it lacks {head.names.join}.weight. Saving a model with "
            "transformers drops the head. Use the published checkpoint, or --draft ngram"
        )
    # Heads are published in floats, so one that is stored in integers has been rounded since.
    scaled = any(name.startswith(head.names.layer.format(0)) and "scale" in name for name in names)
    return replace(head, rounded=True) if scaled and compression and compression.dtype in INTEGERS else head


def _network(own: ModelFiles, files: ModelFiles, target: ModelConfig) -> DraftConfig:
    named = own.settings.get("architectures") or []
    kinds = named if isinstance(named, list) else [named]
    if kinds == ["DFlashDraftModel"]:
        return DFlashConfig.of(own.settings, target)
    if Eagle3Config.describes(own.settings):
        return Eagle3Config.of(own.settings, target)
    if not all(
        str(kind).endswith(("ForCausalLM", "ForConditionalGeneration", "HeadModel")) for kind in kinds
    ):
        raise Unsupported(f"it is a {kinds[0]}, which is neither a language model nor a known kind of draft")
    model = read_config(own.settings)
    if own.has_tokenizer and files.has_tokenizer:  # the embeddings may be padded to different sizes
        if differing := _words(files).items() ^ _words(own).items():
            raise Unsupported(_another_vocabulary(files, f"they differ in the token {min(differing)[0]!r}"))
    elif model.vocab != target.vocab:
        raise Unsupported(_another_vocabulary(files, f"it has {model.vocab:,} tokens, not {target.vocab:,}"))
    return DraftModelConfig(model=model, files=own, compression=Compression.of(own.settings))


def _words(files: ModelFiles) -> dict[str, int]:
    """Without the added tokens, which models of one family name as they like."""
    added = files.tokenizer.get_added_vocab()
    return {word: token for word, token in files.tokenizer.get_vocab().items() if word not in added}


def _another_vocabulary(files: ModelFiles, evidence: str) -> str:
    return f"its vocabulary is not that of {files.name}: {evidence}. Use a smaller model of the same family"


def _in_own_precision(draft: DraftConfig, asked: str, device: Device) -> DraftConfig:
    """A draft's rounding changes no answer, so by default it is small even beside an exact model."""
    dtype, floats = asked, ["float32", "bfloat16"] + ["float16"] * device.has_float16
    if asked == "auto":
        dtype = "int8" if device.multiplies("int8") and draft.dtype != "int7" else draft.dtype
    elif asked not in (choices := [*floats, *filter(device.multiplies, device.quantised_dtypes)]):
        raise Unsupported(f"on {device.name} --draft-dtype is one of {', '.join(choices)}, not {asked}")
    assert draft.model
    return replace(draft, dtype=dtype, kv_dtype=default_kv_dtype(draft.model, dtype))
