import json
import os
import sys
from pathlib import Path

import pytest
import torch

import sut
from sut import redaction
from tests import tiny

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
# A Punkt model that knows one abbreviation. It comes first, so no test depends on what is installed.
SENTENCE_DATA = str(Path(__file__).with_name("nltk_data"))
os.environ["NLTK_DATA"] = os.pathsep.join(
    dict.fromkeys(filter(None, [SENTENCE_DATA, *os.environ.get("NLTK_DATA", "").split(os.pathsep)]))
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the demo dataset out of the user's cache, and downloaded models where they are."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def node_packages():
    """Those that `make test-all` installs, to run JavaScript and TypeScript."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_PATH", str(Path(sys.prefix, "node_modules")), prepend=":")
        yield


@pytest.fixture(autouse=True)
def independent_of_earlier_tests():
    """Which of them ran in this process differs from run to run."""
    torch.manual_seed(0)
    secrets = redaction._remembered
    yield
    redaction._remembered = secrets


@pytest.fixture
def no_sentence_data(monkeypatch):
    """In this process. Those that it starts keep the data."""
    monkeypatch.setattr("nltk.data.path", [])


@pytest.fixture(scope="session")
def smol():
    from sut.model_files import ModelFiles

    return ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A random model's folder, with a word-level tokenizer."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny-llama"), "llama3")


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    rows = [{"tok_input": prompt, "output": tiny.text(prompt[:6])} for prompt in tiny.prompts(24)]
    path = tmp_path_factory.mktemp("tiny-data") / "rows.json"
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture(scope="session")
def dolly_prompts(smol):
    import qsl

    path = SHARED_DATA / "dolly-context-1000.jsonl"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:24]]
    texts = [f"{row['context']}\n\n{row['instruction']}" for row in rows]
    return qsl.tokenise(texts, smol.tokenizer, chat_template=True)


@pytest.fixture
def run(tiny_llama, tiny_dataset, tmp_path):
    """A supervised run of the tiny model and dataset, into tmp_path/out."""

    def run(backend=None, **options):
        defaults = {
            "model": tiny_llama,
            "dataset": tiny_dataset,
            "max_new_tokens": 20,
            "out": tmp_path / "out",
        }
        device = {"device": f"tests.suts:{backend}"} if backend else {}
        return sut.run(sut.RunOptions(**defaults | device | options))

    return run
