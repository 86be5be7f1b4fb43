"""The manual's examples as 82d8c5a printed them."""

import ast
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.model_files import ModelFiles
from tests import tiny
from tests.released.comparing import read_json

MANUAL = Path(__file__).with_name("manual")
RULES = sut.StopRules(max_new_tokens=8, eos=frozenset(tiny.EOS))


def test_a_users_own_sut_answers_as_transformers_does(tiny_llama):
    prompts = tiny.prompts(3, longest=20)
    setup = sut.Setup(
        options=sut.RunOptions(),
        model=ModelFiles(str(tiny_llama)),
        rules=RULES,
        prompt_lengths=np.array([20]),
    )
    own = runpy.run_path(str(MANUAL / "my_module.py"))["MySUT"](setup)
    own.load()
    requests = [sut.Request(row, np.array(prompt, np.int32), RULES) for row, prompt in enumerate(prompts)]
    own.serve(sut.Inbox.holding(requests))
    assert [request.output for request in requests] == tiny.oracle_answers(tiny_llama, prompts, RULES)


@pytest.mark.slow
def test_a_users_own_sut_runs_from_the_working_folder(command, stored, tiny_llama):
    shutil.copy(MANUAL / "my_module.py", stored)
    inputs = ["--model", tiny_llama, "--dataset", "half-finished/rows.json", "--max-new-tokens", 8]
    trial = ["--accuracy", "--samples", 8, "--out", "own"]
    code, _, complaint = command("run", "--device", "my_module:MySUT", *inputs, *trial)
    assert code == 0, complaint
    result = sut.RunResult.load("own")
    assert (result.status, result.engine, result.dtype) == ("trial", "my-engine", "float32")
    entries = sorted(read_json("own/mlperf_log_accuracy.json"), key=lambda entry: entry["qsl_idx"])
    answers = [np.frombuffer(bytes.fromhex(entry["data"]), np.int32).tolist() for entry in entries]
    prompts = [row["tok_input"] for row in read_json("half-finished/rows.json")]
    assert answers == tiny.oracle_answers(tiny_llama, prompts, RULES)


@pytest.mark.slow
def test_the_python_example_runs_and_scores_the_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # its int8 is a precision of the CPU
    script = shutil.copy(MANUAL / "python_api.py", tmp_path)
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    first, *_, last = ended.stdout.strip().splitlines()
    status, scores = first.split(" ", 1)
    scores = ast.literal_eval(scores)
    assert (status, scores["gen_num"]) == ("trial", 16)
    assert scores["rouge1"] > 5
    assert ast.literal_eval(last) == scores
