"""A model as the decoder needs to know it, whichever family it is of."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sut.engine.kernels import Clamp, Norm, Routing
from sut.engine.models.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from sut.engine.weights.loader import Loader


class Unsupported(Exception):
    """Why the native engine cannot run a model. transformers still may."""


@dataclass(frozen=True)
class WeightNames:
    """A checkpoint's names, without `.weight` or `.bias`."""

    embedding: str
    final_norm: str
    lm_head: str
    layer: str  # with {} for its number. The names below follow it
    attention_norm: str
    qkv: tuple[str, str, str]
    query_norm: str
    key_norm: str
    out: str
    mlp_norm: str
    gate: str
    up: str
    down: str

    @property
    def base(self) -> str:
        """What the names outside the layers begin with."""
        return self.final_norm.removesuffix("norm")


@dataclass(frozen=True)
class SeparateExperts:
    """The names of a checkpoint that has a module for each expert, with {} for its number."""

    router: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class StackedExperts:
    """The names of a checkpoint that has all experts in one tensor. Those two are whole names."""

    router: str
    gate_up: str
    down: str
    transposed: bool = False  # [expert, column, channel]
    interleaved: bool = False  # gate and up channels take turns. Otherwise the gate's come first


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    intermediate: int
    routing: Routing
    layers: frozenset[int]  # the others have a dense MLP
    layouts: tuple[SeparateExperts | StackedExperts, ...]  # that checkpoints have. The first is read
    shared: int = 0  # the width of an MLP that takes every row besides
    bias: bool = False
    clamp: Clamp | None = None
    mxfp4: bool = False
    shared_name: str = "mlp.shared_experts"
    shared_gate: bool = False  # whether a sigmoid weighs the shared MLP
    beside_mlp: bool = False  # whether the layer has its dense MLP too, and each has norms of its own


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. Its cache has one head: the latent, then the rotary key."""

    rank: int
    query_rank: int | None
    plain_dim: int  # of a head's query, before its rotary values
    value_dim: int
    adjacent_pairs: bool  # whether RoPE turns neighbours together, and not a value of each half


@dataclass(frozen=True)
class MtpLayout:
    """Where a checkpoint has its head for multi-token prediction. The names are whole."""

    layers: int
    layer: str
    embedding_norm: str
    state_norm: str
    join: str  # the matrix that takes those two side by side
    final_norm: str
    dedicated_embeddings: bool = False


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    by_key_head: bool  # whether a checkpoint has fused its projections, a key head at a time

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.values


@dataclass(frozen=True)
class LayerKind:
    """What may differ between a model's attention layers."""

    window: int | None = None  # the keys that a query sees, its own included; None for all
    recurrent: bool = False  # a gated delta net, which has a state and no KV
    source: int | None = None  # an earlier layer whose keys and values it reads, having none of its own
    keys_are_values: bool = False  # before their norms and RoPE
    # In place of the model's:
    kv_heads: int | None = None
    head_dim: int | None = None
    intermediate: int | None = None
    rope: Rope | None = None


_OWN = ("kv_heads", "head_dim", "intermediate", "rope")


@dataclass(frozen=True)
class ModelConfig:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layer_kinds: tuple[LayerKind, ...]  # for each layer
    epsilon: float
    tied: bool  # whether lm_head is the embedding
    rope: Rope
    names: WeightNames
    bos: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # RMSNorm on each query and key
    sinks: bool = False
    experts: ExpertsConfig | None = None
    latent: LatentConfig | None = None
    delta_net: DeltaNetConfig | None = None
    attention_gate: bool = False  # each head's queries are followed by gates of its result
    attention_scale: float | None = None  # in place of 1 / sqrt(head_dim)
    embedding_scale: float = 1
    residual_scale: float = 1  # of what attention and the MLP add
    logit_divisor: float = 1
    spare_layers: int = 0  # that a checkpoint may hold after the last, for drafting
    mtp: MtpLayout | None = None
    gain_offset: float = 0  # added to the weight of every norm
    fused: bool = False  # whether one tensor holds q, k and v, and one the gate and up
    gelu: bool = False  # in place of SiLU
    post_norms: bool = False  # on what each part of a layer adds
    value_norm: bool = False  # RMSNorm without a gain, on each value
    layer_scalars: bool = False  # whether each layer ends by multiplying the hidden state. Needs post_norms
    layer_embedding: int = 0  # the width of a token's vector for each layer
    logit_cap: float = 0  # logits become cap * tanh(logit / cap)

    def of_layer(self, layer: int) -> ModelConfig:
        """With that layer's own sizes and RoPE."""
        kind = vars(self.layer_kinds[layer])
        return replace(self, **{key: kind[key] for key in _OWN if kind[key]})

    def norm(self, loader: Loader, name: str, smoothing: Tensor | None = None, width: int = 0) -> Norm:
        """One of its norms, as wide as the hidden state unless a width is given."""
        return loader.norm(name, width or self.hidden, self.epsilon, smoothing, self.gain_offset)

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def kv_layers(self) -> list[int]:
        """Those with keys and values of their own."""
        return [
            layer for layer, kind in enumerate(self.layer_kinds) if kind.source is None and not kind.recurrent
        ]

    @property
    def recurrent_layers(self) -> int:
        return sum(kind.recurrent for kind in self.layer_kinds)

    @property
    def windows(self) -> list[int | None]:
        return [kind.window for kind in self.layer_kinds]

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - (self.latent.rank if self.latent else 0)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_matrices(self) -> list[tuple[int, int]]:
        """The channels and width of a plain layer's matmuls: QKV, out, gate with up, and down."""
        return [
            (self.qkv_width, self.hidden),
            (self.hidden, self.heads * self.head_dim),
            (2 * self.intermediate, self.hidden),
            (self.hidden, self.intermediate),
        ]

    def attention_parameters(self, layer: int) -> int:
        if (net := self.delta_net) and self.layer_kinds[layer].recurrent:
            return self.hidden * (net.channels + 2 * net.values)
        if not (latent := self.latent):
            own, kind = self.of_layer(layer), self.layer_kinds[layer]
            kv_heads = own.kv_heads * (2 - kind.keys_are_values) * (kind.source is None)
            return ((2 + self.attention_gate) * self.heads + kv_heads) * own.head_dim * self.hidden
        queries = self.heads * (latent.plain_dim + self.rotary_dim)
        to_queries = (
            (self.hidden + queries) * latent.query_rank if latent.query_rank else self.hidden * queries
        )
        from_latent = self.heads * (latent.plain_dim + latent.value_dim) * latent.rank
        return to_queries + from_latent + self.hidden * (self.head_dim + self.heads * latent.value_dim)

    def dense_parameters(self, layer: int) -> int:
        """Of one layer's matmuls, apart from its routed experts and `exact_parameters`."""
        experts, width = self.experts, self.of_layer(layer).intermediate
        if experts and layer in experts.layers and not experts.beside_mlp:
            width = experts.shared
        return self.attention_parameters(layer) + self.hidden * (3 * width + 2 * self.layer_embedding)

    @property
    def expert_parameters(self) -> int:
        """Of the routed experts of all layers."""
        experts = self.experts
        return len(experts.layers) * experts.count * 3 * experts.intermediate * self.hidden if experts else 0

    @property
    def exact_parameters(self) -> int:
        """Those that stay in float32: routers, and the gates of shared experts, delta nets and embeddings."""
        experts, net = self.experts, self.delta_net
        routers = len(experts.layers) * (experts.count + experts.shared_gate) if experts else 0
        gates = self.layers * self.layer_embedding + (2 * net.heads * self.recurrent_layers if net else 0)
        return self.hidden * (routers + gates)

    def rotary_bytes(self, positions: int) -> int:
        """At most, of RoPE's float32 tables. Each sort of layer has its own, and two with LongRoPE."""
        sorts = [(self.layer_kinds[layer].window, self.of_layer(layer)) for layer in self.kv_layers]
        tables = {(window, own.kv_heads, own.rotary_dim, own.rope) for window, own in sorts}
        return sum(4 * positions * dim * (2 if rope.longest_short else 1) for *_, dim, rope in tables)

    @property
    def expert_share(self) -> float:
        """Of the experts, that take one row."""
        return self.experts.routing.top_k / self.experts.count if self.experts else 1

    @property
    def layer_parameters(self) -> int:
        """Weights in the matmuls of all the layers."""
        dense = sum(map(self.dense_parameters, range(self.layers)))
        return dense + self.expert_parameters + self.exact_parameters

    @property
    def active_parameters(self) -> int:
        """Those of `layer_parameters` that one token meets."""
        return self.layer_parameters - round(self.expert_parameters * (1 - self.expert_share))

    @property
    def parameters(self) -> int:
        per_token = (1 if self.tied else 2) * self.hidden + self.layers * self.layer_embedding
        return self.layer_parameters + self.vocab * per_token
