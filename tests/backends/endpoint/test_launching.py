"""Starting a server: its command, its log, and its end."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import sut
from sut.backends.endpoint import EndpointSUT
from sut.backends.endpoint.commands import server_command
from sut.harness import fingerprint
from sut.harness.supervisor.server_log import end_of
from sut.model_files import ModelFiles
from sut.records.result import SERVER_LOG_FILE
from sut.submission.inference.definition import Definition
from sut.workloads.benchmark import load_benchmark
from tests.backends.endpoint.conftest import RULES
from tests.backends.endpoint.mocks import Vllm
from tests.waiting import has_ended, wait_until

FORWARDER = Path(__file__).with_name("forwarder.py")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def launch(tmp_path):
    def launch(mock, *more):
        words = [sys.executable, FORWARDER, "{port}", mock.url.rpartition(":")[2], tmp_path, *more]
        return shlex.join(["FLAVOUR=two words", *map(str, words)])

    return launch


@pytest.fixture
def inputs(tiny_llama, tiny_dataset):
    return ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", 8]


def survivors(folder):
    return [pid for pid in map(int, (folder / "pids").read_text().split()) if not has_ended(pid)]


def setup_of(model, **options):
    return sut.Setup(
        options=sut.RunOptions(**options), model=model, rules=RULES, prompt_lengths=np.array([5, 300])
    )


def test_a_run_starts_records_and_ends_its_server(start, command, launch, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("SUT_API_KEY", "sk-0f8e2b7d")
    done = command("run", *inputs, "--launch", text := launch(start(Vllm())))
    backend = json.loads(done.stdout)["backend"]
    assert (done.returncode, backend["command"], backend["servers"][0]["version"]) == (0, text, "0.11.0")
    assert f"Starting the server: {text}" in done.stderr
    assert (
        tmp_path / "out" / SERVER_LOG_FILE
    ).read_text() == "loading with two words REDACTED\nasked to stop\n"
    assert survivors(tmp_path) == list(tmp_path.glob("sut-server-*")) == []


@pytest.mark.parametrize("dies_at", [0, pytest.param(2, marks=slow), pytest.param(8, marks=slow)])
def test_a_server_that_dies_gives_exit_3_and_its_log(start, command, launch, inputs, tmp_path, dies_at):
    """While it loads, in the preflight, and in the test."""
    done = command("run", *inputs, "--launch", launch(start(Vllm()), dies_at))
    result = json.loads(done.stdout)
    assert (done.returncode, result["tokens_per_second"]) == (3, None)
    assert result["reasons"][0].startswith("The server died: it exited with code 7.\nThe server's log ends:")
    assert "fell off the bus" in result["reasons"][0]
    assert "fell off the bus" in (tmp_path / "out" / SERVER_LOG_FILE).read_text()
    assert survivors(tmp_path) == []


@slow
def test_a_server_that_never_listens_and_ignores_sigterm_is_ended(command, inputs, tmp_path):
    script = f"trap '' TERM; echo $$ > {tmp_path}/pids; echo stuck at {{port}}; exec sleep 600"
    done = command("run", *inputs, "--launch", shlex.join(["sh", "-c", script]), "--load-timeout", 5)
    (reason,) = json.loads(done.stdout)["reasons"]
    assert (done.returncode, survivors(tmp_path)) == (3, [])
    assert "--load-timeout" in reason and "stuck at" in reason


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_server_ends_with_the_command(start, launch, inputs, tmp_path, number):
    mock = start(Vllm(fault="silence", fault_after=5))
    words = ["run", *inputs, "--launch", launch(mock), "--out", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-m", "sut", *map(str, words)], cwd=FORWARDER.parents[3]
    ) as process:
        wait_until(lambda: len(mock.bodies) > 5)
        process.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not survivors(tmp_path))
    else:
        assert survivors(tmp_path) == []
        assert "asked to stop" in (tmp_path / "out" / SERVER_LOG_FILE).read_text()


def test_a_server_that_listens_already_is_not_taken_for_the_new_one(start, load):
    with pytest.raises(sut.InputError, match="already listens"):
        load(start(Vllm()), launch="sleep 600")


def test_the_first_error_of_a_log_is_shown_with_its_end(tmp_path):
    (log := tmp_path / "log").write_bytes(
        b"\x1b[1mValueError: no room\x1b[0m\n" + b"frame \xff\r\n" * 99 + b"end"
    )
    lines = end_of(log).splitlines()
    assert (lines[1:3], lines[-1], len(lines)) == (["ValueError: no room", "..."], "end", 18)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"launch": "serve --port 80"}, "either {port}"),
        ({"launch": "serve --port {port}", "endpoint": "localhost:1"}, "either {port}"),
        ({"launch": "serve '{port}"}, "no closing quotation"),
        ({"launch": " "}, "names no program"),
        ({"launch": "cd x && serve {port}"}, "no shell, so && has"),
        ({"launch": "serve {port} >log"}, "no shell, so >log has"),
        ({"launch": "no-such-program {port}"}, "there is no program no-such-program"),
        ({"launch": "sleep {port}", "device": "cpu"}, "--launch drives a server"),
        ({"launch": "sleep {port}", "tensor_parallel": 2}, "unless --engine"),
        ({"engine_args": "--fast"}, "needs --engine"),
        ({"protocol": "chat"}, "--protocol is for a server"),
        ({"api_model_name": "m"}, "--api-model-name is for a server"),
        ({"engine": "vllm", "endpoint": "localhost:1"}, "drop --engine"),
        ({"engine": "vllm", "dtype": "int4"}, "has no --dtype int4"),
        ({"launch": "sleep {port}", "dtype": "int7"}, "int7 is the native CPU engine"),
        ({"engine": "sglang", "kv_dtype": "int8"}, "has no --kv-dtype int8"),
        ({"engine": "LlamaCpp"}, "needs one GGUF file, and .* has none"),
        ({"engine": "llama-cpp", "tensor_parallel": 2}, "Drop --tensor-parallel"),
    ],
)
def test_a_command_that_cannot_work_is_refused(tiny_files, options, fault):
    with pytest.raises(sut.InputError, match=fault):
        EndpointSUT.check_setup(setup_of(tiny_files, **options))


def test_an_engines_command_has_our_flags_and_then_the_users(tiny_files):
    flags = {"dtype": "fp8", "kv_dtype": "fp8", "tensor_parallel": 16, "batch_size": 64}
    own = {"launch": "env/bin/vllm \\\r\n serve", "engine_args": "--seed\xa01"}
    assert " ".join(server_command(setup_of(tiny_files, engine="vllm", **flags, **own))) == (
        f"env/bin/vllm serve {tiny_files.name} --host 127.0.0.1 --port {{port}} --tensor-parallel-size 16 "
        "--quantization fp8_per_tensor --kv-cache-dtype fp8 --max-model-len 352 --no-enable-prefix-caching "
        "--enable-prompt-tokens-details --generation-config vllm --disable-uvicorn-access-log "
        "--max-num-seqs 64 --seed 1"
    )


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float16", "m-F16.gguf"), ("bfloat16", "m-BF16-00001-of-00002.gguf"), ("int4", "m.Q4_K_M.gguf")],
)
def test_the_dtype_chooses_among_gguf_files(tiny_llama, tmp_path, dtype, name):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    for each in ("m-F16", "m-BF16-00001-of-00002", "m-BF16-00002-of-00002", "m.Q4_K_M"):
        (tmp_path / f"{each}.gguf").touch()
    words = server_command(setup_of(ModelFiles(str(tmp_path)), engine="llama.cpp", dtype=dtype, batch_size=3))
    assert (words[2], words[words.index("--ctx-size") + 1]) == (str(tmp_path / name), "1536")


def test_a_yaml_files_script_is_found_beside_it_and_fingerprinted(tiny_files, tmp_path):
    content = {"submitter": "Example", "division": "open", "benchmark": "llama3.1-8b"}
    (path := tmp_path / "s.yaml").write_text(
        yaml.safe_dump(content | {"hardware": {"launch": "./go.sh {port}"}})
    )
    fingerprints = []
    for script in ("serve --fast", "serve --slow"):
        (tmp_path / "go.sh").write_text(script)
        options = Definition.read(path).options("Offline")
        fingerprints.append(fingerprint.before_loading(options, load_benchmark("demo"), tiny_files, "", {}))
    assert shlex.split(options.launch) == [str(tmp_path / "go.sh"), "{port}"]
    assert "go.sh" in fingerprints[0].differences(fingerprints[1])[0]
