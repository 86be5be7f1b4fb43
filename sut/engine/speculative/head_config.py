"""The configs of EAGLE3 and MTP heads, checked against the model that they are to draft for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sut.engine.devices.base import Device
from sut.engine.models import read_config
from sut.engine.models.config import LayerKind, ModelConfig, MtpLayout, Unsupported
from sut.engine.speculative.config import DraftConfig

# The only value of each of these keys that is implemented.
EAGLE3_KEYS = {
    "speculators_model_type": "eagle3",
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
}
TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class HeadConfig(DraftConfig):
    model: ModelConfig  # its vocabulary is that of the head's lm_head

    @property
    def own_channels(self) -> int:
        """Its weights outside its layers, as channels of the hidden size. MTP has those that join."""
        return 2 * self.model.hidden

    @property
    def parameters(self) -> int:
        """Those that a guess reads."""
        return self.model.active_parameters + self.model.vocab * self.model.hidden

    def weight_bytes(self, device: Device) -> int:
        return device.weight_bytes(replace(self.model, vocab=self.own_channels, tied=True), self.dtype)


@dataclass(frozen=True, kw_only=True)
class MtpConfig(HeadConfig):
    """The model's own head for multi-token prediction: one more layer, in the same checkpoint."""

    names: MtpLayout

    @classmethod
    def of(cls, target: ModelConfig) -> MtpConfig:
        if not (target.mtp and target.mtp.layers):
            raise Unsupported(
                "the model has no MTP head. DeepSeek-V3, R1, Qwen3.5 and Qwen3.6 are published with one"
            )
        if target.mtp.layers > 1:
            raise Unsupported(f"an MTP head of {target.mtp.layers} layers is not implemented")
        if target.mtp.dedicated_embeddings:
            raise Unsupported("mtp_use_dedicated_embeddings is not implemented")
        model = replace(
            target,
            layer_kinds=(LayerKind(),),
            names=replace(target.names, layer=target.mtp.layer),
            experts=target.experts and replace(target.experts, layers=frozenset({0})),
        )
        return cls(name="mtp", model=model, names=target.mtp)


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(HeadConfig):
    taps: tuple[int, ...]  # the model's layers whose inputs it reads. One past the last is that one's output
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over the joined taps
    fc_norm: bool  # a norm for each tap
    norm_output: bool  # whether the next guess takes the state after the final norm

    @property
    def own_channels(self) -> int:
        return len(self.taps) * self.model.hidden + self.model.qkv_width + self.model.vocab

    @staticmethod
    def describes(settings: Mapping[str, Any]) -> bool:
        """The original format calls itself a plain Llama."""
        keys = ("draft_vocab_size", "speculators_model_type")
        return any(key in settings for key in keys) or "eagle3" in str(settings.get("architectures")).lower()

    @classmethod
    def of(cls, settings: Mapping[str, Any], target: ModelConfig) -> Eagle3Config:
        """speculators nests the layer's keys, and SpecForge and ModelOpt nest the head's."""
        nested, layer = (settings.get(key) or {} for key in ("eagle_config", "transformer_layer_config"))
        if not (isinstance(nested, dict) and isinstance(layer, dict)):
            raise Unsupported("its eagle_config or transformer_layer_config is not a JSON object")
        stated = {key: value for key, value in {**layer, **settings, **nested}.items() if value is not None}
        for key, implemented in EAGLE3_KEYS.items():
            if stated.get(key, implemented) != implemented:
                raise Unsupported(f"{key}: {stated[key]} is not implemented")
        if (kind := (layer or settings).get("model_type")) not in ("llama", "qwen3"):
            raise Unsupported(f"an EAGLE3 head with the model_type {kind} is not implemented")
        model = read_config(layer or settings)
        made_for = stated.get("target_hidden_size", model.hidden), model.vocab
        if made_for != (sizes := (target.hidden, target.vocab)):
            raise Unsupported(f"its target's width and vocabulary are {made_for}, not {sizes}")
        vocab, window = stated.get("draft_vocab_size", model.vocab), stated.get("sliding_window")
        if not (isinstance(vocab, int) and 0 < vocab <= model.vocab):
            raise Unsupported(f"its draft_vocab_size is {vocab!r}, not an integer from 1 to {model.vocab:,}")
        if stated.get("use_sliding_window") and "layer_types" not in stated:
            raise Unsupported("use_sliding_window without layer_types is not implemented")
        slides = [kind == "sliding_attention" for kind in stated.get("layer_types") or [""] * model.layers]
        if len(slides) != model.layers or (any(slides) and not (isinstance(window, int) and window > 0)):
            raise Unsupported(
                "its layer_types must list every layer, and any that slide need a sliding_window"
            )
        return cls(
            model=replace(
                model, vocab=vocab, layer_kinds=tuple(LayerKind(window if each else None) for each in slides)
            ),
            taps=_taps(settings.get(TAPS), nested.get(TAPS), target.layers),
            norm_before_residual=bool(stated.get("norm_before_residual", bool(layer))),
            norm_before_fc=bool(stated.get("norm_before_fc")),
            fc_norm=bool(stated.get("fc_norm")),
            norm_output=bool(stated.get("norm_output")),
        )


def _taps(plain: Any, nested: Any, layers: int) -> tuple[int, ...]:
    """A nested list names outputs, unless it starts as the default does or goes past the last layer."""
    listed = plain or nested or [2, layers // 2, layers - 3]
    if not (isinstance(listed, list) and all(type(each) is int for each in listed)):
        raise Unsupported(f"its {TAPS} {listed} must list layers")
    outputs = not plain and listed[0] != 2 and layers not in listed
    taps = sorted(each + outputs for each in listed)
    if taps[0] < 0 or taps[-1] > layers or len(set(taps)) < len(taps):
        raise Unsupported(f"its {TAPS} {listed} must be different layers of the model's {layers}")
    return tuple(taps)
