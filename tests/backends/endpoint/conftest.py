import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.backends.endpoint import EndpointSUT
from sut.model_files import ModelFiles
from tests import tiny

RULES = sut.StopRules(20, eos=frozenset(tiny.EOS))


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("SUT_API_KEY", "SUT_API_USER", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start():
    """Starts a mock, for as long as the test lasts."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def tiny_files(tiny_llama):
    return ModelFiles(str(tiny_llama))


@pytest.fixture
def load(tiny_files):
    """An EndpointSUT without LoadGen. Its notes are in `setup.watcher.messages`."""

    def load(*servers, rules=RULES, model=tiny_files, longest=300, logs_answers=False, **options):
        defaults = {"scenario": "Server", "endpoint": [server.url for server in servers]}
        options = sut.RunOptions(**defaults | options)
        setup = sut.Setup(
            options=options,
            model=model,
            rules=rules,
            prompt_lengths=np.array([longest]),
            watcher=tiny.Notices(),
            logs_answers=logs_answers,
        )
        loaded = EndpointSUT(setup)
        loaded.load()
        return loaded

    return load


@pytest.fixture
def command(tmp_path):
    """Runs `sut` into tmp_path/out."""

    def command(*words):
        return subprocess.run(
            [sys.executable, "-m", "sut", *map(str, words), "--json", "--out", tmp_path / "out"],
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
        )

    return command
