"""The C++ kernels as the model sees them."""

from __future__ import annotations

import importlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from qsl import InputError
from sut.engine.architecture import Architecture
from sut.engine.checkpoint import Matrix
from sut.engine.kernels import CacheShape, Chunk, Norm, Operations, Rows, Step, Weight
from sut.engine.kernels.storage import Storage, choose_storage, stored_levels

VALUE_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1, "int4": 4.25 / 8}
INTEGERS = ("int8", "int4")
NO_WINDOW = 1 << 30


def _extension() -> Any:
    return importlib.import_module(f"{__name__}._native")


def missing() -> str | None:
    """Why the kernels cannot be used, if they cannot."""
    try:
        _extension()
    except ModuleNotFoundError:
        return "its C++ kernels were not built at installation (install a C++17 compiler, then reinstall)"
    except ImportError as error:
        return f"its C++ kernels do not load ({error})"
    return None


def supported_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return _extension().supported_isas()


def chosen_isa() -> str:
    supported = supported_isas()
    isa = os.environ.get("SUT_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise InputError(f"SUT_ISA is {isa}, but this processor runs only {', '.join(supported)}.")
    return isa


class CpuKernels:
    steps_ahead = 0

    def __init__(
        self,
        dtype: str,
        threads: int,
        isa: str | None = None,
        kv_dtype: str | None = None,
        stored_int4: bool = False,
        greedy: bool = True,
    ) -> None:
        self._native = _extension()
        self.dtype, self._stored_int4, self._greedy = dtype, stored_int4, greedy
        self._plain_dtype = "int8" if dtype == "int4" else dtype  # of all but the large products
        self.kv_dtype = kv_dtype or self._plain_dtype
        self.isa = isa or chosen_isa()
        self.page_tokens: int = self._native.PAGE_TOKENS
        self._machine = self._native.Machine(self.isa, threads)
        self._kv_format = getattr(self._native.Format, self.kv_dtype)
        self.expands_sparse: bool = self._machine.expands_sparse()
        self.gathers_sparse: bool = self._machine.gathers_sparse()
        self.packed_bytes: Counter[str] = Counter()  # by format

    def weight_bytes(self, shape: Architecture) -> int:
        table = shape.vocab * shape.hidden
        products = (shape.layer_parameters + table) * VALUE_BYTES[self.dtype]
        embedding = 0 if shape.tied else table * VALUE_BYTES[self._plain_dtype]
        return int(products + embedding + (2 * table if self.dtype in INTEGERS else 0))

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * self._native.head_page_bytes(self._kv_format, head_dim)

    def pack(self, *matrices: Matrix) -> Weight:
        ends = np.cumsum([matrix.channels for matrix in matrices])
        return self._pack(matrices, np.split(np.arange(ends[-1]), ends[:-1]), self._storage(matrices))

    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight:
        # A vector of gate channels, then the same channels of up: one tile then holds both factors.
        lanes, channels = self._machine.lanes, np.arange(gate.channels)
        places = channels + channels // lanes * lanes
        return self._pack([gate, up], [places, places + lanes], self._storage([gate, up]))

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> Weight:
        # Argmax computes its best logits again. Sampling takes them all as they are, and 4 bits are too few.
        storage = self._storage([matrix]) if is_head and self._greedy else Storage(self._plain_dtype)
        return self._pack([matrix], [np.arange(matrix.channels)], storage, is_head and self.dtype in INTEGERS)

    def _storage(self, matrices: Sequence[Matrix]) -> Storage:
        return choose_storage(
            self.dtype, matrices, self._stored_int4, self.expands_sparse, self.gathers_sparse
        )

    def _pack(
        self, matrices: Sequence[Matrix], places: Sequence[np.ndarray], storage: Storage, exact: bool = False
    ) -> Weight:
        machine, size = self._machine, (places[-1][-1] + 1, matrices[0].width)
        weight = machine.new_weight(
            getattr(self._native.Format, storage.format), *size, storage.group, storage.rotated, exact
        )
        for matrix, channels in zip(matrices, places, strict=True):
            bias = torch.zeros(matrix.channels) if matrix.bias is None else matrix.bias
            for first, values in matrix.pieces():
                rows = slice(first, first + len(values))
                levels = stored_levels(matrix, storage, rows)
                machine.pack(weight, values.numpy(), bias[rows].numpy(), channels[rows].tolist(), levels)
        if storage.format == "sparse_int8":
            machine.squeeze(weight)
        self.packed_bytes[storage.format] += weight.bytes
        return weight

    def build(self, forward: Callable[[Operations], None], cache: CacheShape, max_rows: int) -> CpuStep:
        shape = (cache.heads, cache.kv_heads, cache.head_dim, cache.pages, cache.rotary.numpy(), cache.causal)
        step = CpuStep(self._native.Program(self._machine, max_rows, self._kv_format, *shape))
        forward(step)
        return step

    def peak_operations(self) -> float:
        """Operations per second when this dtype's multiply instruction runs on registers alone."""
        return self._machine.peak_operations(getattr(self._native.Format, self._plain_dtype))

    def peak_bandwidth(self) -> float:
        """Bytes per second read from a buffer larger than any cache."""
        return self._machine.peak_bandwidth(2 << 30)


def _norm(norm: Norm | None) -> Any:
    return _extension().Norm() if norm is None else _extension().Norm(norm.gain.numpy(), norm.epsilon)


class CpuStep:
    """Records the operations of one forward pass. Calling it replays them, without the GIL."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self._outputs: list[Rows] = []

    def __call__(self, chunks: Sequence[Chunk]) -> Sequence[Any]:
        tokens = self._program.run(chunks)
        if not self._outputs:
            return tokens
        values, *shifts = map(self._program.read, self._outputs)
        return sum(shifts, values)

    def embed(self, table: Weight, offset: torch.Tensor) -> Rows:
        return self._program.embed(table, offset.tolist())

    def linear(self, rows: Rows, weight: Weight, norm: Norm | None) -> Rows:
        return self._program.linear(rows, weight, _norm(norm))

    def gated_linear(self, rows: Rows, weight: Weight, norm: Norm) -> Rows:
        return self._program.gated_linear(rows, weight, _norm(norm))

    def add_linear(self, residual: Rows, rows: Rows, weight: Weight) -> None:
        self._program.add_linear(residual, rows, weight)

    def attention(
        self, qkv: Rows, window: int | None, query_norm: Norm | None, key_norm: Norm | None
    ) -> Rows:
        return self._program.attention(
            qkv, min(window or NO_WINDOW, NO_WINDOW), _norm(query_norm), _norm(key_norm)
        )

    def share_kv(self, kv: Rows, step: Step, layer: int, key_norm: Norm | None) -> None:
        self._program.share_kv(kv, cast(CpuStep, step)._program, layer, _norm(key_norm))

    def sampled_rows(self, rows: Rows) -> Rows:
        return self._program.sampled_rows(rows)

    def argmax_linear(self, rows: Rows, weight: Weight, norm: Norm, eos: Sequence[int]) -> None:
        self._program.argmax_linear(rows, weight, _norm(norm), list(eos))

    def output(self, rows: Rows, shift: Rows | None) -> None:
        self._outputs = [rows, shift] if shift else [rows]

    def commit_pages(self, pages: int) -> None:
        self._program.commit_pages(pages)

    def read(self, rows: Rows) -> torch.Tensor:
        """A copy of `rows` as the last step left them."""
        return torch.from_numpy(self._program.read(rows))

    def timeline(self) -> list[tuple[str, float]]:
        """The last step's operations, each with its seconds."""
        return self._program.timeline()

    def costs(self) -> dict[str, tuple[float, int]]:
        """Per kind of operation: the seconds it has taken, and the tasks that it last split into."""
        return self._program.costs()
