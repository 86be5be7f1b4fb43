"""An engine from a config and files, with no SUT."""

from pathlib import Path

import numpy as np
import pytest

from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.kernels import Chunk
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.request import Decoding, Inbox, Request, StopRules
from tests import tiny

PROMPTS = tiny.prompts(3, longest=30)


def built(folder, rules, **options):
    files = ModelFiles(str(folder))
    config = resolve_config(RunOptions(**options), files, Cpu(), Traffic(rules, np.array([30])))
    return config, build_engine(config, files)


@pytest.mark.parametrize("name", ["native", "transformers"])
def test_an_engine_serves_with_no_sut(tiny_llama, name):
    rules = StopRules(6, eos=frozenset(tiny.EOS))
    config, engine = built(tiny_llama, rules, engine=name)
    requests = [Request(row, np.array(prompt), rules) for row, prompt in enumerate(PROMPTS)]
    engine.serve(Inbox.holding(requests))
    assert [request.output for request in requests] == tiny.oracle_answers(tiny_llama, PROMPTS, rules)
    assert (config.engine, config.dtype) == (name, "float32")
    assert engine.describe()["threads"] == config.device.threads


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(temperature=1, top_k=1)])
def test_the_model_runner_gives_token_ids_whether_it_samples_or_not(tiny_llama, decoding):
    rules, prompt = StopRules(3, 0, decoding=decoding), PROMPTS[1][:20]
    (expected,) = tiny.oracle_answers(tiny_llama, [prompt], rules, eos_token_id=None)
    runner = built(tiny_llama, rules)[1].runner
    chunks = [Chunk(prompt[:5], 0, [[1]], 0, False), Chunk(prompt + expected[:2], 0, [[0]], 3, False)]
    assert list(runner.run(chunks, [Request(0, np.array(prompt), rules)] * 2).tokens) == expected


@pytest.mark.slow
def test_the_example_on_the_kernels_page_runs(capsys):
    page = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    exec(page.partition("```python\n")[2].partition("```")[0], {})
    assert "Paris" in capsys.readouterr().out
