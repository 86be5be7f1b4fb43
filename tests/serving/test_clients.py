"""The `openai` package and guidellm, against the real SmolLM2."""

import json
import os
import subprocess
import sys

import pytest

import sut
from tests import packages
from tests.serving.calls import begin_stream

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("served-smol")]
PROMPTS = ["Write 'good morning' in Japanese, with emoji 🙂", "Name three rivers."]


@pytest.fixture(scope="module")
def server(serving, smol):
    with serving("cpu", model=smol.name, served_model_name=None, dtype="int8") as server:
        yield server


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 7}])
def test_the_openai_package_gets_the_text_of_generate(server, sampling, tmp_path):
    prompts = PROMPTS[: 1 if sampling else None]  # each further row of `generate` has a seed of its own
    answers, _ = sut.generate(
        sut.GenerateOptions(
            prompts=prompts, device="cpu", dtype="int8", max_new_tokens=40, out=tmp_path, **sampling
        )
    )
    for answer in answers:
        messages = [{"role": "user", "content": answer.prompt}]
        asked = {"model": server.model_name, "messages": messages, "max_tokens": 40, **sampling}
        whole = server.client.chat.completions.create(**asked)
        chunks = server.client.chat.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer.text
        assert whole.choices[0].message.content == answer.text
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
            answer.input_tokens,
            answer.output_tokens,
        )


def test_clients_that_leave_give_their_pages_back(serving, smol):
    with serving("cpu", model=smol.name, dtype="int8") as server:
        for _ in range(6):
            begin_stream(server.url, [1000] * 300, max_tokens=7000)[0].close()
    facts = server.wait().backend
    assert facts["requests"]["cancelled"] == 6
    token_bytes = 2 * 30 * 192  # keys and values, in each layer, of each KV head's channels
    assert 300 * token_bytes < facts["kv_peak_bytes"] < 3 * 300 * token_bytes


def test_guidellm_measures_it(server, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(packages.install_with_dependencies("guidellm==0.8.1"))}
    flags = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=12",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output": "kind=json,path=report.json",
    }
    words = [word for pair in flags.items() for word in pair]
    command = [sys.executable, "-m", "guidellm", "run", "--disable-console", *words]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (12, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 16
