"""vLLM's and SGLang's own code. Each takes gigabytes, so a variable names the Python of its environment."""

import itertools
import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.backends.endpoint.commands import server_command
from sut.backends.endpoint.protocols import PROTOCOLS, CompletionRequest
from sut.model_files import ModelFiles
from sut.request import Decoding
from tests import tiny
from tests.backends.endpoint.conftest import RULES

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
# With no visible GPU, vLLM accepts a Triton that has no driver.
ON_A_CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
FLAGS = [
    {},
    {"dtype": "fp8", "kv_dtype": "fp8", "tensor_parallel": 8, "batch_size": 64, "kv_memory": 2},
    {"dtype": "float16", "kv_dtype": "bfloat16", "random_weights": True, "trust_remote_code": True},
]
PARSED = {
    "vllm": {
        "max_num_seqs": 64,
        "tensor_parallel_size": 8,
        "max_model_len": 352,
        "enable_prefix_caching": False,
    },
    "sglang": {"max_running_requests": 64, "tp_size": 8, "context_length": 352, "disable_radix_cache": True},
}


def python_of(engine):
    name = f"{engine.upper()}_PYTHON"
    return os.environ.get(name) or pytest.skip(f"{name} does not name a Python that has {engine}")


def bodies(protocol):
    decodings = Decoding(), Decoding(temperature=0.7, top_p=0.9, top_k=5)
    for decoding, least, eos, stream in itertools.product(decodings, (1, 9), ([2, 7], []), (True, False)):
        completion = CompletionRequest([5, 6], 9, least, eos, decoding, 2**62 + 3, interval=100)
        for protocol.has_minimum in (True, False):
            yield protocol.encode(completion, stream, "tiny")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_its_parser_and_schemas_take_our_flags_and_bodies(engine, tiny_files, smol):
    commands = []
    for model, flags in [*((tiny_files, flags) for flags in FLAGS), (smol, {})]:
        setup = sut.Setup(
            options=sut.RunOptions(engine=engine, **flags),
            model=model,
            rules=RULES,
            prompt_lengths=np.array([300]),
        )
        words = [word.replace("{port}", "8000") for word in server_command(setup)]
        commands.append(words[words.index("serve") :])
    protocol = next(kind for kind in PROTOCOLS if kind.name == engine)(tiny_files)
    done = subprocess.run(
        [python_of(engine), HERE / "ask_parsers.py", engine],
        input=json.dumps([commands, list(bodies(protocol))]),
        env=os.environ | ON_A_CPU,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    parsed = json.loads(done.stdout.splitlines()[-1])
    fp8 = "fp8_per_tensor" if engine == "vllm" else "fp8"
    assert (PARSED[engine] | {"quantization": fp8, "port": 8000}).items() <= parsed[1].items()
    assert (parsed[2]["dtype"], parsed[2]["load_format"]) == ("float16", "dummy")
    assert parsed[3]["revision"] == smol.revision


def test_vllms_server_and_scheduler_answer_through_a_stand_in_worker(load, smol, tmp_path, monkeypatch):
    variables = ON_A_CPU | {"VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": str(HERE)}
    program = [python_of("vllm"), "-m", "vllm.entrypoints.cli.main", "serve"]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    speculation = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    extra = ["--worker-cls", "vllm_worker.Worker", "--enforce-eager", "--speculative-config", speculation]
    served = load(
        model=ModelFiles(str(smol.folder)),
        rules=sut.StopRules(250, eos=frozenset([2])),
        accuracy=True,
        engine="vllm",
        launch=shlex.join([*(f"{name}={value}" for name, value in variables.items()), *program]),
        engine_args=shlex.join(extra),
    )
    prompts = tiny.prompts(6)
    answers = [[*prompt[:6], 2] for prompt in prompts]
    try:
        assert tiny.answers(served, prompts) == answers
        served.setup = replace(served.setup, rules=sut.StopRules(250, 250))
        assert tiny.answers(served, prompts) == [(answer * 250)[:250] for answer in answers]
        unlaunched = load(model=smol, endpoint=served.describe()["servers"][0]["url"]).describe()
    finally:
        served.close()
    facts = served.describe()
    assert (served.dtype, facts["speculation"], facts["draft_tokens"]) == ("bfloat16", "ngram", [3])
    assert (facts["servers"][0]["stream_interval"], facts["servers"][0]["tokenizer_checked"]) == (100, True)
    assert (unlaunched["draft_is_unnamed"], unlaunched["draft_tokens"]) == (True, [3])
