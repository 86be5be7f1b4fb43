"""Taking a run's fingerprint. It reads little, however large the model is."""

from __future__ import annotations

import collections
import hashlib
import os
import platform
import re
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.files import MIB, read_text
from sut.backends.loaded_code import MISSED, OWN_CLASS, LoadedCode, digest_of, own_code_now, versions_now
from sut.harness.named_files import may_be_input, named_by, named_in, sampled
from sut.loadgen.settings.conf import conf_text
from sut.loadgen.settings.effective import Settings
from sut.model_files import ModelFiles
from sut.options import RunOptions, flags_of
from sut.options.run import BUILT_IN_DRAFTS
from sut.progress import Watcher
from sut.records.fingerprint import Fingerprint
from sut.records.result import RunResult
from sut.redaction import doubtful_in, redact_record
from sut.workloads.benchmark import Benchmark

_CODE_SUFFIXES = (".py", ".so", ".cpp", ".h", ".inl")
_AROUND_RUNS = ("sut/cli/", "sut/comparison/", "sut/report/", "sut/submission/")
# These count by what they hold or bring about, and not by their spelling.
_BY_CONTENT = ("benchmark", "model", "revision", "dataset", "user_conf", "audit_conf", "draft", "sut_option")
_PACE = ("target_qps", "min_duration_ms", "min_query_count")
_VARIABLES = ("SUT_ISA", "SUT_CUDA_SWITCHES", "SUT_MEMORY_BYTES", "OMP_NUM_THREADS")
_SERVERS_VARIABLE = re.compile(r"(VLLM|SGLANG|LLAMA_ARG|GGML)_(?!\w*(KEY|TOKEN|SECRET|PASSWORD)$)\w+")
_CREATED, _CHANGED = "created by the run", "changed during the run"  # in place of a named file's digest
# Gaudi's ranks load theirs in processes of their own.
_LIBRARIES = ("mlcommons-loadgen", "numpy", "torch", "transformers", "optimum-habana", "habana-torch-plugin")
_BACKEND_FACTS = ("gpu", "cuda", "isa", "kv_dtype", "checkpoint", "speculation", "versions")
_SERVER_FACTS = ("capacity", "quantisation", "bits_per_weight", "speculation")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def before_loading(
    options: RunOptions, benchmark: Benchmark, model: ModelFiles, dataset_sha256: str, machine: dict[str, str]
) -> Fingerprint:
    """The parts that can be known without the backend. `machine` is what `host.identity` gave."""
    weights = {} if options.random_weights else _weights(model)
    weights["configuration"] = text_digest(repr(model.settings))
    if options.draft and options.draft not in BUILT_IN_DRAFTS:
        weights |= _draft_weights(options.draft)
    files = named_by(options)
    if model.is_local and OWN_CLASS.fullmatch(options.device):  # it may read compiled weights
        inner = [path.name for path in model.folder.glob("*/") if path.is_dir() and may_be_input(path.name)]
        files |= {f"the model's {name}/": digest for name, digest in named_in(inner, model.folder).items()}
    if options.quant_config:  # its measurements are in files whose names start with a path that it gives
        stems = re.findall(r'"dump_stats_path"\s*:\s*"([^"]+)"', read_text(options.quant_config, MIB))
        files |= named_in(
            str(path) for stem in map(Path, stems) for path in stem.parent.glob(f"{stem.name}_hooks_*")
        )
    return Fingerprint(
        code=_code(),
        settings=_settings(options, benchmark),
        libraries=versions_now(_LIBRARIES) | {"python": platform.python_version()},
        hardware=machine,
        weights=weights,
        data={"dataset": dataset_sha256},
        files=files,
    )


def changes_since(result: RunResult, expected: Fingerprint) -> list[str]:
    """What keeps a stored run from standing for one made now. `expected` is from `before_loading`."""
    if not (stored := result.fingerprint):
        return ["having no fingerprint, so that nothing shows what it ran"]
    # Only the run knows which modules and libraries it loads, so those that it names are looked up.
    own_code = own_code_now(result.device, result.own_modules, stored.own_code).digests
    libraries = versions_now(stored.libraries) | expected.libraries
    files = expected.files | {
        name: mark for name, mark in stored.files.items() if mark in (_CREATED, _CHANGED)
    }
    return stored.differences(replace(expected, own_code=own_code, libraries=libraries, files=files))


def mark_outputs(result: RunResult, after: Fingerprint) -> bool:
    """An option may name a file to write, which is then no input. Returns whether there is any."""
    assert result.fingerprint
    before = result.fingerprint.files
    marks = {
        name: _CHANGED if name in before else _CREATED
        for name in before | after.files
        if before.get(name) != after.files.get(name)
    }
    result.fingerprint = replace(result.fingerprint, files=before | marks)
    return bool(marks)


def backend_of(result: RunResult) -> Fingerprint:
    """What shows only in a run. A file that changes in one run and not in the next is no output."""
    assert result.fingerprint
    files = result.fingerprint.files.items()
    changed = {f"{name} {_CHANGED}": str(mark == _CHANGED) for name, mark in files if mark != _CREATED}
    return Fingerprint(backend=result.fingerprint.backend | changed)


def backend_changes(earlier: RunResult, now: RunResult) -> list[str]:
    """What shows only once a backend has loaded, and keeps two runs from being parts of one result."""
    assert earlier.fingerprint and now.fingerprint
    is_remote = bool(now.options.get("endpoint"))  # then all configurations meet the same servers
    if not (is_remote or earlier.fingerprint.settings == now.fingerprint.settings):
        return []

    def facts(result: RunResult) -> Fingerprint:
        servers = result.backend.get("servers", ()) if is_remote else ()
        own = {name: ", ".join(str(each.get(name)) for each in servers) for name in _SERVER_FACTS}
        return Fingerprint(backend=_reported(result) | own)

    return facts(earlier).differences(facts(now))


def add_backend(result: RunResult, own: LoadedCode, replicas: list[LoadedCode], elsewhere: bool) -> None:
    """Completes the fingerprint once the backend has run. Replicas `elsewhere` may be on other machines."""
    assert result.fingerprint
    backend = _reported(result)
    modules, libraries = dict(own.modules), own.libraries | result.fingerprint.libraries
    digests = collections.defaultdict(set, {name: {digest} for name, digest in own.digests.items()})
    for number, replica in enumerate(replicas):
        here = {name: path for name, path in replica.modules.items() if Path(path).is_file()}
        modules = here | modules
        if not elsewhere:
            libraries = replica.libraries | libraries
        else:
            backend |= {f"{name} in replica {number}": each for name, each in replica.libraries.items()}
        for name, digest in replica.digests.items():
            if elsewhere and name.startswith(MISSED):  # this machine may well have it
                continue
            if name in own.digests or here == replica.modules:
                digests[name].add(digest)
            else:  # a resume could not look at this file
                backend[f"{name} in replica {number}"] = digest
    own_code = {name: " ".join(sorted(seen)) for name, seen in digests.items()}
    result.own_modules = modules
    result.fingerprint = replace(result.fingerprint, own_code=own_code, libraries=libraries, backend=backend)


def _reported(result: RunResult) -> dict[str, str]:
    facts: dict[str, Any] = {"engine": result.engine, "dtype": result.dtype, "device": result.device}
    facts |= {name: result.backend[name] for name in _BACKEND_FACTS if name in result.backend}
    for name, keys in (("servers", ("protocol", "version", "model")), ("nodes", ("processor",))):
        if isinstance(listed := result.backend.get(name), list):
            facts[name] = sorted(
                " ".join(str(each.get(key)) for key in keys) for each in listed if isinstance(each, dict)
            )
    return redact_record({name: str(value) for name, value in facts.items()})


def _code() -> dict[str, str]:
    digests = {}
    for package in ("qsl", "sut"):
        folder = Path(str(resources.files(package)))
        for path in sorted(path for path in folder.rglob("*") if path.suffix in _CODE_SUFFIXES):
            if not (name := path.relative_to(folder.parent).as_posix()).startswith(_AROUND_RUNS):
                digests[name] = digest_of(path)
    return digests


def _settings(options: RunOptions, benchmark: Benchmark) -> dict[str, str]:
    loadgen = Settings(benchmark, options, Watcher()) if options.uses_loadgen else None
    benchmark = benchmark.for_mode(bool(loadgen and loadgen.accuracy))
    facts: dict[str, Any] = {"benchmark": benchmark.name}
    for flag in flags_of(type(options)):
        value = getattr(options, flag.name)
        if flag.changes_result and flag.name not in _BY_CONTENT and value and value != flag.default:
            facts[flag.name] = digest_of(value) if isinstance(value, Path) else value
    facts |= {name: getattr(options, name, None) or None for name in ("concurrency", "rate")}  # a sweep's
    facts["draft"] = options.draft and (options.draft if options.draft in BUILT_IN_DRAFTS else "model")
    facts |= {f"sut_option.{key}": value for key, value in (options.sut_option or {}).items()}
    facts |= benchmark.generation.model_dump()
    data = benchmark.dataset.model_dump(exclude={"path", "source"})
    facts |= {f"dataset.{name}": value for name, value in data.items()}
    facts |= {name: os.environ.get(name) for name in _VARIABLES}
    if options.starts_server:  # which inherits them. A value may be a URL with a password
        names = filter(_SERVERS_VARIABLE.fullmatch, os.environ)
        facts |= {name: text_digest(os.environ[name]) for name in names}
    facts |= _loadgen_settings(loadgen) if loadgen else {}
    if hidden := doubtful_in(facts):  # so few bits give no key away
        facts["a hidden value"] = text_digest(repr(hidden))[:4]
    return redact_record({name: str(value) for name, value in facts.items() if value is not None})


def _loadgen_settings(loadgen: Settings) -> dict[str, Any]:
    facts = loadgen.describe()
    if loadgen.audit is not None:
        facts["audit.config"] = text_digest(conf_text(loadgen.audit))
    if loadgen.accuracy or loadgen.audit is not None:  # these runs are judged by their answers alone
        facts |= dict.fromkeys(_PACE)
    else:
        facts["user.conf"] = text_digest(loadgen.user_conf())
    return facts


def _weights(model: ModelFiles) -> dict[str, str]:
    if not model.is_local:
        return {"hub commit": model.folder.name}
    files = (path for path in sorted(model.folder.iterdir()) if path.is_file())
    return {path.name: sampled(path) for path in files if may_be_input(path.name)}


def _draft_weights(draft: str) -> dict[str, str]:
    try:
        files = ModelFiles(draft)
        digests = _weights(files) | {"configuration": text_digest(repr(files.settings))}
        return {f"draft/{name}": digest for name, digest in digests.items()}
    except InputError:  # the user's own SUT may know it by a name that the hub does not
        return {"draft": draft}
