"""The C++ kernels as the model sees them."""

from __future__ import annotations

import importlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from qsl import InputError
from sut.engine.kernels import (
    AttentionSpec,
    CacheSpec,
    Chunk,
    DeltaNetSpec,
    Experts,
    ForwardPass,
    Kernels,
    Norm,
    Operations,
    Rows,
    StepOutput,
    StepSizes,
    Weight,
    plain_dtype,
)
from sut.engine.kernels.formats import (
    FORMATS,
    INTEGERS,
    SPARSE_ZEROS,
    Packing,
    Rounding,
    choose_format,
    stored_scales,
)
from sut.engine.kernels.matrix import Matrix, StagedReader
from sut.engine.sparsity import is_pruned
from sut.progress import Watcher
from sut.request import Logprobs
from sut.system import host

if TYPE_CHECKING:
    import torch


def extension() -> Any:
    return importlib.import_module(f"{__name__}._native")


def missing() -> str | None:
    """Why the kernels cannot be used, if they cannot."""
    try:
        extension()
    except ModuleNotFoundError:
        return "its C++ kernels were not built at installation (install a C++17 compiler, then reinstall)"
    except ImportError as error:
        return f"its C++ kernels do not load ({error})"
    return None


def supported_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return extension().supported_isas()


def fallback_note() -> str | None:
    """Why a better instruction set that the processor has is not used."""
    if "SUT_ISA" in os.environ or not (obstacle := extension().amx_obstacle()):
        return None
    return f"This processor has AMX, but {obstacle}. The slower {chosen_isa()} kernels run instead."


def chosen_isa() -> str:
    supported = supported_isas()
    isa = os.environ.get("SUT_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise InputError(f"SUT_ISA is {isa}, but this processor runs only {', '.join(supported)}.")
    return isa


def account(name: str, isa: str, kept: bool = False) -> str:
    """What an instruction set's kernels do to the weights of a format, in words for a submission."""
    words = FORMATS[name].kept if kept else FORMATS[name].rounded
    assert words
    if missing() or not (constants := extension().rounding(isa, name)):
        return f"(The {isa} kernels are not built on this machine, so their {name} is not described.)"
    return words(Rounding(**constants))


class CpuKernels(Kernels):
    steps_ahead = 0

    def __init__(
        self,
        dtype: str,
        threads: int,
        isa: str | None = None,
        kv_dtype: str | None = None,
        stored_int4: bool = False,
        greedy: bool = True,
        winograd: bool | None = None,
    ) -> None:
        """`winograd` overrides the processor's choice of tile, which changes no result."""
        self._native = extension()
        self._greedy = greedy
        self._set_dtype(dtype, kv_dtype, stored_int4)
        self.isa = isa or chosen_isa()
        self.page_tokens: int = self._native.PAGE_TOKENS
        self._machine = self._native.Machine(self.isa, threads)
        if winograd is not None:
            self._machine.winograd = winograd
        if nodes := host.nodes_spanned(threads):
            self._machine.interleave(nodes)
        self.short_sums: bool = self._machine.short_sums
        self.expands_sparse: bool = self._machine.expands_sparse()
        self.gathers_sparse: bool = self._machine.gathers_sparse()
        self.has_trellis: bool = self._machine.has_trellis()

    def _set_dtype(self, dtype: str, kv_dtype: str | None, stored_int4: bool) -> None:
        self.dtype, self._plain_dtype, self._stored_int4 = dtype, plain_dtype(dtype), stored_int4
        self.kv_dtype = kv_dtype or self._plain_dtype
        self._kv_format = getattr(self._native.KvFormat, self.kv_dtype)
        self.packed_bytes: Counter[str] = Counter()  # by format

    def with_dtype(self, dtype: str, kv_dtype: str, stored_int4: bool = False) -> Kernels:
        other = copy(self)
        other._set_dtype(dtype, kv_dtype, stored_int4)
        return other

    def pack(self, *matrices: Matrix, form: Packing | None = None) -> Weight:
        ends = np.cumsum([matrix.channels for matrix in matrices])
        return self._pack(matrices, np.split(np.arange(ends[-1]), ends[:-1]), form or self._format(matrices))

    def pack_exact(self, *matrices: Matrix) -> Weight:
        return self.pack(*matrices, form=Packing("float32"))

    def pack_gated(self, gate: Matrix, up: Matrix, form: Packing | None = None) -> Weight:
        # Half a panel of gate channels, then the same channels of up: one tile then holds both factors.
        form = form or self._format([gate, up])
        half, channels = self._machine.panel(form.name) // 2, np.arange(gate.channels)
        places = channels + channels // half * half
        return self._pack([gate, up], [places, places + half], form)

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> Weight:
        plain = Packing(self._plain_dtype)
        # When sampling, a head in int7 would only be a second copy of the same size.
        form = self._format([matrix]) if is_head and (self._greedy or self.dtype != "int7") else plain
        weight = self._pack_one(matrix, form, exact=is_head and self.dtype in INTEGERS)
        # Argmax computes its best logits again. Sampling takes them all as they are, and 4 bits are too few.
        if form != plain and not self._greedy:
            weight.for_sampling = self._pack_one(matrix, plain)
        return weight

    def pack_experts(
        self, router: Matrix, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix]
    ) -> tuple[Weight, list[Weight], list[Weight]]:
        gate_form, down_form = self._format([*gates, *ups]), self._format(downs)
        return (
            self.pack_exact(router),
            [self.pack_gated(gate, up, gate_form) for gate, up in zip(gates, ups, strict=True)],
            [self._pack_one(down, down_form) for down in downs],
        )

    def pack_heads(self, matrices: Sequence[Matrix]) -> list[Weight]:
        return [self._pack_one(matrix, Packing(self._plain_dtype)) for matrix in matrices]

    def _pack_one(self, matrix: Matrix, form: Packing, exact: bool = False) -> Weight:
        return self._pack([matrix], [np.arange(matrix.channels)], form, exact)

    def _format(self, matrices: Sequence[Matrix]) -> Packing:
        return choose_format(
            self.dtype,
            matrices,
            self._stored_int4,
            self.expands_sparse,
            self.gathers_sparse,
            self.has_trellis,
        )

    def _pack(
        self,
        matrices: Sequence[Matrix],
        places: Sequence[np.ndarray],
        form: Packing,
        exact: bool = False,
    ) -> Weight:
        import torch

        machine, size = self._machine, (places[-1][-1] + 1, matrices[0].width)
        weight = machine.new_weight(form.name, *size, form.group, form.rotated, exact)
        weight.set_columns(matrices[0].centre, matrices[0].input_scales)
        for matrix, channels in zip(matrices, places, strict=True):
            bias = np.zeros(matrix.channels) if matrix.bias is None else matrix.bias.numpy()
            read = matrix.read if isinstance(matrix.read, StagedReader) else StagedReader(matrix.read)
            # Without float32 copies, a span can be long enough that threads fault on different huge pages.
            for first, end in matrix.spans(4 if read.is_bfloat16 else 1):
                where = weight, channels[first:end].tolist(), bias[first:end], matrix.factor
                if matrix.read_mxfp4:
                    machine.pack_mxfp4(*where, *(part.numpy() for part in matrix.read_mxfp4(first, end)))
                    continue
                scales = stored_scales(matrix, form, slice(first, end))
                if read.is_bfloat16:
                    halves = read.stored(first, end).view(torch.uint16).numpy()
                    factors = None if read.factors is None else read.factors[first:end]
                    if machine.pack_bfloat16(*where, halves, scales, read.centre, read.columns, factors):
                        continue
                # Reading also reports the values that are not numbers.
                machine.pack(*where, matrix.read(first, end).numpy(), scales)
        if form.name == "sparse_int8":
            machine.squeeze(weight)
        self.packed_bytes[form.name] += weight.bytes
        return weight

    def build(self, forward: Callable[[Operations], None], cache: CacheSpec, max_rows: int) -> CpuPass:
        forward_pass = CpuPass(self._native.Program(self._machine, max_rows, self._kv_format, cache))
        forward(forward_pass)
        return forward_pass

    def describe(self) -> dict[str, Any]:
        sizes = self.packed_bytes
        pruned = is_pruned((size, SPARSE_ZEROS * FORMATS[name].sparse) for name, size in sizes.items())
        facts = {"isa": self.isa, "weight_bytes": sizes.total(), "pruned": pruned}
        return facts | ({"trellis": bool(sizes["int4_trellis"])} if self.dtype == "int4" else {})

    def peak_operations(self) -> float:
        """Operations per second when this dtype's multiply instruction runs on registers alone."""
        return self._machine.peak_operations("int7" if self.dtype == "int4" else self.dtype)

    def peak_bandwidth(self) -> float:
        """Bytes per second read from a buffer larger than any cache."""
        return self._machine.peak_bandwidth(2 << 30)


class CpuPass(ForwardPass):
    """Records the operations of one forward pass. Calling it replays them, without the GIL."""

    def __init__(self, program: Any) -> None:
        self._native, self._program = extension(), program
        self._logits: Callable[[], np.ndarray] | None = None
        self._states: Callable[[], np.ndarray] | None = None

    def __call__(self, chunks: Sequence[Chunk]) -> StepOutput:
        tokens = self._program.run(chunks)
        return StepOutput(tokens, self._logits, self._states, map(Logprobs._make, self._program.logprobs()))

    def embed(self, table: Weight, offset: torch.Tensor, scale: float = 1) -> Rows:
        return self._program.embed(table, offset.tolist(), scale)

    def given_states(self, width: int) -> Rows:
        return self._program.given_states(width)

    def keep_states(self, rows: Rows) -> None:
        self._states = partial(self._program.read, rows)

    def join(self, *parts: tuple[Rows, Norm | None]) -> Rows:
        return self._program.join([(rows, self._native.Norm(norm)) for rows, norm in parts])

    def linear(self, rows: Rows, weight: Weight, norm: Norm | None) -> Rows:
        return self._program.linear(rows, weight, self._native.Norm(norm))

    def gated_linear(self, rows: Rows, weight: Weight, norm: Norm, gelu: bool = False) -> Rows:
        return self._program.gated_linear(rows, weight, self._native.Norm(norm), gelu)

    def add_normed(self, residual: Rows, rows: Rows, norm: Norm, kept: float = 1) -> None:
        self._program.add_normed(residual, rows, self._native.Norm(norm), kept)

    def gelu_gate(self, gates: Rows, ups: Rows) -> None:
        self._program.gelu_gate(gates, ups)

    def columns(self, rows: Rows, first: int, width: int) -> Rows:
        return self._program.columns(rows, first, width)

    def add_linear(self, residual: Rows, rows: Rows, weight: Weight) -> None:
        self._program.add_linear(residual, rows, weight)

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        return self._program.attention(qkv, self._native.AttentionSpec(spec))

    def write_kv(self, kv: Rows, owner: ForwardPass, spec: AttentionSpec) -> None:
        self._program.write_kv(kv, cast(CpuPass, owner)._program, self._native.AttentionSpec(spec))

    def sampled_rows(self, rows: Rows) -> Rows:
        return self._program.sampled_rows(rows)

    def sample_linear(
        self,
        rows: Rows,
        weight: Weight,
        norm: Norm,
        eos: Sequence[int],
        offset: torch.Tensor | None = None,
        cap: float = 0,
    ) -> None:
        offsets = [] if offset is None else offset.tolist()
        self._program.sample_linear(rows, weight, self._native.Norm(norm), list(eos), offsets, cap)

    def keep_logits(self, rows: Rows, weight: Weight, norm: Norm, offset: torch.Tensor, cap: float) -> None:
        logits = self._program.logits(rows, weight, self._native.Norm(norm), offset.tolist(), cap)
        self._logits = partial(self._program.read, logits)

    def add_experts(self, residual: Rows, experts: Experts, norm: Norm) -> Rows:
        return self._program.add_experts(residual, self._native.Experts(experts), self._native.Norm(norm))

    def delta_net(self, qkvz: Rows, gates: Rows, spec: DeltaNetSpec) -> Rows:
        return self._program.delta_net(qkvz, gates, self._native.DeltaNetSpec(spec))

    def sigmoid_gate(self, rows: Rows, gates: Rows) -> None:
        self._program.sigmoid_gate(rows, gates)

    def head_linear(self, rows: Rows, weights: Sequence[Weight]) -> Rows:
        return self._program.head_linear(rows, weights)

    def latent_attention(self, queries: Rows, rotary_queries: Rows, kv: Rows, spec: AttentionSpec) -> Rows:
        return self._program.latent_attention(queries, rotary_queries, kv, self._native.AttentionSpec(spec))

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        """Takes the KV memory that the run will soon fill, so that its page faults are not timed."""
        self._program.commit_pages(sizes.busy_pages)

    def describe(self) -> dict[str, Any]:
        return {"operation_seconds": {name: round(seconds, 3) for name, (seconds, _) in self.costs().items()}}

    def read(self, rows: Rows) -> np.ndarray:
        """A copy of `rows` as the last step left them."""
        return self._program.read(rows)

    def timeline(self) -> list[tuple[str, float]]:
        """The last step's operations, each with its seconds."""
        return self._program.timeline()

    def costs(self) -> dict[str, tuple[float, int]]:
        """Per kind of operation: the seconds it has taken, and the tasks that it last split into."""
        return self._program.costs()
