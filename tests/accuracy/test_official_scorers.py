"""Our figures against MLCommons' scorers, on the same logs and to the last digit."""

import ast
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nltk
import pandas as pd
import pytest

import sut
from accuracy import matchers, read_accuracy_txt
from accuracy.sentences import sentence_splitter
from sut.workloads.benchmark import load_benchmark
from tests import official
from tests.conftest import SENTENCE_DATA

# What each official script printed for `official.made_up_run`, less NumPy's wrappers and mixtral's mbxp.
PRINTED = {
    "gptj": "{'rouge1': '30.2376', 'rouge2': '5.9295', 'rougeL': '21.1203', 'rougeLsum': "
    "'29.0769', 'gen_len': 42526, 'gen_num': 600}",
    "llama2-70b": "{'rouge1': 29.5972, 'rouge2': 5.7597, 'rougeL': 20.7392, 'rougeLsum': 28.4285, "
    "'gen_len': 43098, 'gen_num': 600, 'gen_tok_len': 22950, 'tokens_per_sample': 38.2}",
    "llama3.1-8b": "{'rouge1': '29.9153', 'rouge2': '5.7969', 'rougeL': '21.0191', 'rougeLsum': "
    "'28.6587', 'gen_len': 42702, 'gen_num': 600}",
    "llama3.1-405b": "{'rougeL': 20.54063395106106, 'exact_match': 56.92518891687657, 'gen_len': 30285, "
    "'gen_num': 600, 'gen_tok_len': 21018, 'tokens_per_sample': 35.0}",
    "mixtral-8x7b": "{'rouge1': 30.762, 'rouge2': 5.6267, 'rougeL': 20.7, 'rougeLsum': 29.5338, 'gsm8k': "
    "11.956521739130435, 'gen_len': 13949, 'gen_num': 609, 'gen_tok_len': 18355, "
    "'tokens_per_sample': 30.1}",
    "deepseek-r1": "{'exact_match': 14.5, 'tokens_per_sample': 10.018333333333333, 'num-samples': 600}",
    "gpt-oss-120b": "'exact_match': 13.624",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only a tokenizer, and it has Harmony's markers as special tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(official.HARMONY, special_tokens=True)
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def made_up_run(folder, name, write_log):
    # Mixtral's script can be run with a stand-in for executing code. The others cannot.
    return official.made_up_run(folder, name, write_log, scorable=name != "mixtral-8x7b")


@pytest.mark.parametrize("name", PRINTED)
def test_accuracy_txt_is_what_the_official_script_printed(name, model, write_log, tmp_path):
    dataset, log = made_up_run(tmp_path, name, write_log)
    score = sut.score(log, dataset=dataset, model=str(model), benchmark=name, trust_log=True)
    assert score.accuracy_txt().splitlines()[-1] == PRINTED[name]
    (tmp_path / "accuracy.txt").write_text(score.accuracy_txt())
    assert read_accuracy_txt(tmp_path / "accuracy.txt") == score.scores


@pytest.mark.slow
@pytest.mark.parametrize("sentences", ["tiny", "installed"])
@pytest.mark.parametrize("name", official.NAMES)
def test_the_official_script_agrees(name, sentences, model, write_log, tmp_path, monkeypatch):
    clone, benchmark = official.clone(), load_benchmark(name)
    if sentences == "installed":
        monkeypatch.setattr(nltk.data, "path", [each for each in nltk.data.path if each != SENTENCE_DATA])
        if not sentence_splitter():
            pytest.skip("NLTK's punkt_tab is not installed")
    dataset, log = made_up_run(tmp_path, name, write_log)
    score = sut.score(log, dataset=dataset, model=str(model), benchmark=name, trust_log=True)
    scorer = benchmark.official_scorer
    arguments = scorer.arguments_for(log=log, dataset=dataset, model=model, folder=tmp_path)
    command = [
        sys.executable,
        "-B",
        Path(__file__).with_name("run_official.py"),
        model,
        clone / scorer.script,
    ]
    environment = os.environ | {"NLTK_DATA": os.pathsep.join(nltk.data.path)}
    printed = subprocess.check_output([*command, *arguments], env=environment, cwd=tmp_path, text=True)
    (tmp_path / "accuracy.txt").write_text(printed)
    assert read_accuracy_txt(tmp_path / "accuracy.txt") == score.scores

    patterns = runpy.run_path(clone / "tools/submission/submission_checker/constants.py")["ACC_PATTERN"]
    found = [
        match[1]
        for pattern in patterns.values()
        for line in score.accuracy_txt().splitlines()
        if (match := re.match(pattern, line))
    ]
    assert {score.scores[name] for name in benchmark.bounds if name != "mbxp"} <= set(map(float, found))


def official_functions(script):
    """The script's functions, without its imports of models and graders."""
    tree = ast.parse((official.clone() / "language" / script).read_text())
    body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
    names = {"re": re, "pd": pd}
    exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, body)), names)
    return SimpleNamespace(**names)


@pytest.mark.slow
def test_each_answer_is_graded_as_the_official_functions_grade_it():
    r1, oss = map(official_functions, ("deepseek-r1/eval_accuracy.py", "gpt-oss-120b/eval_accuracy.py"))
    long, mix = map(
        official_functions, ("llama3.1-405b/evaluate-accuracy.py", "mixtral-8x7b/evaluate-accuracy.py")
    )

    def choice(script, letters):
        parse, evaluate = script.parse_multiple_choice, script.evaluate_multiple_choice
        return lambda reference, answer: 100 * evaluate(parse(answer, letters[-1]), reference, letters)

    def gsm8k(reference, answer):
        number = mix.try_float(mix.maybe_remove_comma(mix.find_number(answer.split("\nQ:")[0])))
        return 100 * (number is not None and number == mix.try_float(reference))

    oracles = {
        "gpqa": (matchers.choice_of_4, choice(r1, "ABCD")),
        "mmlu_pro": (matchers.choice_of_10, choice(r1, "ABCDEFGHIJ")),
        "gpqa_diamond": (matchers.harmony_choice_of_4, choice(oss, "ABCD")),
        "aime": (
            matchers.aime,
            lambda wanted, given: 100 * r1.evaluate_aime(r1.parse_aime_answer(given), wanted),
        ),
        "GSM8K": (matchers.gsm8k, gsm8k),
        "niah_em": (matchers.needles, lambda *pair: long.niah_em(*pair)["exact_match"]),
        "qa_em": (matchers.short_answer, lambda *pair: long.qa_em(*pair)["exact_match"]),
    }
    for kind, (ours, theirs) in oracles.items():
        rng = random.Random(0)
        pairs = [official.pair(kind, rng) for _ in range(30_000)]
        assert [pair for pair in pairs if ours(*pair) != theirs(*pair)][:3] == [], kind
        assert 2 < sum(ours(*pair) for pair in pairs) / len(pairs) < 98, kind
