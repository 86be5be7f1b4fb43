"""What a user asks of a run. Each field declares the flag of the same name."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from qsl import InputError
from qsl.files import user_path
from sut.options.flag import Flag, Pairs, flags_of
from sut.options.launch import SERVER_ENGINES, check_launch
from sut.options.needs import Needs
from sut.options.own_class import device_name

DEMO = "demo"  # the benchmark of a run that names none
SCENARIOS = ("Offline", "Server", "Interactive", "SingleStream")
ENGINES = ("auto", "native", "transformers", *SERVER_ENGINES)
_OF_A_SERVER = ("protocol", "stream_interval", "api_model_name")
BUILT_IN_DRAFTS = ("ngram", "mtp")  # any other is a folder or a hub id
NO_NETWORK = (None, "", "ngram")  # the values of --draft that load no weights
PROTOCOLS = (*SERVER_ENGINES, "trtllm", "dynamo", "text", "chat")
_SHORT_ENGINES = {"llamacpp": "llama.cpp", "tensorrtllm": "trtllm"}
DTYPES = ("auto", "float32", "bfloat16", "float16", "int8", "int7", "int4", "fp8")
KV_DTYPES = ("auto", "float32", "bfloat16", "float16", "int8", "fp8")
SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# Panels of --help. The commands that do without LoadGen leave out the flags in its panel.
LOADGEN, HARDWARE, SERVER, GAUDI = "LoadGen", "Hardware", "A server", "Gaudi"
_loadgen = partial(Flag, panel=LOADGEN)
_hardware = partial(Flag, panel=HARDWARE, submission="hardware")
_timeout = partial(_hardware, metavar="SECONDS", within=(0.1, math.inf), changes_result=False)

# Upper limits are far beyond any real use, and keep values inside LoadGen's and the kernels' integers.
MAX_TOKENS, _MAX_ROWS, _YEAR = 10**7, 10**8, 365 * 24 * 3600
_latency = partial(_loadgen, metavar="MS", within=(1e-3, 1000 * _YEAR))
length_flag = partial(Flag, metavar="MEAN[+-SD]", within=(1, MAX_TOKENS), lengths=True)


def round_name(given: object, folder: Path) -> str:
    """As v6.1, however that was typed. Anything else is the path of a round's file, from `folder`."""
    version = re.fullmatch(r"[vV]?(\d+\.\d+)", str(given))
    return f"v{version[1]}" if version else str(folder / user_path(str(given)))


@dataclass(kw_only=True)
class RunOptions:
    # What runs
    benchmark: Annotated[
        str, Flag("A bundled benchmark's name, or a YAML file.", alias="--lg-model-name")
    ] = DEMO
    model: Annotated[
        str | None,
        Flag("Hub id or folder. Overrides the benchmark's.", alias="--model-path", submission="top"),
    ] = None
    revision: Annotated[
        str | None,
        Flag("The model's commit, branch or tag on the hub. Default: the benchmark's.", submission="top"),
    ] = None
    dataset: Annotated[
        Path | None,
        Flag("Dataset file. Overrides the benchmark's.", alias="--dataset-path", submission="top"),
    ] = None
    samples: Annotated[
        int | None, Flag("A trial: the first N rows, once each.", metavar="N", within=(1, _MAX_ROWS))
    ] = None
    # LoadGen logs an error for an output of one token.
    max_new_tokens: Annotated[int | None, Flag("Overrides the benchmark's.", within=(2, MAX_TOKENS))] = None
    random_weights: Annotated[bool, Flag("Build the model from its config alone, and ignore EOS.")] = False
    input_tokens: Annotated[
        int | str | None, length_flag("Synthetic prompts of this length, such as 500+-150.")
    ] = None
    output_tokens: Annotated[
        int | str | None,
        length_flag(
            "Answers of exactly this length, such as 200+-50. EOS is ignored.", within=(2, MAX_TOKENS)
        ),
    ] = None
    trust_pickle: Annotated[
        bool,
        Flag("Let a pickle load any class, and so run any code.", submission="top", changes_result=False),
    ] = False
    trust_remote_code: Annotated[
        bool, Flag("Run the Python code that comes with the model or its tokenizer.", submission="top")
    ] = False

    # Where the result goes
    out: Annotated[
        Path | None,
        Flag("Default: a new folder in results/.", alias="--output-log-dir", changes_result=False),
    ] = None
    overwrite: Annotated[bool, Flag("Replace an earlier result at --out.", changes_result=False)] = False

    # LoadGen's test
    scenario: Annotated[str, _loadgen("How queries arrive.", choices=SCENARIOS)] = "Offline"
    accuracy: Annotated[bool, _loadgen("Answer every row once, and score the answers.")] = False
    user_conf: Annotated[Path | None, _loadgen("Read after the benchmark's.", submission="top")] = None
    audit_conf: Annotated[Path | None, _loadgen("A compliance test's audit.config.")] = None
    round: Annotated[
        str | None,
        _loadgen("Whose seeds to use: a round, such as v6.1, or its YAML file. Default: LoadGen's."),
    ] = None
    target_qps: Annotated[
        float | None, _loadgen("Default: user.conf's, or measured in warm-up.", within=(1e-6, 1e7))
    ] = None
    min_duration: Annotated[
        float | None,
        _loadgen("The shortest VALID test.", metavar="SECONDS", within=(0, _YEAR), submission="top"),
    ] = None
    ttft: Annotated[float | None, _latency("Limit on time to first token.")] = None
    tpot: Annotated[float | None, _latency("Limit on time per output token.")] = None
    total_sample_count: Annotated[
        int | None, _loadgen("Use only this many of the dataset's rows.", within=(1, _MAX_ROWS))
    ] = None
    prefix_cache: Annotated[
        bool, Flag("Reuse the KV of what earlier requests began with.", panel=HARDWARE)
    ] = False
    livecodebench: Annotated[
        Path | None,
        _loadgen(
            "LiveCodeBench's tests: a file or folder. Default: the hub's.",
            submission="top",
            changes_result=False,
        ),
    ] = None

    # The hardware
    device: Annotated[str, _hardware("auto, cpu, cuda, cuda:N, hpu or module:Class.")] = "auto"
    sut_option: Annotated[
        Pairs, _hardware("A setting for your own SUT class. May repeat.", metavar="KEY=VALUE")
    ] = None
    engine: Annotated[
        str,
        _hardware(
            "Runs the model. The last three start that server.",
            choices=ENGINES,
            short_forms=_SHORT_ENGINES,
            local=True,
            sweeps=True,
        ),
    ] = "auto"
    dtype: Annotated[
        str,
        _hardware(
            "auto is the checkpoint's. int8, int7 and int4 are for a CPU, fp8 for a GPU or Gaudi.",
            choices=DTYPES,
            short_forms=SHORT_DTYPES,
            sweeps=True,
        ),
    ] = "auto"
    batch_size: Annotated[
        int | None, _hardware("The most sequences in flight.", within=(1, 2**16), sweeps=True)
    ] = None
    threads: Annotated[
        int | None, _hardware("Default: one per usable core.", within=(1, 4096), local=True)
    ] = None
    kv_dtype: Annotated[
        str,
        _hardware(
            "The native engine's KV cache. auto follows --dtype.",
            choices=KV_DTYPES,
            short_forms=SHORT_DTYPES,
            local=True,
        ),
    ] = "auto"
    kv_memory: Annotated[
        float | None,
        _hardware("A cap on the native engine's KV cache.", metavar="GIB", within=(1e-6, 10**6), local=True),
    ] = None
    draft: Annotated[
        str | None,
        _hardware(
            "Speculate from the sample's own text, the model's head, a smaller model or a trained draft.",
            metavar="ngram|mtp|MODEL",
            special=True,
        ),
    ] = None
    draft_dtype: Annotated[
        str, _hardware("The draft's precision.", choices=(*DTYPES, "stored"), short_forms=SHORT_DTYPES)
    ] = "auto"
    draft_policy: Annotated[
        str,
        _hardware(
            "The draft's guesses are joined by ngram's, or alone, or alone and of a fixed length.",
            choices=("auto", "joined", "alone", "fixed"),
        ),
    ] = "auto"
    block_size: Annotated[
        int | None,
        _hardware("With --draft: the most tokens that a step gives.", within=(1, 64), sweeps=True),
    ] = None
    replicas: Annotated[
        int | str | None,
        _hardware(
            "Copies of the SUT. auto is one for each card or NUMA node.",
            metavar="N|auto",
            within=(1, 4096),
            or_auto=True,
            sweeps=True,
        ),
    ] = None
    ray_address: Annotated[str | None, _hardware("Spread the replicas over this Ray cluster.")] = None
    tensor_parallel: Annotated[
        int | None,
        _hardware(
            "Split the model over this many cards: on Gaudi, or in vLLM or SGLang.",
            within=(1, 1024),
            special=True,
        ),
    ] = None
    quant_config: Annotated[
        Path | None, _hardware("A JSON file that measures for FP8, or quantises.", panel=GAUDI, special=True)
    ] = None
    profile: Annotated[bool, Flag("Afterwards, trace a short batch.", panel=HARDWARE, special=True)] = False
    timeout: Annotated[float, _timeout("Fail if the backend is silent this long.")] = 120
    load_timeout: Annotated[float, _timeout("Fail if loading takes this long.")] = 1800

    # A server
    endpoint: Annotated[
        Sequence[str], _hardware("May repeat.", panel=SERVER, metavar="URL", alias="--api-server")
    ] = ()
    api_model_name: Annotated[str | None, _hardware("Default: the server's only model.", panel=SERVER)] = None
    launch: Annotated[
        str | None,
        _hardware("Start this server. {port} becomes a free port.", panel=SERVER, metavar="COMMAND"),
    ] = None
    engine_args: Annotated[
        str | None, _hardware("More arguments for the server of --engine.", panel=SERVER, metavar="WORDS")
    ] = None
    protocol: Annotated[
        str | None,
        _hardware("Default: found by asking.", panel=SERVER, choices=PROTOCOLS, short_forms=_SHORT_ENGINES),
    ] = None
    stream_interval: Annotated[
        int | None,
        _hardware("Tokens in each event from vLLM or SGLang.", panel=SERVER, within=(1, MAX_TOKENS)),
    ] = None

    uses_loadgen: ClassVar[bool] = True
    needs: ClassVar[Needs] = Needs()

    @property
    def starts_server(self) -> bool:
        return bool(self.launch) or self.engine in SERVER_ENGINES

    @property
    def replica_count(self) -> int | None:
        """A SUT's options have the number that `auto` came to."""
        return self.replicas if isinstance(self.replicas, int) else None

    @property
    def mode(self) -> str:
        return "accuracy" if self.accuracy else "performance"

    @property
    def limits_ms(self) -> dict[str, float]:
        return {name: limit for name, limit in (("ttft", self.ttft), ("tpot", self.tpot)) if limit}

    @property
    def forbids_kv_reuse(self) -> bool:
        return self.needs.no_kv_reuse and not (self.prefix_cache or self.accuracy)

    @property
    def sends_new_prompts(self) -> bool:
        """After the warm-up no prompt is repeated, even from an earlier run."""
        return False

    @property
    def length_flags(self) -> str:
        """Those that shorten a prompt with its answer."""
        answer = "--output-tokens" if self.output_tokens else "--max-new-tokens"
        return f"--input-tokens or {answer}" if self.input_tokens else answer

    def __post_init__(self) -> None:
        for flag in flags_of(type(self)):
            setattr(self, flag.name, flag.checked(getattr(self, flag.name)))
        definition = user_path(self.benchmark)
        self.benchmark = str(
            definition.absolute() if definition.suffix and definition.is_file() else self.benchmark
        )
        self.round = None if self.round is None else round_name(self.round, Path.cwd())
        self.device = device_name(self.device)
        self.model = None if self.model is None else str(self.model)
        if any(set(url) & set("@?#") for url in self.endpoint):
            raise InputError(
                "--endpoint takes no user, password or query, because results record the URL. "
                "Put a key in SUT_API_KEY, and a user in SUT_API_USER."
            )
        check_launch(self.engine, self.launch, self.engine_args, bool(self.endpoint))
        if self.endpoint or self.starts_server:
            if self.device.lower() not in ("auto", "endpoint"):
                starter = "--launch" if self.launch else f"--engine {self.engine}"
                cause = "--endpoint" if self.endpoint else starter
                raise InputError(f"{cause} drives a server, so it cannot go with --device {self.device}.")
            if self.dtype == "int7":
                raise InputError("--dtype int7 is the native CPU engine's own. For a server, try int8.")
            self.device = "endpoint"
        elif unused := [name for name in _OF_A_SERVER if getattr(self, name)]:
            raise InputError(f"--{unused[0].replace('_', '-')} is for a server. Add --endpoint or --launch.")
        if self.draft:
            self.draft = str(self.draft)
            if (word := self.draft.lower().replace("-", "")) in BUILT_IN_DRAFTS:
                self.draft = word
            elif (folder := user_path(self.draft)).exists():
                self.draft = str(folder.absolute())
            elif "/" not in self.draft:
                raise InputError(f"--draft is ngram, mtp, or a draft's folder or hub id, not {self.draft!r}.")
        if self.block_size and not self.draft:
            raise InputError("--block-size is the most tokens in a round of speculation. Add --draft ngram.")
        for name, value in (("--draft-dtype", self.draft_dtype), ("--draft-policy", self.draft_policy)):
            if value != "auto" and self.draft in NO_NETWORK:
                raise InputError(f"{name} is for a draft that has weights. Add --draft MODEL, or drop it.")
        self._check_combination()

    def _check_combination(self) -> None:
        if self.random_weights and self.accuracy:
            raise InputError("--random-weights gives meaningless answers, so it cannot go with --accuracy.")
        if self.accuracy and (self.input_tokens or self.output_tokens):
            raise InputError("Synthetic traffic cannot be scored. Drop --input-tokens and --output-tokens.")
        self._check_traffic()
        if self.samples and self.samples > (self.total_sample_count or self.samples):
            raise InputError("--samples cannot be more than --total-sample-count.")
        if self.samples and self.min_duration:
            raise InputError("--samples runs each row once, so it cannot go with --min-duration.")

    def _check_traffic(self) -> None:
        if self.input_tokens and self.dataset:
            raise InputError("--input-tokens gives synthetic prompts, so it cannot go with --dataset.")
        if self.output_tokens and self.max_new_tokens != type(self).max_new_tokens:
            raise InputError("--output-tokens and --max-new-tokens both set the answers' length. Give one.")


@dataclass(kw_only=True)
class OwnLoadOptions(RunOptions):
    """Of a command that does without LoadGen. Its scenario only tells the SUT what to prepare for."""

    uses_loadgen: ClassVar = False

    def _check_combination(self) -> None:
        if self.accuracy or self.audit_conf or self.scenario != type(self).scenario:
            raise InputError("Scenarios, accuracy mode and audit.config are LoadGen's: use `sut run`.")
