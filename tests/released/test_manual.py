"""Every example of today's manual and of the released one, as typed."""

import json
import re
import shlex
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
import yaml

import sut
from qsl.pickles import write_pickle
from sut.backends.coroutines import complete
from sut.model_files import ModelFiles
from sut.report.progress import ProgressDisplay
from tests import tiny
from tests.released import examples
from tests.released.comparing import read_json, validated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = sut.StopRules(max_new_tokens=8, eos=frozenset(tiny.EOS))
PROMPTS = tiny.prompts(3, longest=20)
STARTS_A_RUN = re.compile(r"sut\.(run|tune|sweep|bench|generate|serve|submit)\(")
# What an example must have done, by a piece of its text. It is given the example's variables.
OUTCOMES = {
    "build_engine(": lambda names: names.request.done and names.request.output,
    "load_dataset(": lambda names: names.dataset.prompt(0).tolist() == PROMPTS[0],
    "score_log(": lambda names: names.score.passed and names.score.scores["rouge1"] == 100,
    "def same_words": lambda names: names.same_words("a B", "b a") and not names.same_words("a", "b"),
    "result = sut.run(": lambda names: names.result.status == "trial",
    "sut.serve(": lambda names: names.server.wait().status == "trial",
    "found = sut.sweep(": lambda names: names.found.points and len(names.found.curves) == 2,
}


class Parsed(BaseException):
    """Not an Exception, so that no handler takes it for a failure."""


def stop(*_, **__):
    raise Parsed


@pytest.mark.parametrize("line", examples.each(examples.command_lines))
def test_a_command_line_is_accepted(command, line, tmp_path, monkeypatch):
    """It is stopped once its options are built and checked, where its work would begin."""
    monkeypatch.setattr(ProgressDisplay, "__enter__", stop)
    monkeypatch.setattr(sut, "explain", stop)
    for owner, name in ((subprocess.Popen, "__init__"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("The command has begun its work."))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "vllm").touch(0o755)
    try:
        code, _, complaint = command(*shlex.split(re.sub(r"\$[A-Z_]+", "2", line))[1:])
    except Parsed:
        return
    assert code == 0, complaint


@pytest.mark.parametrize("text", examples.each(examples.definitions))
def test_a_yaml_file_is_valid(text, tmp_path):
    keys = yaml.safe_load(text)
    if {"submitter", "benchmark", "hardware", "techniques", "per_scenario", "system"} & set(keys):
        required = {"submitter": "Example", "division": "open", "benchmark": "llama3.1-8b"}
    else:
        required = {"name": "example"}
    # Some examples are only a part of a file.
    added = "".join(f"{key}: {value}\n" for key, value in required.items() if key not in keys)
    (path := tmp_path / "example.yaml").write_text(added + text)
    assert set(keys) <= validated(path).model_fields_set


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = transformers.LlamaConfig(**tiny.SHAPE | {"max_position_embeddings": 2048})
    return tiny.save_model(tmp_path_factory.mktemp("manual"), config)


@pytest.fixture
def stand_ins(model, tmp_path, monkeypatch):
    """A working folder with what the examples name. A folder of a model's name takes the hub's place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # int8 is a precision of the CPU
    monkeypatch.setattr(sys, "path", list(sys.path))  # --device adds the working folder to it
    (tmp_path / MODEL).parent.mkdir()
    (tmp_path / MODEL).symlink_to(model)
    write_pickle(tmp_path / "dolly.pkl", {"tok_input": PROMPTS, "output": list(map(tiny.text, PROMPTS))})
    entries = [
        {"seq_id": row, "qsl_idx": row, "data": np.int32(prompt).tobytes().hex(), "token_count": len(prompt)}
        for row, prompt in enumerate(PROMPTS)
    ]
    (log := tmp_path / "results/accuracy/mlperf_log_accuracy.json").parent.mkdir(parents=True)
    log.write_text(json.dumps(entries))
    monkeypatch.setitem(sys.modules, "my_engine", SimpleNamespace(connect=partial(connect, model)))
    briefly = partial(sut.SweepOptions, concurrency=[1, 2], min_duration=0.2)
    monkeypatch.setattr(sut, "SweepOptions", briefly)
    return log


async def connect(model, lanes):
    async def stream(prompt, limit):
        for token in tiny.oracle_answers(model, [prompt], RULES)[0]:
            yield [token]

    return SimpleNamespace(stream=stream)


def slow_if_it_runs(program):
    return pytest.mark.slow if STARTS_A_RUN.search(program) else ()


@pytest.mark.parametrize("program", examples.each(examples.programs, slow_if_it_runs))
def test_a_program_runs(program, stand_ins, model):
    assert not re.search(r"endpoint=|launch=|ray_address=|port=[1-9]", program), "It needs its own server."
    names = {"__name__": "example"}
    if "score_log(log" in program and "log =" not in program:  # d2612e9 left these two to the reader
        names |= {"log": stand_ins, "tokenizer": ModelFiles(MODEL).tokenizer}
    exec(program, names)
    for piece, holds in OUTCOMES.items():
        assert piece not in program or holds(SimpleNamespace(**names)), piece
    for name in re.findall(r"^class (\w+)\((?:sut\.)?SUT\)", program, re.MULTILINE):
        assert answers_of(names[name]) == tiny.oracle_answers(model, PROMPTS, RULES)


def answers_of(sut_class):
    files, lengths = ModelFiles(MODEL), np.array([20])
    own = sut_class(sut.Setup(options=sut.RunOptions(), model=files, rules=RULES, prompt_lengths=lengths))
    complete(own.load)
    return tiny.answers(own, PROMPTS)


@pytest.mark.slow
def test_the_released_own_sut_runs_from_the_working_folder(command, stand_ins, model, tmp_path):
    (program,) = (each for each in examples.programs(examples.RELEASED.read_text()) if "class MySUT" in each)
    (tmp_path / "my_module.py").write_text(program)
    trial = ["--dataset", "dolly.pkl", "--max-new-tokens", 8, "--accuracy", "--samples", 3, "--out", "own"]
    code, _, complaint = command("run", "--device", "my_module:MySUT", *trial)
    assert code == 0, complaint
    result = sut.RunResult.load("own")
    assert (result.status, result.engine, result.dtype) == ("trial", "my-engine", "float32")
    entries = sorted(read_json("own/mlperf_log_accuracy.json"), key=lambda entry: entry["qsl_idx"])
    answers = [np.frombuffer(bytes.fromhex(entry["data"]), np.int32).tolist() for entry in entries]
    assert answers == tiny.oracle_answers(model, PROMPTS, RULES)


@pytest.mark.slow
def test_the_real_demo_scores_the_same_in_its_run_and_afterwards(tmp_path):
    result = sut.run(sut.RunOptions(device="cpu", dtype="int8", accuracy=True, samples=16, out=tmp_path))
    assert (result.status, result.scores["gen_num"]) == ("trial", 16)
    assert result.scores["rouge1"] > 5
    assert sut.score(result.out, samples=16).scores == result.scores
