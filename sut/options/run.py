"""What a user asks of a run. Each field is the flag of the same name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from qsl import InputError
from qsl.files import user_path

SCENARIOS = ("Offline", "Server", "Interactive", "SingleStream")
ENGINES = ("auto", "native", "transformers")
DTYPES = ("auto", "float32", "bfloat16", "float16", "int8", "int4", "fp8")
ROUNDS = ("v6.0", "v6.1")
KV_DTYPES = ("auto", "float32", "bfloat16", "float16", "int8", "fp8")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_YEAR = 365 * 24 * 3600
# The upper ends are far beyond any real use, and keep values inside LoadGen's and the kernels' integers.
_RANGES = {
    "target_qps": (1e-6, 1e7),
    "min_duration": (0, _YEAR),
    "ttft": (1e-3, 1000 * _YEAR),
    "tpot": (1e-3, 1000 * _YEAR),
    "samples": (1, 10**8),
    "total_sample_count": (1, 10**8),
    "input_tokens": (1, 10**7),
    "batch_size": (1, 2**16),
    "max_new_tokens": (2, 10**7),  # LoadGen logs an error for an output of one token
    "threads": (1, 4096),
    "replicas": (1, 4096),
    "block_size": (1, 64),
    "tensor_parallel": (1, 8),
    "kv_memory": (1e-6, 10**6),
    "timeout": (0.1, math.inf),
    "load_timeout": (0.1, math.inf),
}


def choose(flag: str, value: str, choices: Sequence[str], aliases: Mapping[str, str] | None = None) -> str:
    """The choice that `value` spells, in any letter case and with any dashes or underscores."""
    spellings = {choice.lower(): choice for choice in choices} | dict(aliases or {})
    choice = spellings.get(value.lower().replace("-", "").replace("_", ""), "")
    if choice not in choices:
        raise InputError(f"--{flag} must be one of {', '.join(choices)}, not {value!r}.")
    return choice


@dataclass
class RunOptions:
    benchmark: str = "demo"
    model: str | None = None
    dataset: Path | None = None
    scenario: str = "Offline"
    accuracy: bool = False
    device: str = "auto"
    engine: str = "auto"
    dtype: str = "auto"
    user_conf: Path | None = None
    audit_conf: Path | None = None
    round: str | None = None  # whose seeds to use; None: those built into LoadGen
    target_qps: float | None = None
    min_duration: float | None = None  # seconds
    ttft: float | None = None  # milliseconds
    tpot: float | None = None  # milliseconds
    samples: int | None = None
    total_sample_count: int | None = None
    batch_size: int | None = None
    max_new_tokens: int | None = None
    threads: int | None = None
    kv_dtype: str = "auto"
    kv_memory: float | None = None  # GiB
    random_weights: bool = False
    input_tokens: int | None = None
    trust_pickle: bool = False
    timeout: float = 120  # seconds
    load_timeout: float = 1800  # seconds
    out: Path | None = None
    overwrite: bool = False
    endpoint: Sequence[str] = ()
    api_model_name: str | None = None
    replicas: int | None = None
    ray_address: str | None = None
    tensor_parallel: int | None = None
    quant_config: Path | None = None
    profile: bool = False
    draft: str | None = None
    block_size: int | None = None
    trust_remote_code: bool = False

    # The commands that do without LoadGen have subclasses, with their own values for these.
    uses_loadgen: ClassVar[bool] = True
    _paths: ClassVar[tuple[str, ...]] = ("dataset", "user_conf", "audit_conf", "quant_config", "out")
    _ranges: ClassVar[dict[str, tuple[float, float]]] = dict(_RANGES)

    @property
    def mode(self) -> str:
        return "accuracy" if self.accuracy else "performance"

    def __post_init__(self) -> None:
        self.scenario = choose("scenario", self.scenario, SCENARIOS)
        self.engine = choose("engine", self.engine, ENGINES)
        self.dtype = choose("dtype", self.dtype, DTYPES, _SHORT_DTYPES)
        self.kv_dtype = choose("kv-dtype", self.kv_dtype, KV_DTYPES, _SHORT_DTYPES)
        if self.round is not None:
            self.round = choose("round", str(self.round), ROUNDS, {name[1:]: name for name in ROUNDS})
        definition = user_path(self.benchmark)
        self.benchmark = str(
            definition.absolute() if definition.suffix and definition.is_file() else self.benchmark
        )
        self.model = None if self.model is None else str(self.model)
        for name in self._paths:
            if (path := getattr(self, name)) is not None:
                setattr(self, name, user_path(path).absolute())
        for name, (least, most) in self._ranges.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                limit = f"at most {most:g}" if value > most else f"at least {least:g}"
                raise InputError(f"--{name.replace('_', '-')} must be {limit}, not {value:g}.")
        self.endpoint = [self.endpoint] if isinstance(self.endpoint, str) else list(self.endpoint or ())
        if any(set(url) & set("@?#") for url in self.endpoint):
            raise InputError(
                "--endpoint takes no user, password or query, because results record the URL. "
                "Put a key in SUT_API_KEY, and a user in SUT_API_USER."
            )
        if self.endpoint:
            if self.device.lower() not in ("auto", "endpoint"):
                raise InputError(f"--endpoint drives a server, so it cannot go with --device {self.device}.")
            self.device = "endpoint"
        if self.draft:
            self.draft = str(self.draft)
            if self.draft.lower().replace("-", "") == "ngram":
                self.draft = "ngram"
            elif (folder := user_path(self.draft)).exists():
                self.draft = str(folder.absolute())
            elif "/" not in self.draft:
                raise InputError(
                    f"--draft is ngram, or a DFlash draft's folder or hub id, not {self.draft!r}."
                )
        if self.block_size and not self.draft:
            raise InputError("--block-size is the most tokens in a round of speculation. Add --draft ngram.")
        self._check_combination()

    def _check_combination(self) -> None:
        if self.random_weights and self.accuracy:
            raise InputError("--random-weights gives meaningless answers, so it cannot go with --accuracy.")
        if self.input_tokens and (self.dataset or not self.random_weights):
            raise InputError(
                "--input-tokens makes random prompts: it needs --random-weights and no --dataset."
            )
        if self.samples and self.samples > (self.total_sample_count or self.samples):
            raise InputError("--samples cannot be more than --total-sample-count.")
        if self.samples and self.min_duration:
            raise InputError("--samples runs each row once, so it cannot go with --min-duration.")
