"""The few fused operations that the model is written over, and that each device provides.

Activations have a row for each token, and weights a channel for each output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sut.engine.kernels.formats import plain_dtype as plain_dtype
from sut.progress import Watcher
from sut.request import Logprobs

if TYPE_CHECKING:
    import numpy as np
    import torch

    from sut.engine.kernels.matrix import Matrix

Weight = Any  # a matrix in the device's own layout
Rows = Any  # activations in the device's own layout
States = Any  # float32 [row, column], as an array on the device. They outlast their step
LOGIT_ROWS = 64  # the most sampled rows of a step whose logits are read


class NotOnThisDevice(RuntimeError):
    """An operation or a field that a device's kernels lack. The device refuses the models that need it."""


class SamplingParams(NamedTuple):
    """How one token is chosen, where that is more than taking the best logit."""

    temperature: float
    top_k: int  # 0 for all
    top_p: float
    penalty: float  # for the tokens that the sequence has so far
    uniform: float
    min_p: float = 0
    presence: float = 0  # this and the next are penalties for the tokens from `prompt_length` on
    frequency: float = 0
    prompt_length: int = 0
    bias: Sequence[tuple[int, float]] = ()
    mask: np.ndarray | None = None  # as a TokenMask gives it


class StateSlots(NamedTuple):
    """Where a chunk's recurrent layers keep their state. A chunk that starts at 0 starts afresh."""

    own: int
    source: int | None = None  # first copied to its own
    saves: Sequence[tuple[int, int]] = ()  # ascending positions, each with the slot for a copy of that state
    drafted: int = 0  # the next chunk may start up to this many tokens before this one's end


class Chunk(NamedTuple):
    """One sequence's share of a step. Prefill and decode differ only in the number of tokens."""

    tokens: list[int]  # where steps run ahead, ~n stands for the n-th token that the step before samples
    start: int  # tokens cached before these
    tables: Sequence[Sequence[int]]  # a block table for each of the cache's groups
    samples: int  # how many of the last tokens' logits are wanted: more than one to check a draft
    bans_eos: bool
    sampling: Sequence[SamplingParams] = ()  # for each sampled row, or none
    states: States | None = None  # for `given_states`: a row for each token
    slots: StateSlots | None = None
    logprobs: int | None = None  # unless None, sampled and scored rows give Logprobs with this long a `top`
    scored: Sequence[int] = ()  # the token that follows each of the last rows before those that sample
    long_rope: bool = False  # whether it takes each group's `long_rotary`


@dataclass(slots=True)
class StepOutput:
    tokens: Iterable[int]  # of the sampled rows. On a GPU it is reading these that waits for the step
    # After `keep_logits`: reads those rows' logits, once the step has ended and before the next begins.
    logits: Callable[[], np.ndarray] | None = None
    states: Callable[[], States] | None = None  # likewise after `keep_states`. Padding may follow the rows
    logprobs: Iterable[Logprobs] = ()  # in the order of their rows


class Prediction(NamedTuple):
    """What an engine makes of some consecutive tokens of a given answer."""

    tokens: list[int]  # its greedy choices, or -1 where the logits are not finite
    logits: np.ndarray  # float32 [token, vocabulary], up to a constant in each row, with no ban on EOS


class Norm(NamedTuple):
    gain: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class CacheGroup:
    """Attention layers that share a shape, a RoPE table and each sequence's block table."""

    heads: int
    kv_heads: int
    head_dim: int
    pages: int
    rotary: torch.Tensor  # [position, cosines then sines]
    latent: int = 0  # the first values of a key, which RoPE leaves and which are its value too
    layers: tuple[int, ...] = ()
    table: int | None = None  # an earlier group whose block table it uses, in place of one of its own
    long_rotary: torch.Tensor | None = None


@dataclass(frozen=True)
class CacheSpec:
    """A forward pass's KV cache. The first group keeps every token, and has the layers that none lists."""

    groups: Sequence[CacheGroup]
    causal: bool = True  # if not, every token of a chunk sees the whole chunk
    slots: int = 0  # each for the state of all recurrent layers
    drafts: int = 0  # the most tokens that such a state can take back


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention."""

    layer: int  # whose KV cache it uses
    window: int | None = None  # the keys that a query sees, its own included; None for all
    query_norm: Norm | None = None
    key_norm: Norm | None = None  # where there is a latent, of that
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    sinks: torch.Tensor | None = None  # for each head, one more score, which has no value
    sampled_only: bool = False  # whether the rows that do not sample may be left undefined
    value_norm: Norm | None = None
    shares_kv: bool = False  # whether it only reads that cache. It then takes queries, perhaps sampled
    # [KV head, dimension], after RoPE. An int8 cache rounds only what a query differs from this by.
    query_means: torch.Tensor | None = None


@dataclass(frozen=True)
class DeltaNetSpec:
    """One layer's gated delta net. Neighbouring heads share a key head."""

    layer: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    filters: torch.Tensor  # [channel of the queries, keys and values, tap], the last for the newest token
    rates: torch.Tensor  # of each head's decay
    norm: Norm  # of each head's output, with a gain for every column


@dataclass(frozen=True)
class Routing:
    """Which experts take a row, and how much each counts. The lowest expert wins a tie."""

    top_k: int
    normalised: bool = True  # whether the weights of the chosen experts add up to 1
    sigmoid: bool = False  # of each logit, in place of their softmax
    groups: int = 1  # of neighbouring experts. A group ranks by the sum of its two best scores
    kept_groups: int = 1
    scale: float = 1


class Clamp(NamedTuple):
    """gpt-oss's gate: g * sigmoid(alpha * g) * (up + 1), with g and |up| at most `limit`."""

    limit: float
    alpha: float


class Experts(NamedTuple):
    router: Weight
    gate_ups: list[Weight]
    downs: list[Weight]
    routing: Routing
    choice_bias: torch.Tensor | None = None  # added to sigmoid scores to choose experts, not to weigh them
    clamp: Clamp | None = None
    gelu: bool = False
    router_norm: Norm | None = None  # if it is not that of the experts
    apart: bool = False  # whether their sum goes to new rows, and the residual is only read


class StepSizes(NamedTuple):
    """The steps that a forward pass should get ready for."""

    rows: int
    sequences: int
    block_size: int = 1  # the most rows of a decoding sequence: its last token, and drafts
    only_blocks: bool = False  # a draft model's steps hold whole blocks and nothing else
    busy_pages: int = 0  # those that the run is expected to fill at once


class Operations(Protocol):
    """Each acts on the rows of the current step. A `norm` is RMSNorm, applied to the input."""

    def embed(self, table: Weight, offset: torch.Tensor, scale: float = 1) -> Rows:
        """The table's vector for each token, plus `offset`, times `scale`."""

    def given_states(self, width: int) -> Rows:
        """The chunks' states."""

    def keep_states(self, rows: Rows) -> None:
        """Gives the step's result these rows, which no later operation may change."""

    def join(self, *parts: tuple[Rows, Norm | None]) -> Rows:
        """A copy of these rows side by side, each part through its own norm."""

    def linear(self, rows: Rows, weight: Weight, norm: Norm | None) -> Rows: ...

    def gated_linear(self, rows: Rows, weight: Weight, norm: Norm, gelu: bool = False) -> Rows:
        """silu(gate) * up, or the same with GELU in its tanh form."""

    def add_linear(self, residual: Rows, rows: Rows, weight: Weight) -> None:
        """Adds the matmul to `residual`, in place."""

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        """RoPE, the KV write and attention."""

    def write_kv(self, kv: Rows, owner: ForwardPass, spec: AttentionSpec) -> None:
        """RoPE and the KV write, at this step's positions and pages, into another forward pass's cache."""

    def sampled_rows(self, rows: Rows) -> Rows:
        """The rows whose logits are wanted."""

    def sample_linear(
        self,
        rows: Rows,
        weight: Weight,
        norm: Norm,
        eos: Sequence[int],
        offset: torch.Tensor | None = None,
        cap: float = 0,
    ) -> None:
        """Gives the step its result: each row's drawn channel or else its best, the lowest on a tie.

        It is -1 where the logits are not finite. `offset` is what each channel was packed without.
        With a `cap`, a logit is first replaced by cap * tanh(logit / cap).
        """

    def keep_logits(self, rows: Rows, weight: Weight, norm: Norm, offset: torch.Tensor, cap: float) -> None:
        """Gives the step's result the logits from which `sample_linear` would draw."""

    def add_normed(self, residual: Rows, rows: Rows, norm: Norm, kept: float = 1) -> None:
        """The residual becomes `kept` times itself, plus the normed rows."""
        raise NotOnThisDevice

    def gelu_gate(self, gates: Rows, ups: Rows) -> None:
        """The gates become gelu(gates) * ups."""
        raise NotOnThisDevice

    def columns(self, rows: Rows, first: int, width: int) -> Rows:
        """A copy of some."""
        raise NotOnThisDevice

    def add_experts(self, residual: Rows, experts: Experts, norm: Norm) -> Rows:
        """Adds the weighted sum of each row's experts to it, in place, and returns it."""
        raise NotOnThisDevice

    def delta_net(self, qkvz: Rows, gates: Rows, spec: DeltaNetSpec) -> Rows:
        """The convolution, the delta rule and the norm that z gates. `gates` are strengths, then steps."""
        raise NotOnThisDevice

    def sigmoid_gate(self, rows: Rows, gates: Rows) -> None:
        """Multiplies in place by the sigmoid of a gate for each column, or of one for the whole row."""
        raise NotOnThisDevice

    def head_linear(self, rows: Rows, weights: Sequence[Weight]) -> Rows:
        """Each head's share of the columns times its own weight."""
        raise NotOnThisDevice

    def latent_attention(self, queries: Rows, rotary_queries: Rows, kv: Rows, spec: AttentionSpec) -> Rows:
        """As `attention`, over one latent and one rotary key for all heads."""
        raise NotOnThisDevice


class ForwardPass(Protocol):
    """A model's operations on one device, together with their KV cache."""

    def __call__(self, chunks: Sequence[Chunk]) -> StepOutput: ...

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        """Does now whatever would otherwise slow the first steps."""
        return None

    def describe(self) -> dict[str, Any]:
        """Facts for the result."""
        return {}


class Kernels(Protocol):
    dtype: str
    kv_dtype: str
    page_tokens: int
    steps_ahead: int  # 1 if a step may be launched before the last one's tokens are read, else 0

    def with_dtype(self, dtype: str, kv_dtype: str, stored_int4: bool = False) -> Kernels:
        """For a draft. They share the device, so a pass of either may use the weights of both."""

    def pack(self, *matrices: Matrix) -> Weight:
        """One weight with the channels of all these matrices."""

    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight: ...

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> Weight:
        """The embedding or lm_head, which a device may keep more exactly than other weights."""

    def pack_experts(
        self, router: Matrix, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix]
    ) -> tuple[Weight, list[Weight], list[Weight]]:
        """The first fields of Experts. The router stays in float32, since a small error changes a choice."""
        raise NotOnThisDevice

    def pack_exact(self, *matrices: Matrix) -> Weight:
        """As `pack`, but in float32."""
        raise NotOnThisDevice

    def pack_heads(self, matrices: Sequence[Matrix]) -> list[Weight]:
        raise NotOnThisDevice

    def build(self, forward: Callable[[Operations], None], cache: CacheSpec, max_rows: int) -> ForwardPass:
        """`forward`, ready to run on chunks."""

    def describe(self) -> dict[str, Any]:
        """Facts for the result."""
        return {}
