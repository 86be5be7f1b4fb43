"""A benchmark is one YAML file: model, data, generation settings, latency limits and score bounds."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_serializer, model_validator

import user_confs
from accuracy import Bound, Scheme
from qsl import Columns, InputError
from qsl.files import user_path
from qsl.wording import counted
from sut.model_files import ModelFiles
from sut.request import ADJUSTMENTS, Decoding
from sut.workloads.downloads import Download
from sut.workloads.rounds import Round, bundled_rounds
from sut.yaml_files import Section, read_yaml

BUNDLED = Path(user_confs.__file__).parent
Milliseconds = Annotated[float, Field(gt=0, le=1e12)]
TokenSequences = list[Annotated[list[NonNegativeInt], Field(min_length=1)]]
Scenario = Literal["Offline", "Server", "Interactive", "SingleStream"]
ComplianceTest = Literal["TEST06", "TEST07", "TEST09"]


class Data(Section):
    path: Path | None = None
    builtin: Literal["stdlib-docstrings"] | None = None
    source: str = ""  # where the official file comes from
    file_names: list[str] = []  # of the official files, beside those in `downloads`
    tokens: str | None = None
    text: str | None = None
    reference: str | None = None
    kind: str | None = None
    prompt: str | None = None
    max_prompt_tokens: PositiveInt | None = None
    chat_template: bool | None = None  # for rows without tokens; None: if the model has one

    @property
    def columns(self) -> Columns:
        return Columns(self.tokens, self.text, self.reference, self.kind, self.prompt)


class Sampling(Section):
    temperature: float = Field(default=1, ge=1e-4, le=100)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: PositiveInt | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)
    min_p: float = Field(default=0, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)

    @model_serializer(mode="wrap")
    def _without_idle_adjustments(self, dump: Callable[[Sampling], dict[str, Any]]) -> dict[str, Any]:
        """Runs are compared by this dump, and stored ones may lack these keys."""
        return {name: value for name, value in dump(self).items() if value or name not in ADJUSTMENTS}


class Generation(Section):
    max_new_tokens: int = Field(default=128, ge=2)
    min_new_tokens: int = Field(default=1, ge=1)
    stop_sequences: TokenSequences = []
    stop_sequences_by_kind: dict[str, TokenSequences] = {}
    beams: int = Field(default=1, ge=1, le=64)
    sampling: Sampling | None = None

    @model_validator(mode="after")
    def _beams_go_alone(self) -> Generation:
        if self.beams > 1 and (self.sampling or self.stop_sequences or self.stop_sequences_by_kind):
            raise ValueError("beams cannot go with sampling or stop sequences")
        return self

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.beams, **self.sampling.model_dump() if self.sampling else {})


class AccuracyMode(Section):
    """The keys that have other values in an accuracy run."""

    dataset: Data = Data()
    generation: Generation = Generation()


class OfficialScorer(Section):
    script: str  # its path inside mlcommons/inference
    arguments: list[str]  # with {log}, {dataset}, {model} and, for scratch files, {folder}

    def arguments_for(self, *, log: Path, dataset: Path, model: Path, folder: Path) -> list[str]:
        """`model` is the tokenizer's folder. A hub id would lose the revision, and a GGUF file not load."""
        values = {"log": log, "dataset": dataset.absolute(), "model": model.absolute(), "folder": folder}
        field = re.compile(rf"\{{({'|'.join(values)})\}}")
        return [field.sub(lambda found: str(values[found[1]]), argument) for argument in self.arguments]


class Latency(Section):
    ttft_ms: Milliseconds
    tpot_ms: Milliseconds


class Benchmark(Section):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str = ""
    loadgen_name: str | None = None  # the model name that conf files use, if not `name`
    checker_name: str = ""  # `name` unless given; `load_benchmark` sets the variant that was asked for
    official: bool = False
    retired: bool = False  # no round accepts it any more
    model: str | None = None
    revision: str | None = None  # of `model`, on the hub
    model_source: str = ""
    gated: bool = False  # the hub gives `model` only to those who accept its terms
    # Keys of config.json, with the official model's values.
    model_shape: dict[str, Annotated[int | str, Field(union_mode="left_to_right")]] = {}
    dataset: Data = Field(default_factory=Data)
    downloads: dict[str, Download] = {}  # what `sut fetch` gets. Runs use `dataset` and `accuracy_dataset`
    conversations: PositiveInt | None = None  # of an agentic benchmark, whose samples are their turns
    kv_reuse: bool = False  # its rules allow a prefix cache
    samples: PositiveInt | None = None  # in the official dataset
    accuracy_samples: PositiveInt | None = None  # `samples` unless given
    generation: Generation = Generation()
    accuracy_mode: AccuracyMode | None = None
    token_latencies: bool = True
    latency: dict[Literal["Server", "Interactive"], Latency] = {}
    scoring: Scheme = Field(default_factory=Scheme)
    official_scorer: OfficialScorer | None = None
    bounds: dict[str, Bound] = {}
    variants: dict[str, dict[str, Bound]] = {}  # other checker names, and the bounds that differ under each
    rounds: dict[str, list[str]] = {}  # the checker names that each round accepts, beside those in its file
    system_type: Literal["datacenter", "edge"] = "datacenter"
    ingress_tokens: PositiveInt | None = None  # of a prompt, in the rules' formula for the least bandwidth
    closed_scenarios: list[list[Scenario]] = []  # the closed division needs one of each inner list
    closed_speculation: dict[Scenario, str] = {}  # the one draft model that the closed division allows
    closed_draft_tokens: PositiveInt | None = 3  # that it must draft in a step, as a chain. None for any
    closed_draft_precision: Literal["stored", "any"] = "stored"
    compliance: list[ComplianceTest] = []
    compliance_settings: dict[ComplianceTest, dict[str, int | float]] = {}  # for the test's audit.config
    user_conf: Path | None = None

    @model_validator(mode="after")
    def _complete(self) -> Benchmark:
        self.checker_name = self.checker_name or self.name
        self.accuracy_samples = self.accuracy_samples or self.samples
        if self.official:
            for name, each in bundled_rounds().items():
                if names := sorted({self.checker_name, *self.variants}.intersection(each.benchmarks)):
                    self.rounds.setdefault(name, names)
            self.scoring = replace(self.scoring, as_official=True)
        metrics = self.scoring.metrics
        unknown = set(self.bounds).union(*self.variants.values()) - set(metrics)
        if unknown and not self.conversations:  # which MLCommons' client scores
            raise ValueError(f"{', '.join(sorted(unknown))} is not among the metrics {', '.join(metrics)}")
        scored = self.for_mode(accuracy=True)
        if self.token_latencies and max(self.generation.beams, scored.generation.beams) > 1:
            raise ValueError(
                "beams need token_latencies: false, since no token is settled before the answer's end"
            )
        if set(scored.scoring.graders) != {"*"} and not scored.dataset.kind:
            raise ValueError("scoring.graders go by a row's kind, so dataset.kind must name a column")
        if any(mode.generation.stop_sequences_by_kind and not mode.dataset.kind for mode in (self, scored)):
            raise ValueError("stop_sequences_by_kind needs dataset.kind to name a column")
        return self

    def draft_defaults(self, scenario: str, flags: Mapping[str, Any]) -> dict[str, Any]:
        """The options that hold the allowed draft to the closed division's rules, of those that are not set.

        A folder may hold a copy of a draft that is listed by its hub id.
        """
        draft, listed = flags["draft"], self.allowed_draft(scenario)
        if not (draft and listed and (draft == listed or ("/" in listed and Path(draft).is_absolute()))):
            return {}
        # Where a head may be quantised, it must be so "consistently with the base model".
        tokens, dtype = self.closed_draft_tokens, flags["dtype"]
        exact = self.closed_draft_precision == "stored" or dtype in ("auto", "float32", "bfloat16", "float16")
        ruled = {
            "draft_policy": "fixed" if tokens else "alone",
            "block_size": tokens and tokens + 1,
            "draft_dtype": "stored" if exact else dtype,
        }
        return {key: value for key, value in ruled.items() if flags[key] in (None, "auto")}

    def allowed_draft(self, scenario: str) -> str | None:
        return next((draft for name, draft in self.closed_speculation.items() if name == scenario), None)

    def for_mode(self, accuracy: bool) -> Benchmark:
        """The settings of one mode. A further call on the result changes nothing."""
        changes: dict[str, object] = {"accuracy_mode": None}
        if accuracy and "accuracy_dataset" in self.downloads:
            changes["downloads"] = self.downloads | {"dataset": self.downloads["accuracy_dataset"]}
        for name, section in self.accuracy_mode if accuracy and self.accuracy_mode else ():
            values = dict(getattr(self, name)) | section.model_dump(exclude_unset=True)
            changes[name] = section.model_validate(values)
        return self.model_copy(update=changes)

    def is_in(self, round: Round) -> bool:
        return self.checker_name in (*round.benchmarks, *self.rounds.get(round.name, ()))

    def fetched(self, key: str) -> Path:
        """The file of `downloads`, if the cache has it as it was published."""
        download = self.downloads[key]
        if not download.matches(download.path):
            state = "is not the published file" if download.path.exists() else "has not been fetched"
            name = self.name if self.name in _bundled_files() else "BENCHMARK_FILE"
            raise InputError(
                f"{self.name}'s {download.path.name} {state}. Run `sut fetch {name}`, or name a file of "
                f"your own with --dataset, or with `{key}:` in a submission."
            )
        return download.path

    def refuse_if_agentic(self) -> None:
        if self.conversations:
            raise InputError(
                f"{self.name} is agentic, so only MLCommons' client can run and score it. Use `sut submit`, "
                "with --rehearsal to try it. To time the model on other prompts, give it as --model instead."
            )

    def shape_violation(self, model: ModelFiles) -> str | None:
        for key, official in self.model_shape.items():
            if (found := model.settings.get(key, model.text_settings.get(key))) != official:
                return f"The model is not {self.name}'s: its {key} is {found}, and not {official}."
        return None

    def size_violation(self, rows: int, accuracy: bool) -> str | None:
        official = self.accuracy_samples if accuracy else self.samples
        if official in (None, rows):
            return None
        mode = "" if self.samples == self.accuracy_samples else " accuracy" if accuracy else " performance"
        return (
            f"The dataset has {counted(rows, 'row')}, which is not the official size of "
            f"{self.name}'s{mode} dataset, {official:,}. The result cannot be submitted."
        )


def spelling(name: str) -> str:
    """What all names of one model share: LoadGen writes llama3_1-8b where the checker writes llama3.1-8b."""
    return re.sub(r"[._-]", "", name.lower())


def _bundled_files() -> dict[str, Path]:
    return {path.parent.name: path for path in BUNDLED.glob("*/benchmark.yaml")}


def bundled_benchmarks() -> list[Benchmark]:
    return sorted(map(_read, _bundled_files().values()), key=lambda benchmark: benchmark.name)


def load_benchmark(name: str) -> Benchmark:
    """A bundled benchmark by any of its names, or the user's own by path."""
    if file := _bundled_files().get(name):  # only for another spelling must they all be read
        return _read(file)
    bundled, asked = bundled_benchmarks(), spelling(name)
    for benchmark in bundled:
        if asked in (spelling(benchmark.name), spelling(benchmark.checker_name)):
            return benchmark
        for variant, bounds in benchmark.variants.items():
            if asked == spelling(variant):
                changes = {"checker_name": variant, "bounds": benchmark.bounds | bounds}
                return benchmark.model_copy(update=changes)
        if asked == spelling(f"{benchmark.name}-interactive") and "Interactive" in benchmark.latency:
            raise InputError(f"For {name}, give --benchmark {benchmark.name} --scenario Interactive.")
    path = user_path(name)
    if not path.is_file():
        names = ", ".join(benchmark.name for benchmark in bundled)
        raise InputError(f"--benchmark {name} is neither a YAML file nor one of: {names}.")
    return _read(path)


def _read(path: Path) -> Benchmark:
    """Paths inside the file are relative to it."""
    benchmark = read_yaml(path, Benchmark, "benchmark")
    folder = path.absolute().parent
    for section in (benchmark, benchmark.accuracy_mode):
        if section and section.dataset.path:
            section.dataset.path = folder / user_path(section.dataset.path)
    if benchmark.user_conf:
        benchmark.user_conf = folder / user_path(benchmark.user_conf)
    if benchmark.model and (folder / benchmark.model).exists():
        benchmark.model = str(folder / benchmark.model)
    return benchmark
