"""The real Ollama, and Dynamo's real frontend before a worker that runs the mocks' model."""

import shlex
import socket
import sys
from pathlib import Path

import pytest

from sut import StopRules
from sut.model_files import ModelFiles
from tests import tiny
from tests.backends.endpoint import scripted_model
from tests.backends.endpoint.mocks import expected
from tests.backends.endpoint.scripted_model import ANSWERS, EOS
from tests.packages import conda_program, install

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture(scope="module")
def ollama():
    return conda_program("ollama", "ollama=0.24.0=cpu*")


def test_ollama_is_driven_by_chat(ollama, load, tmp_path):
    model = ModelFiles(str(scripted_model.save(tmp_path)))
    (tmp_path / "Modelfile").write_text('FROM ./model.gguf\nTEMPLATE "Be brief: {{ .Prompt }}"\n')
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"OLLAMA_HOST": host, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    script = f"{ollama} serve & until {ollama} create scripted; do sleep 0.2; done; wait"
    words = [
        *(f"{name}={value}" for name, value in variables.items()),
        "sh",
        "-c",
        f"cd {tmp_path}; {script}",
    ]
    rules = StopRules(20, eos=frozenset([EOS]))
    sut = load(model=model, rules=rules, launch=shlex.join(words), endpoint=host, accuracy=True)
    try:
        answers = tiny.answers(sut, [list(f"Answer number {key}".encode()) for key in "123"])
    finally:
        sut.close()
    assert answers == [[*ANSWERS[key].encode(), EOS] for key in "123"]
    assert (sut.engine, sut.describe()["text_only"]) == ("chat", True)


def test_dynamos_frontend_gives_every_id(load, tiny_llama, tmp_path, monkeypatch):
    site = install("ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1", "uvloop", "msgspec")
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("DYN_FILE_KV", str(tmp_path / "discovery"))
    for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE"):
        monkeypatch.setenv(f"DYN_{name}_HOST", "127.0.0.1")
    words = [sys.executable, str(Path(__file__).with_name("dynamo_worker.py")), str(tiny_llama), "{port}"]
    sut, prompts = load(launch=shlex.join(words), accuracy=True), tiny.prompts(6)
    try:
        for scenario in ("Server", "Offline"):
            sut.setup.options.scenario = scenario
            assert tiny.answers(sut, prompts) == list(map(expected, prompts))
    finally:
        sut.close()
    assert (sut.engine, sut.describe()["speculation_is_unseen"]) == ("dynamo", True)
