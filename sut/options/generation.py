"""What a user asks of `sut generate` and `sut bench`. Each field is the flag of the same name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from qsl import InputError
from sut.options.run import RunOptions, choose

LOG_DTYPES = ("int32", "int64")


@dataclass
class _WithoutLoadGen(RunOptions):
    uses_loadgen: ClassVar = False
    _ranges: ClassVar = RunOptions._ranges | {"max_new_tokens": (1, 10**7)}

    def _check_combination(self) -> None:
        if self.accuracy or self.audit_conf or self.scenario != "Offline":
            raise InputError("Scenarios, accuracy mode and audit.config are LoadGen's: use `sut run`.")


@dataclass
class GenerateOptions(_WithoutLoadGen):
    prompts: Sequence[str | Sequence[str]] = ()  # each a text, or the user's turns of a chat
    prompts_file: Path | None = None
    raw: bool = False
    thinking: bool | None = None  # None: as the template has it
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_input_tokens: int | None = None
    ignore_eos: bool = False
    in_batches: bool = False
    log_dtype: str = "int32"
    speed_up: bool = False

    _paths: ClassVar = (*RunOptions._paths, "prompts_file")
    _ranges: ClassVar = _WithoutLoadGen._ranges | {
        "temperature": (0, 100),
        "top_k": (0, 10**8),
        "top_p": (1e-9, 1),
        "repetition_penalty": (1e-3, 1e3),
        "seed": (0, 2**31 - 1),
        "max_input_tokens": (1, 10**7),
    }

    @property
    def mode(self) -> str:
        return "generate"

    @property
    def has_text(self) -> bool:
        return bool(self.prompts or self.prompts_file)

    def _check_combination(self) -> None:
        super()._check_combination()
        self.log_dtype = choose("log-dtype", self.log_dtype, LOG_DTYPES)
        self.prompts = [self.prompts] if isinstance(self.prompts, str) else list(self.prompts)
        if sum(map(bool, (self.prompts, self.prompts_file, self.dataset))) > 1:
            raise InputError("Give prompts as arguments, or --prompts-file, or --dataset, but only one.")
        if not self.has_text and (self.raw or self.thinking is not None):
            raise InputError("--raw and --thinking act on prompts given as arguments or in --prompts-file.")
        if self.raw and self.thinking is not None:
            raise InputError("--thinking is a switch of the chat template, which --raw leaves out.")
        if self.speed_up and not self.draft:
            raise InputError("--speed-up compares speculation with plain decoding. Add --draft.")
        if self.random_weights:
            raise InputError("--random-weights gives meaningless answers. To time them, use `sut bench`.")


@dataclass
class BenchOptions(_WithoutLoadGen):
    input_tokens: int = 128
    max_new_tokens: int = 128
    batch_size: int = 1
    iterations: int = 10
    warmup: int = 2
    text: Path | None = None

    _paths: ClassVar = (*RunOptions._paths, "text")
    _ranges: ClassVar = _WithoutLoadGen._ranges | {"iterations": (1, 10**6), "warmup": (0, 10**6)}

    @property
    def mode(self) -> str:
        return "bench"
