"""The keys of config.json that all families share."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveInt, field_validator

from qsl import InputError
from sut.engine.models.config import ExpertsConfig, LayerKind, ModelConfig, Unsupported, WeightNames
from sut.engine.models.rope import ROPE_TYPES, Rope

MAX_HEAD_DIM, MAX_EXPERTS, MAX_LAYERS = 256, 2048, 4096
LAYER_TYPES = ("full_attention", "sliding_attention")


class Family(BaseModel):
    """A subclass adds its own keys. A file may omit any key, so each default must be that of transformers."""

    activation: ClassVar[str] = "silu"
    partial_rope: ClassVar[bool] = False  # whether transformers follows partial_rotary_factor in this family
    known_layers: ClassVar[tuple[str, ...]] = LAYER_TYPES
    reads_per_layer_config: ClassVar[bool] = False

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    layer_types: list[str] | None = None
    hidden_act: str = "silu"
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    bos_token_id: Any = None  # only smoothing reads it, so no value is refused
    # transformers follows these two in any family.
    is_causal: bool = True
    per_layer_config: dict[int, Any] | None = None
    max_position_embeddings: PositiveInt
    # transformers 5 saves the first of these, and version 4 the others.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | Literal[False] | None = None
    rope_theta: float | None = 10000
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    @field_validator("num_hidden_layers")
    @classmethod
    def _not_endless(cls, layers: int) -> int:
        if layers > MAX_LAYERS:  # each layer is planned on its own, which would take minutes
            raise ValueError(f"a model has at most {MAX_LAYERS:,} layers")
        return layers

    def to_config(self) -> ModelConfig:
        raise NotImplementedError

    def _config(
        self,
        names: WeightNames,
        windows: tuple[int | None, ...] | None = None,
        rope: Rope | None = None,
        **own: Any,
    ) -> ModelConfig:
        """`own` are the fields of ModelConfig in which the family departs from their defaults."""
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // heads
        if self.hidden_act != self.activation:
            raise Unsupported(f"it lacks the activation {self.hidden_act}")
        if not self.is_causal:
            raise Unsupported("it needs is_causal to be true")
        if any((self.per_layer_config or {}).values()) and not self.reads_per_layer_config:
            raise Unsupported("it lacks per_layer_config in this family")
        if unknown := sorted(set(self.layer_types or ()).difference(self.known_layers)):
            raise Unsupported(f"it lacks layers of the kind {', '.join(unknown)}")
        rope = rope or self._rope(self.rope_scaling or self.rope_parameters or {})
        self._check_heads(kv_heads, head_dim, MAX_HEAD_DIM)
        rope.check(head_dim)
        if experts := own.get("experts"):
            _check_experts(experts)
        return ModelConfig(
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layer_kinds=tuple(
                LayerKind(window if window and window > 0 else None)
                for window in windows or (None,) * self.num_hidden_layers
            ),
            epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            rope=rope,
            names=names,
            bos=bos if isinstance(bos := self.bos_token_id, int) and 0 <= bos < self.vocab_size else None,
            **own,
        )

    def _check_heads(self, kv_heads: int, head_dim: int, most: int) -> None:
        if head_dim > most:
            raise Unsupported(f"its heads hold at most {most} values")
        if self.num_attention_heads % kv_heads or head_dim % 2 or not head_dim:
            raise InputError(
                "In the model's config, num_key_value_heads must divide num_attention_heads, "
                "and a head's size must be even."
            )

    def _windows_by_type(self, usual: list[bool], window: int | None) -> tuple[int | None, ...]:
        return tuple(window if slides else None for slides in self._of_type("sliding_attention", usual))

    def _of_type(self, wanted: str, usual: list[bool]) -> list[bool]:
        """For each layer. It is `usual` where the file has no layer_types."""
        if (types := self.layer_types) is not None and len(types) != self.num_hidden_layers:
            raise InputError("In the model's config, layer_types must list num_hidden_layers layers.")
        return usual if types is None else [kind == wanted for kind in types]

    def _rope(self, stated: dict[str, Any]) -> Rope:
        kind = str(stated.get("rope_type", stated.get("type", "default")))
        rotated_share = stated.get("partial_rotary_factor", self.partial_rotary_factor)
        by_layer_type = any(isinstance(value, dict) for value in stated.values())
        followed = self.partial_rope or kind == "proportional" or rotated_share in (None, 1)
        if kind not in ROPE_TYPES or by_layer_type or not followed:
            found = stated | ({"partial_rotary_factor": rotated_share} if rotated_share else {})
            raise Unsupported(f"it lacks this model's kind of RoPE ({found})")
        context = self.max_position_embeddings
        original = self.original_max_position_embeddings or stated.get("original_max_position_embeddings")
        return Rope.model_validate(
            {"rope_theta": self.rope_theta}
            | {key: value for key, value in stated.items() if value is not None or key == "truncate"}
            | {
                "rope_type": kind,
                "partial_rotary_factor": 1 if rotated_share is None else rotated_share,
                "max_position_embeddings": context,
                "original_max_position_embeddings": original or context,
            }
        )


def _check_experts(experts: ExpertsConfig) -> None:
    routing, (size, rest) = experts.routing, divmod(experts.count, experts.routing.groups)
    if experts.count > MAX_EXPERTS:
        raise Unsupported(f"a layer holds at most {MAX_EXPERTS:,} experts")
    if rest or routing.kept_groups > routing.groups or (size < 2 and routing.groups > 1):
        raise InputError(
            "In the model's config, n_group must cut the experts into groups of two or more, "
            "and topk_group be no larger."
        )
    if routing.top_k > size * routing.kept_groups:
        raise InputError(
            "In the model's config, num_experts_per_tok is more than a token has experts to choose from."
        )
