"""The commands and scripts as a user types them."""

import ast
import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sut.cli import app, main
from sut.workloads import benchmark
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture
def sut(capfd):
    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capfd.readouterr()

    return call


def test_prepare_run_and_score(sut, tiny_llama, tiny_dataset, tmp_path):
    source, data, out = tmp_path / "rows.csv", tmp_path / "rows.pkl", tmp_path / "out"
    source.write_text("a,b,answer\nw20,w21,w20 w21\nw30,w31,w30 w99\n")
    prepare = ["--prompt", r"{a}\n\n{b}", "--reference", "answer", "--raw", "--out", data, "--json"]
    code, stdout, _ = sut("prepare", source, "--model", tiny_llama, *prepare)
    assert (code, json.loads(stdout)["input_tokens"]) == (0, 4)

    spellings = [
        "--model-path",
        tiny_llama,
        f"--dataset_path={data}",
        "--output_log_dir",
        out,
        "--lg-model-name",
        "DEMO",
    ]
    code, stdout, stderr = sut(
        "run",
        *spellings,
        "--scenario",
        "singlestream",
        "--accuracy",
        "--json",
        "--device",
        "tests.suts:Chatty",
    )
    result = json.loads(stdout)
    assert (code, result["format"], result["scenario"], result["scores"]["rouge1"]) == (
        0,
        1,
        "SingleStream",
        75,
    )
    assert result == json.loads((out / "result.json").read_text())
    assert "a line from the backend" in stderr

    code, stdout, _ = sut("score", out, "--json")
    scored = json.loads(stdout)
    assert (code, scored["scores"], scored["token_dtype"], scored["passed"]) == (
        0,
        result["scores"],
        "int32",
        None,
    )
    assert "another dataset" in sut("score", out, "--dataset", tiny_dataset)[2]


@pytest.mark.slow
def test_scripts(tiny_llama, tiny_dataset, tmp_path):
    environment = os.environ | {
        "CHECKPOINT_PATH": str(tiny_llama),
        "DATASET_PATH": str(tiny_dataset),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def script(*command):
        return subprocess.run(
            command, env=environment, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    flags = [
        "--device",
        "tests.suts:Echo",
        "--samples",
        "5",
        "--target-qps",
        "99",
        "--overwrite",
        "--out",
        tmp_path,
    ]
    for name, title in (
        ("offline", "Offline, performance"),
        ("server", "Server, performance"),
        ("accuracy", "Offline, accuracy"),
    ):
        assert script(f"scripts/run_{name}.sh", *flags).startswith(f"TRIAL: rows.json, {title}")
    log = ["--mlperf-accuracy-file", tmp_path / "mlperf_log_accuracy.json", "--dataset-file", tiny_dataset]
    printed = script(
        sys.executable,
        "scripts/evaluate_accuracy.py",
        *log,
        "--checkpoint-path",
        tiny_llama,
        "--dtype",
        "int32",
    )
    assert printed == (tmp_path / "accuracy.txt").read_text()
    assert ast.literal_eval(printed.splitlines()[-1])["gen_tok_len"] == sum(
        len(each[:6]) + 1 for each in tiny.prompts(5)
    )


@pytest.mark.slow
def test_compare_peers_keeps_its_figures_when_a_peer_fails(tiny_llama, tiny_dataset, tmp_path):
    flags = ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", "4", "--repeats", "1"]
    flags += ["--pace", shutil.which("false"), "--only", "llm-sut-bf16,pace-bf16,transformers-float32"]
    command = [sys.executable, ROOT / "scripts/compare_peers.py", *flags, "--json", tmp_path / "a.json"]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    assert ended.returncode == 3
    assert "pace-bf16 failed in round 1" in ended.stdout
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert "pace-bf16" not in results
    assert results["transformers-float32"]["agreement"] == 1
    assert results["llm-sut-bf16"]["agreement"] > 0.8
    assert 0 < results["llm-sut-bf16"]["tokens_per_second"] < results["llm-sut-bf16"]["limit"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--scenario", "batch"], "Offline, Server, Interactive, SingleStream"),
        (["run", "--max-new-tokens", "1"], "at least 2"),
        (["run", "--target-qps", "nan"], "--target-qps"),
        (["run", "--kv-dtype", "fp16"], "--kv-dtype"),
        (["run", "--random-weights", "--accuracy"], "meaningless"),
        (["run", "--benchmark", "nothing"], "one of: deepseek-r1, "),
        (["run", "--model", "./nothing"], "does not exist"),
        (["run", "--user-conf", "nothing.conf"], "nothing.conf"),
        (["run", "--out", __file__], "Cannot write results"),
        (["score", "nothing.json"], "does not exist"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(sut, arguments, message):
    code, stdout, stderr = sut(*arguments)
    assert (code, stdout) == (2, "")
    assert message in stderr
    assert "Traceback" not in stderr


def test_version(sut):
    assert sut("--version") == (0, f"llm-sut {importlib.metadata.version('llm-sut')}\n", "")


@pytest.fixture
def logging_command(monkeypatch):
    """Makes `sut benchmarks` write a DEBUG record in each package, and in a library."""

    def log():
        for name in ("sut.engine", "qsl.loader", "accuracy", "library"):
            logging.getLogger(name).debug("a step")
        return []

    monkeypatch.setattr(benchmark, "bundled_benchmarks", log)


@pytest.mark.parametrize(
    "line", ["--verbose benchmarks", "benchmarks --verbose", "--verbose benchmarks --verbose"]
)
def test_verbose_logs_our_records_once_on_stderr(sut, logging_command, line):
    code, stdout, stderr = sut(*line.split(), "--json")
    assert (code, json.loads(stdout)) == (0, {})
    assert [each.partition(" ")[2] for each in stderr.splitlines()] == [
        "DEBUG sut.engine: a step",
        "DEBUG qsl.loader: a step",
        "DEBUG accuracy: a step",
    ]
    assert sut("benchmarks", "--json") == (0, "{}\n", "")


def test_every_command_takes_verbose(sut):
    for command in app.registered_commands:
        assert sut(command.callback.__name__, "--verbose", "--help")[0] == 0


def test_importing_sets_up_no_logging():
    probe = (
        "import logging, sut.cli; loggers = map(logging.getLogger, ['sut', 'qsl', 'accuracy']);"
        "print(logging.root.handlers or any(each.handlers or each.level for each in loggers))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "False"


INTERRUPTED_IMPORT = """
import runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, about: event == "import" and about[0] == {!r} and signal.raise_signal(2))
runpy.run_module("sut", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "numpy.version", "sut.workloads.benchmark"])
def test_ctrl_c_during_the_imports_is_quiet(module):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT.format(module), "benchmarks"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_the_command_line_imports_no_heavy_library():
    heavy = {"torch", "transformers", "pandas", "nltk", "numpy", "jinja2", "pydantic"}
    probe = f"import sys, sut.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"
