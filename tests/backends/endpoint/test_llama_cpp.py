"""The real llama.cpp server."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sut import InputError, ServeOptions, StopRules, serve
from sut.backends.endpoint.protocols import ServerFailure
from sut.model_files import ModelFiles
from sut.records.result import SERVER_LOG_FILE
from sut.request import Decoding
from tests import tiny
from tests.backends.endpoint import scripted_model
from tests.backends.endpoint.scripted_model import ANSWERS, EOS
from tests.packages import conda_program
from tests.serving.calls import call, metrics

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama-cpp")]
RULES = StopRules(20, eos=frozenset([EOS]))
ASCII, WIDE, WIDE_FIRST, EMPTY = ANSWERS
SLOTS = 3


def prompt(key):
    return list(f"Some words, and then answer number {key}".encode())


def expected(key):
    return [*ANSWERS[key].encode(), EOS]


@pytest.fixture(scope="module")
def program():
    return conda_program("llama-server", "llama.cpp=9222=cpu*")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelFiles(str(scripted_model.save(tmp_path_factory.mktemp("scripted"))))


@contextlib.contextmanager
def serving(program, model, folder, *flags):
    log = folder / "server.log"
    words = ["-m", model.folder / "model.gguf", "--host", "127.0.0.1", "--port", 0, "-t", 1, "-np", SLOTS]
    # Its defaults are to have no effect, and these would change every answer.
    words += ["-c", SLOTS * 512, "--temp", 50, "--presence-penalty", 100, *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with log.open("w") as file:
        process = subprocess.Popen([program, *map(str, words)], stdout=file, stderr=file, env=environment)
    try:
        deadline = time.monotonic() + 120
        while not (
            ready := re.search(r"listening on (http://127.0.0.1:\d+)\s", log.read_text(errors="replace"))
        ):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.05)
        yield SimpleNamespace(url=ready[1])
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(program, model, tmp_path_factory):
    with serving(program, model, tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def connect(load, server, model):
    return lambda to=server, **options: load(to, **{"model": model, "rules": RULES} | options)


def test_offline_has_every_id_and_reuses_no_kv(connect):
    keys, sut = [ASCII, WIDE, WIDE_FIRST] * 4, connect(scenario="Offline", accuracy=True)
    assert tiny.answers(sut, list(map(prompt, keys))) == list(map(expected, keys))
    facts = sut.describe()["servers"][0]
    assert (sut.engine, sut.batch_size, sut.setup.watcher.messages) == ("llama.cpp", SLOTS, [])
    assert (facts["tokenizer_checked"], facts["cached_prompt_tokens"]) == (True, 0)


@pytest.mark.parametrize("most", [20, 5])  # 5 ends inside a character
def test_the_stream_drops_ids_and_the_counts_stay_exact(connect, most):
    keys, sut = [ASCII, WIDE, WIDE_FIRST], connect(rules=replace(RULES, max_new_tokens=most))
    answers = tiny.answers(sut, list(map(prompt, keys)))
    assert list(map(len, answers)) == [len(expected(key)[:most]) for key in keys]
    assert answers[0] == expected(ASCII)[:most]
    assert sut.describe()["tokens_without_ids"] == {20: 7, 5: 4}[most]


def test_a_server_in_front_of_it_passes_on_every_character(server, model, tmp_path):
    with serve(ServeOptions(endpoint=server.url, model=model.name, port=0, out=tmp_path)) as front:
        for key in (WIDE, WIDE_FIRST):
            _, reply = call(front.url, "/v1/completions", {"prompt": prompt(key), "max_tokens": 20})
            assert reply["choices"][0]["text"] == ANSWERS[key]
            for most in (1, 2, 5, 20):  # some end inside a character
                body = {"prompt": prompt(key), "max_tokens": most, "return_token_ids": True}
                (choice,) = call(front.url, "/v1/completions", body)[1]["choices"]
                assert choice["token_ids"] == expected(key)[:most]
        counts = metrics(front.url)
    assert counts["sut_time_per_output_token_seconds_count",] >= 6  # only streamed answers have one
    assert not front.wait().backend["kv_reuse"]


@pytest.mark.parametrize("scenario", ["Offline", "Server"])
@pytest.mark.parametrize(
    ("key", "rules", "answer"),
    [
        (EMPTY, RULES, [*b"QRS", EOS]),
        (EMPTY, replace(RULES, min_new_tokens=4), [*b"QRSQRS", EOS]),
        (EMPTY, StopRules(7), b"QRSQRSQ"),
        (ASCII, replace(RULES, stop_sequences=(tuple(b"n w"),)), b"plain w"),
        (ASCII, replace(RULES, eos=frozenset([EOS, ord("i")])), b"plai"),
    ],
)
def test_the_rules_that_it_lacks_are_kept_for_it(connect, scenario, key, rules, answer):
    assert tiny.answers(connect(rules=rules, scenario=scenario, accuracy=True), [prompt(key)]) == [
        list(answer)
    ]


def test_sampling_repeats_for_a_row_and_differs_between_rows(connect):
    sut = connect(rules=replace(RULES, decoding=Decoding(temperature=20, top_k=3)), scenario="Offline")
    first, again = (tiny.answers(sut, [prompt(ASCII)] * 6) for _ in range(2))
    assert first == again
    assert len(set(map(tuple, first))) > 1


def test_the_preflight_refuses_another_tokenizer_and_a_small_context(connect, smol):
    with pytest.raises(InputError, match="is not that of"):
        connect(model=smol)
    with pytest.raises(InputError, match="exceed the 512"):
        connect(longest=500)
    with pytest.raises(InputError, match="bits each, so they are not int8"):
        connect(dtype="int8")


def test_it_takes_a_key_and_its_death_is_named(connect, program, model, tmp_path, monkeypatch):
    with serving(program, model, tmp_path, "--api-key", "sk-1") as guarded:
        with pytest.raises(InputError, match="needs a key"):
            connect(guarded)
        monkeypatch.setenv("SUT_API_KEY", "sk-1")
        sut = connect(guarded)
    with pytest.raises(ServerFailure, match="Connection refused"):
        tiny.answers(sut, [prompt(ASCII)])


@pytest.fixture
def run(command, server, model, tmp_path):
    def run(keys, scenario, *words):
        rows = [{"tok_input": prompt(key), "output": ANSWERS[key]} for key in keys]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        inputs = ["--model", model.folder, "--dataset", tmp_path / "rows.json", "--endpoint", server.url]
        done = command(*words, *inputs, "--scenario", scenario, "--target-qps", 100)
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.mark.parametrize("scenario", ["Offline", "Server"])
def test_a_performance_run_is_valid_with_exact_counts(run, scenario):
    code, result = run([WIDE] * 8, scenario, "run", "--min-duration", 0, "--ttft", 60_000, "--tpot", 60_000)
    assert (code, result["status"]) == (0, "valid")
    assert result["output_tokens"] == result["samples"] * len(expected(WIDE))


@pytest.mark.parametrize(("scenario", "key"), [("Offline", WIDE), ("Server", ASCII)])
@pytest.mark.parametrize("words", [("run", "--accuracy"), ("compliance", "TEST06")])
def test_accuracy_and_test06_pass_where_every_id_arrives(run, scenario, key, words):
    code, result = run([ASCII, key], scenario, *words)
    assert code == 0
    assert result["scores"]["rouge1"] == 100 if words[0] == "run" else result["passed"]


@pytest.mark.parametrize("words", [("run", "--accuracy"), ("compliance", "TEST06")])
def test_accuracy_and_test06_fail_by_name_where_the_stream_drops_ids(run, words):
    code, result = run([ASCII, WIDE], "Server", *words)
    assert (code, result["tokens_per_second"]) == (3, None)
    assert "sample 1, dropped token ids: it counted 12 tokens and sent 6 ids" in result["reasons"][0]


@pytest.mark.parametrize("protocol", ["text", "chat"])
@pytest.mark.parametrize("accuracy", [True, False])
def test_its_openai_routes_give_the_same_answers_by_text(connect, protocol, accuracy):
    keys, sut = [ASCII, WIDE, WIDE_FIRST], connect(protocol=protocol, accuracy=accuracy)
    assert tiny.answers(sut, list(map(prompt, keys))) == list(map(expected, keys))
    assert (sut.engine, sut.describe()["kv_reuse"], len(sut.setup.watcher.messages)) == (protocol, False, 1)
    exact = connect(protocol=protocol, rules=StopRules(30, 30), accuracy=accuracy)
    assert len(tiny.answers(exact, [prompt(ASCII)])[0]) == 30


def test_its_speculation_is_seen(connect, program, model, tmp_path):
    with serving(program, model, tmp_path, "--spec-type", "ngram-simple") as speculating:
        assert connect(speculating).describe()["speculation"]
    assert "speculation" not in connect().describe()


@pytest.fixture
def rows(program, tmp_path, monkeypatch):
    """A dataset, for commands that find the server's program on PATH."""
    monkeypatch.setenv("PATH", f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (path := tmp_path / "rows.json").write_text(
        json.dumps([{"tok_input": prompt(ASCII), "output": ANSWERS[ASCII]}] * 8)
    )
    return path


def test_tune_starts_it_once(command, model, rows, tmp_path):
    flags = ["--engine", "llama.cpp", "--threads", 1, "--batch-size", 2, "--kv-dtype", "fp32"]
    done = command("tune", "--model", model.folder, "--dataset", rows, *flags, "--min-duration", 1)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (done.returncode, result["status"], result["engine"]) == (0, "valid", "llama.cpp")
    assert (result["backend"]["batch_size"], result["backend"]["kv_reuse"]) == (2, False)
    assert (tmp_path / "out" / SERVER_LOG_FILE).read_text().count("listening on") == 1


def test_a_gguf_file_is_all_that_it_needs(command, model, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = shutil.copy(model.folder / "model.gguf", tmp_path / "alone.gguf")
    refused = command("run", "--model", file, "--dataset", rows, "--device", "cpu")
    assert refused.returncode == 2 and "--engine llama.cpp" in refused.stderr
    done = command(
        "run", "--model", file, "--dataset", rows, "--engine", "llama.cpp", "--threads", 1, "--accuracy"
    )
    assert (done.returncode, json.loads(done.stdout)["scores"]["rouge1"]) == (0, 100)


def test_a_submission_is_rehearsed_with_its_command_shown_and_recorded(command, model, rows, tmp_path):
    content = {
        "submitter": "Example",
        "division": "open",
        "benchmark": "llama3.1-8b",
        "scenarios": ["Offline"],
    }
    hardware = {"engine": "llama.cpp", "threads": 1, "engine_args": "--no-warmup"}
    content |= {"model": str(model.folder), "dataset": rows.name, "hardware": hardware, "min_duration": 0}
    (path := tmp_path / "submission.yaml").write_text(yaml.safe_dump(content))
    done = command("submit", path, "--rehearsal")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "done")
    assert done.stderr.index("its server with: llama-server --model") < done.stderr.index("== Offline")
    (readme,) = (path.read_text() for path in tmp_path.glob("out/open/*/results/*/*/Offline/README.md"))
    assert re.search(
        r"Server's version \| llama.cpp b.*\n.*Server's command \| llama-server .* --no-warmup", readme
    )
    assert "32.0 bits a weight" in (tmp_path / "out/open/Example/documentation/calibration.md").read_text()
    assert len(list(tmp_path.glob(f"out/runs/*/{SERVER_LOG_FILE}"))) == 3  # performance, accuracy and TEST06


def test_its_death_on_a_damaged_file_is_named(command, model, rows, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes((model.folder / "model.gguf").read_bytes()[:9000])
    flags = ["--engine", "llama.cpp", "--engine-args", f"-m {damaged}"]
    done = command("run", "--model", model.folder, "--dataset", rows, *flags)
    assert done.returncode == 3
    assert re.search(r"(?s)The server died.*failed to load model", json.loads(done.stdout)["reasons"][0])


def test_a_server_in_front_of_its_text_counts_as_it_does(server, model, tmp_path):
    options = ServeOptions(endpoint=server.url, protocol="text", model=model.name, port=0, out=tmp_path)
    with serve(options) as front:
        for most in (3, 4, 5, 6, 20):  # some end inside a character
            _, reply = call(front.url, "/v1/completions", {"prompt": prompt(WIDE), "max_tokens": most})
            assert reply["usage"]["completion_tokens"] == len(expected(WIDE)[:most])
