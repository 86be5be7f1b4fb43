"""The host's processors."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from sut.engine.devices.base import Device
from sut.engine.kernels import Kernels, cpu, plain_dtype
from sut.engine.kernels.formats import INTEGERS, VALUE_BYTES
from sut.engine.models.config import ModelConfig
from sut.engine.traces import cpu_trace
from sut.progress import Watcher
from sut.system import host

REPLICA_BYTES = 200 * 2**20  # the least that Python and torch take, in each replica's process
EXPERT_ROWS = 64  # with fewer in a step, an expert takes longer to read than to multiply


def layer_bytes(model: ModelConfig, dtype: str, expert_share: float = 1) -> float:
    """The layers' weights, with this share of the experts."""
    experts, exact = model.expert_parameters, model.exact_parameters
    expert_dtype = "mxfp4" if model.experts and model.experts.mxfp4 else dtype
    rest = (model.layer_parameters - experts - exact) * VALUE_BYTES[dtype]
    return rest + expert_share * experts * VALUE_BYTES[expert_dtype] + exact * VALUE_BYTES["float32"]


class Cpu(Device):
    name = "the CPU"
    quantised_dtypes = INTEGERS
    kv_dtypes = ("float32", "bfloat16", "int8")
    has_float16 = False
    kv_share = 0.8
    recycles_windows = True

    def check_model(self, model: ModelConfig, dtype: str) -> None:
        cpu.chosen_isa()  # refuses a SUT_ISA that this processor lacks

    def kernel_obstacle(self) -> str | None:
        return cpu.missing()

    def step_limits(self, model: ModelConfig, batch_size: int | None) -> tuple[int, int]:
        # Enough rows for every thread to amortise the weights, and few enough to stay in cache.
        rows = min(max(512, 32 * self.threads, round(EXPERT_ROWS / model.expert_share)), 2048)
        sequences = batch_size or rows // 2
        return sequences, max(rows, min(sequences, 4096))

    @property
    def page_tokens(self) -> int:
        return cpu.extension().PAGE_TOKENS

    def page_bytes(self, model: ModelConfig, kv_dtype: str) -> int:
        native = cpu.extension()
        return model.kv_heads * native.head_page_bytes(
            getattr(native.KvFormat, kv_dtype), model.head_dim, bool(model.latent)
        )

    def state_bytes(self, model: ModelConfig, drafts: int) -> int:
        if not (net := model.delta_net):
            return 0
        head = cpu.extension().head_state_bytes(net.key_dim, net.value_dim, drafts)
        return model.recurrent_layers * net.heads * head

    def weight_bytes(self, model: ModelConfig, dtype: str) -> int:
        table = model.vocab * model.hidden
        matmuls = layer_bytes(model, dtype) + table * VALUE_BYTES[dtype]
        embedding = (model.parameters - model.layer_parameters - table) * VALUE_BYTES[plain_dtype(dtype)]
        exact_head = 2 * table if dtype in INTEGERS else 0  # a bfloat16 copy, to settle close logits
        return int(matmuls + embedding + exact_head)

    def working_bytes(
        self, model: ModelConfig, dtype: str, rows: int, sampled_rows: int, greedy: bool
    ) -> int:
        per_row = 3 * model.heads * model.head_dim if model.latent else model.layers * model.layer_embedding
        if experts := model.experts:  # a row is there once for each of its experts
            per_row += experts.routing.top_k * (2 * model.hidden + experts.intermediate)
        return 4 * (rows * per_row + (0 if greedy else sampled_rows * model.vocab))

    def free_bytes(self) -> int:
        return host.available_memory()

    def expected_bytes(self, replicas: int | None) -> int:
        return max(self.free_bytes() // replicas - REPLICA_BYTES, 0) if replicas else self.free_bytes()

    def kernels(
        self, model: ModelConfig, dtype: str, kv_dtype: str, stored_int4: bool, greedy: bool, watcher: Watcher
    ) -> Kernels:
        if note := cpu.fallback_note():
            watcher.notice(note)
        return cpu.CpuKernels(dtype, self.threads, None, kv_dtype, stored_int4, greedy)

    def trace(self, runner: Any, path: Path) -> AbstractContextManager[None]:
        return cpu_trace(runner, path)

    def describe(self) -> dict[str, Any]:
        return {"threads": self.threads}
