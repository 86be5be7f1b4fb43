"""What the engines need to know of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from sut.engine.kernels import Kernels, plain_dtype
from sut.engine.models.config import ModelConfig
from sut.progress import Watcher
from sut.system import host


def default_kv_dtype(model: ModelConfig, dtype: str) -> str:
    return "bfloat16" if model.latent and plain_dtype(dtype) == "int8" else plain_dtype(dtype)


class Device(ABC):
    name: str  # as messages call it
    quantised_dtypes: tuple[str, ...]  # the precisions that only the native engine has
    kv_dtypes: tuple[str, ...]
    has_float16: bool  # in the native engine
    kv_share: float  # of the memory that the weights and the steps leave
    reading_threads = 1  # torch's, which only read the native engine's weights, and spin when idle
    recycles_windows = False  # whether windowed layers can have pages of their own
    lacking_decodings: tuple[str, ...] = ()  # in the native engine
    advice_for_large_models = ""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or host.default_threads()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(threads={self.threads})"

    # Capabilities. These load nothing.

    def check_dtypes(self, dtype: str, kv_dtype: str) -> None:
        """Refuses a precision that such devices have in general, and this one lacks."""
        return None

    def model_obstacle(self, model: ModelConfig) -> str | None:
        """What the model needs and the kernels lack, if anything. transformers then runs it."""
        return None

    def check_model(self, model: ModelConfig, dtype: str) -> None:
        """Refuses what the kernels cannot run."""
        return None

    def multiplies(self, quantised: str) -> bool:
        return quantised in self.quantised_dtypes

    @abstractmethod
    def kernel_obstacle(self) -> str | None:
        """Why this installation cannot use its kernels, if it cannot."""

    @abstractmethod
    def step_limits(self, model: ModelConfig, batch_size: int | None) -> tuple[int, int]:
        """The most sequences and the most tokens in a step."""

    # Memory, in bytes.

    @property
    @abstractmethod
    def page_tokens(self) -> int: ...

    @abstractmethod
    def page_bytes(self, model: ModelConfig, kv_dtype: str) -> int:
        """One page of one layer's KV cache."""

    def state_bytes(self, model: ModelConfig, drafts: int) -> int:
        """One sequence's state in all recurrent layers, which can take back this many tokens."""
        return 0

    @abstractmethod
    def weight_bytes(self, model: ModelConfig, dtype: str) -> int: ...

    @abstractmethod
    def working_bytes(
        self, model: ModelConfig, dtype: str, rows: int, sampled_rows: int, greedy: bool
    ) -> int:
        """What steps need besides the weights and the KV cache, beyond what `kv_share` leaves them."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def expected_bytes(self, replicas: int | None) -> int:
        """The most that a run, or each of its replicas, will find free. Asking takes none of it."""

    # Loading and running.

    def select(self) -> None:
        """Makes this the calling thread's device."""
        return None

    @abstractmethod
    def kernels(
        self, model: ModelConfig, dtype: str, kv_dtype: str, stored_int4: bool, greedy: bool, watcher: Watcher
    ) -> Kernels: ...

    @abstractmethod
    def trace(self, runner: Any, path: Path) -> AbstractContextManager[None]:
        """Of the native engine's model runner."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts for the result."""
