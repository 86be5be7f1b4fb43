"""Commands import only the libraries that they use, and packages offer their names without importing them."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from qsl.pickles import write_pickle
from sut.model_files import ModelFiles
from tests import tiny

LARGE = {
    "torch",
    "transformers",
    "aiohttp",
    "joblib",
    "nltk",
    "pandas",
    "pyarrow",
    "rouge_score",
    "scipy",
    "xopen",
}


def imported_by(*words):
    done = subprocess.run(
        [sys.executable, "-m", "sut", *words],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},  # unlike -X importtime, it reaches the worker too
        capture_output=True,
        text=True,
        check=True,
    )
    return set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("command", "device", "needed"),
    [("check", "cpu", set()), ("run", "tests.suts:Echo", set()), ("run", "cpu", {"torch"})],
)
def test_a_prepared_dataset_needs_no_large_library(command, device, needed, tiny_llama, tmp_path):
    prompts, dataset = tiny.prompts(4), tmp_path / "rows.pkl"
    write_pickle(dataset, {"tok_input": prompts, "input": list(map(tiny.text, prompts))})
    inputs = ["--model", tiny_llama, "--dataset", dataset, "--device", device]
    imported = imported_by(command, *inputs, "--samples", "2", "--out", tmp_path / "out")
    assert "mlperf_loadgen" in imported
    assert imported & LARGE == needed


def test_a_tokenizer_that_has_loaded_before_needs_no_torch(tiny_llama, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("input,output\nw20,w21\n")
    assert ModelFiles(str(tiny_llama)).tokenizer
    imported = imported_by("prepare", rows, "--model", tiny_llama, "--raw", "--out", tmp_path / "rows.pkl")
    assert imported & {"torch", "transformers"} == {"transformers"}


@pytest.mark.parametrize("name", ["sut", "qsl"])
def test_a_package_has_every_name_that_it_lists(name):
    package = importlib.import_module(name)
    assert [listed for listed in package.__all__ if not hasattr(package, listed)] == []
