"""The command that starts a server: the user's own, or one made from our flags for `--engine`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from qsl import InputError
from sut.backends.base import Setup
from sut.model_files.gguf import HOW_TO_RUN
from sut.options.launch import PORT, split_command

HOST = "127.0.0.1"
SPARE_TOKENS = 32  # SGLang keeps a few of its context for itself, and more when it speculates
LLAMA_SLOTS = 16
LLAMA_CONTEXT_STEP = 256  # it rounds each slot's context to this
_FLOATS = ("float32", "bfloat16", "float16")
_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "q8_0", "int4": "i?q4"}
_LLAMA_CACHES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "q8_0"}
_LLAMA_MODEL_FLAGS = {"-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url"}
# Of the flags that have no effect on a running server, those that go into each engine's command.
FOLLOWED = {"vllm": ("kv_dtype", "kv_memory"), "sglang": ("kv_dtype",), "llama.cpp": ("kv_dtype", "threads")}


def server_command(setup: Setup) -> list[str]:
    """Its words, with `{port}` still in them. Leading words such as NAME=VALUE set variables."""
    options = setup.options
    own = split_command(options.launch, "--launch")
    if options.engine not in _ENGINES:
        return own
    program, flags = _ENGINES[options.engine]
    extra = split_command(options.engine_args, "--engine-args")
    # The last value of a flag counts in all three, so the user's come last.
    return [*(own or program), *map(str, flags(setup)), *extra]


def _context(setup: Setup) -> int:
    needed = int(setup.prompt_lengths.max()) + setup.rules.max_new_tokens
    return min(needed + SPARE_TOKENS, setup.model.context or needed + SPARE_TOKENS)


def _given(flags: Mapping[str, object]) -> Iterator[object]:
    for flag, value in flags.items():
        if value:
            yield from [flag] if value is True else [flag, value]


def _spelt(setup: Setup, name: str, spellings: Mapping[str, str]) -> str | None:
    """The engine's word for the value of one of our flags."""
    value = getattr(setup.options, name)
    if value != "auto" and value not in spellings:
        raise InputError(
            f"--engine {setup.options.engine} has no --{name.replace('_', '-')} {value}. It takes "
            f"{', '.join(spellings)}. For another, give its own flags in --engine-args."
        )
    return spellings.get(value)


def _model(setup: Setup) -> str:
    if setup.model.gguf:
        raise InputError(HOW_TO_RUN)
    if setup.model.is_local and (path := Path(setup.model.name)).is_file():
        if path.name != "config.json":
            raise InputError(f"A server reads a model's folder. Copy {path} into one, as config.json.")
        return str(path.parent)
    return setup.model.name


def _shared_flags(setup: Setup, kv_dtypes: Mapping[str, str], fp8: str) -> Iterator[object]:
    """Those that vLLM and SGLang spell alike. `fp8` is the engine's word for quantising to it at load."""
    options, model = setup.options, setup.model
    # A quantised checkpoint says how it is to be loaded, so --dtype can only describe it.
    is_quantised = model.settings.get("quantization_config") and options.dtype not in _FLOATS
    dtype = None if is_quantised else _spelt(setup, "dtype", {name: name for name in _FLOATS} | {"fp8": fp8})
    yield from ("--host", HOST, "--port", PORT)
    yield from _given(
        {
            "--revision": model.revision,
            "--tensor-parallel-size": options.tensor_parallel,
            "--quantization" if dtype == fp8 else "--dtype": dtype,
            "--kv-cache-dtype": _spelt(setup, "kv_dtype", kv_dtypes),
            "--load-format": options.random_weights and "dummy",
            "--skip-tokenizer-init": not model.has_tokenizer,
            "--trust-remote-code": options.trust_remote_code,
        }
    )


def _vllm(setup: Setup) -> Iterator[object]:
    options = setup.options
    yield _model(setup)
    caches = {"bfloat16": "bfloat16", "float16": "float16", "fp8": "fp8", "int8": "int8_per_token_head"}
    yield from _shared_flags(setup, caches, "fp8_per_tensor")
    yield from ("--max-model-len", _context(setup))
    yield "--enable-prefix-caching" if options.prefix_cache else "--no-enable-prefix-caching"
    yield "--enable-prompt-tokens-details"  # so that any reuse of KV would show
    yield from ("--generation-config", "vllm", "--disable-uvicorn-access-log")
    memory = options.kv_memory and int(options.kv_memory * 2**30)
    yield from _given({"--max-num-seqs": options.batch_size, "--kv-cache-memory-bytes": memory})


def _sglang(setup: Setup) -> Iterator[object]:
    yield from ("--model-path", _model(setup))
    yield from _shared_flags(setup, {"bfloat16": "bf16", "fp8": "fp8_e4m3"}, "fp8")
    yield from ("--context-length", _context(setup))
    yield from _given({"--disable-radix-cache": not setup.options.prefix_cache})
    yield "--incremental-streaming-output"
    yield from _given({"--max-running-requests": setup.options.batch_size})


def _llama_cpp(setup: Setup) -> Iterator[object]:
    options = setup.options
    if options.tensor_parallel:
        raise InputError(
            "llama.cpp spreads a model over every GPU that it sees. Drop --tensor-parallel, and give "
            "--split-mode or --tensor-split in --engine-args."
        )
    if options.random_weights:
        raise InputError("llama.cpp cannot make random weights. Drop --random-weights.")
    theirs = split_command(options.launch, "--launch") + split_command(options.engine_args, "--engine-args")
    if _LLAMA_MODEL_FLAGS.isdisjoint(theirs):
        yield from ("--model", _gguf_file(setup))
    slots = options.batch_size or LLAMA_SLOTS
    context = -(-_context(setup) // LLAMA_CONTEXT_STEP) * LLAMA_CONTEXT_STEP
    yield from ("--host", HOST, "--port", PORT, "--parallel", slots, "--ctx-size", slots * context)
    if not options.prefix_cache:
        yield from ("--no-cache-prompt", "--cache-ram", 0)
    cache = _spelt(setup, "kv_dtype", _LLAMA_CACHES)
    yield from _given({"--cache-type-k": cache, "--cache-type-v": cache, "--threads": options.threads})


def _gguf_file(setup: Setup) -> Path:
    """That of --model, the only one in its folder, or the only one whose name has the type of --dtype."""
    folder, kind = setup.model.folder, _spelt(setup, "dtype", _GGUF_TYPES)
    # It is given the first part of a split model.
    files = sorted(path for path in folder.glob("*.gguf") if not re.search(r"-(?!00001)\d{5}-of-", path.name))
    files = [setup.model.gguf] if setup.model.gguf else files
    fitting = [path for path in files if not kind or re.search(f"(?<![a-z]){kind}", path.name.lower())]
    if len(fitting) != 1:
        found = f"has {', '.join(path.name for path in files)}" if files else "has none"
        wanted = f" with {kind.removeprefix('i?')} in its name" if kind else ""
        raise InputError(
            f"llama.cpp needs one GGUF file{wanted}, and {setup.model.name} {found}. "
            "Name it: --engine-args '--model FILE.gguf'."
        )
    return fitting[0]


_ENGINES: dict[str, tuple[list[str], Callable[[Setup], Iterator[object]]]] = {
    "vllm": (["VLLM_NO_USAGE_STATS=1", "vllm", "serve"], _vllm),
    "sglang": (["sglang", "serve"], _sglang),
    "llama.cpp": (["llama-server"], _llama_cpp),
}
