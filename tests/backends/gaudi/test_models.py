"""Model families on optimum-habana, and the CPU's engines on the transformers that it pins."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.backends.gaudi.make_models import FAMILIES, FEW_PROMPTS, FEW_RULES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gaudi")]

TESTS = Path(__file__).parents[2]
QUICK_TESTS = "mistral or outputs_end or batched_beams"


def test_resumed_answers_equal_stock_transformers(gaudi, old_models, stock_answers, tiny_llama):
    broken = Path(shutil.copytree(old_models / "llama3", gaudi.folder / "broken"))
    weights = load_file(broken / "model.safetensors")
    weights["model.norm.weight"] = torch.full_like(weights["model.norm.weight"], torch.nan)
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    folders = [broken, tiny_llama, *(old_models / family for family in FAMILIES)]
    path = os.pathsep.join([str(gaudi.python.parent), *os.get_exec_path()])
    assert gaudi.run(Path(__file__).with_name("answer_on_a_card.py"), *folders, PATH=path).returncode == 0
    answers = json.loads((gaudi.folder / "answers.json").read_text())
    assert answers.pop("broken") == "FloatingPointError: the logits of sample 0 are not numbers"
    # This one was saved by transformers 5, which spells RoPE's settings another way.
    assert answers.pop(tiny_llama.name) == tiny.oracle_answers(tiny_llama, FEW_PROMPTS, FEW_RULES)
    assert answers == {family: stock_answers[family] for family in FAMILIES}


def test_the_cpus_engines_run_on_the_oldest_transformers(gaudi):
    files = [TESTS / "engine" / name for name in ("test_models.py", "test_decoding.py")]
    chosen = ["-k", QUICK_TESTS, "--basetemp", gaudi.folder / "inner"]
    ran = gaudi.run("-m", "pytest", "--quiet", "-p", "no:cacheprovider", *files, *chosen, PYTHONPATH="")
    assert ran.returncode == 0, ran.stdout.decode()
