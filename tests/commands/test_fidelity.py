"""`sut fidelity`, with transformers as the oracle."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sut
from sut.cli import main
from sut.commands.fidelity import compare
from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles
from tests import tiny

RULES = sut.StopRules(70, min_new_tokens=3, eos=frozenset(range(2, 100)))


def engine_of(folder, **options):
    files, traffic = ModelFiles(str(folder)), Traffic(RULES, np.array([300]))
    return build_engine(resolve_config(sut.FidelityOptions(**options), files, Cpu(), traffic), files)


def logits_of(engine, prompt, answer):
    return torch.tensor(np.concatenate([step.logits for step in engine.predict(prompt, answer, RULES)]))


@pytest.fixture
def options(tiny_llama, tiny_dataset):
    return sut.FidelityOptions(model=tiny_llama, dataset=tiny_dataset, samples=6, max_new_tokens=70)


@pytest.mark.parametrize("family", ["qwen2", "granite-moe", "gpt2"])
def test_predictions_are_those_of_transformers(family, tmp_path):
    engine = engine_of(tiny.save_model(tmp_path, family), dtype="float32")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for prompt, length in zip(tiny.prompts(3), (70, 70, 1), strict=True):
        answer = tiny.prompts(2, length)[1] if length > 1 else [5]
        expected = tiny.oracle_logits(oracle, prompt, answer)
        torch.testing.assert_close(logits_of(engine, prompt, answer), expected, atol=2e-3, rtol=0)
        expected[:3, sorted(RULES.eos)] = -math.inf
        chosen = [token for step in engine.predict(prompt, answer, RULES) for token in step.tokens]
        assert chosen == expected.argmax(1).tolist()


@pytest.mark.slow
def test_the_figures_are_those_of_their_definitions(options, capsys):
    flags = ["--model", options.model, "--dataset", options.dataset, "--samples", 6, "--max-new-tokens", 70]
    with pytest.raises(SystemExit, match="0"):
        main(["fidelity", *map(str, flags), "--dtype", "fp32,int4", "--json"])
    outcome = json.loads(capsys.readouterr().out)
    same, int4 = outcome["precisions"]
    assert (same["dtype"], same["agreement"], same["kl"], same["perplexity_ratio"]) == ("float32", 1, 0, 1)
    assert same["agreement_interval"][0] < 0.9  # six rows prove little

    prompts, rules = tiny.prompts(24)[:6], sut.StopRules(70, eos=frozenset(tiny.EOS))
    answers = tiny.oracle_answers(options.model, prompts, rules)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    engine, pairs = engine_of(options.model, dtype="int4"), list(zip(prompts, answers, strict=True))
    true = torch.cat([tiny.oracle_logits(oracle, *pair) for pair in pairs]).log_softmax(1)
    own = torch.cat([logits_of(engine, *pair) for pair in pairs]).log_softmax(1)
    tokens = torch.tensor([token for answer in answers for token in answer])
    assert (outcome["tokens"], int4["kv_dtype"]) == (len(tokens), "int8")
    for found, logits in ((outcome, true), (int4, own)):
        surprise = torch.nn.functional.nll_loss(logits, tokens)
        assert found["perplexity"] == pytest.approx(surprise.exp().item(), rel=1e-3)
    assert int4["kl"] == pytest.approx((true.exp() * (true - own)).sum(1).mean().item(), rel=1e-3)
    # A greedy choice is settled more exactly than the logits, and has the ban on EOS.
    assert int4["agreement"] == pytest.approx((own.argmax(1) == tokens).float().mean().item(), abs=0.03)
    for name in ("agreement", "kl", "perplexity_ratio"):
        assert int4[f"{name}_interval"][0] < int4[name] < int4[f"{name}_interval"][1]


def test_a_quantised_precision_predicts_its_own_answers_exactly(tiny_llama, tmp_path):
    engine, prompt = engine_of(tiny_llama, dtype="int4"), tiny.prompts(2)[1]
    request = sut.Request(0, np.array(prompt), rules := replace(RULES, min_new_tokens=67))
    engine.serve(sut.Inbox.holding([request]))
    steps = [step for step in engine.predict(prompt, request.output, rules) if step.tokens]
    np.concatenate([step.logits for step in steps]).tofile(tmp_path / "logits")
    with (tmp_path / "logits").open("rb") as file:
        sums = compare(steps, request.output, file)
    assert (sums.agreed, sums.kl) == (len(request.output), 0)


@pytest.mark.slow
def test_a_reference_that_does_not_fit_gives_way_to_bfloat16(options, monkeypatch):
    sizes = {"float32": 2**50}
    monkeypatch.setattr(Cpu, "weight_bytes", lambda self, model, dtype: sizes.get(dtype, 0))
    with pytest.raises(sut.InputError, match=r"cannot run in float32.* GiB are free\. Give --against bf16"):
        sut.fidelity(replace(options, against="float32"), ["int8"])
    outcome = sut.fidelity(replace(options, samples=1), ["int8"], notices := tiny.Notices())
    assert outcome.against == "bfloat16"
    assert "So it is bfloat16" in notices.messages[0]
    assert outcome.precisions[0].kl_interval == (None, None)


@pytest.mark.slow
def test_a_failure_has_no_figure(options, tmp_path):
    model = shutil.copytree(options.model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e30
    save_file(weights, model / "model.safetensors")
    outcome = sut.fidelity(replace(options, model=model), ["int8"])
    assert (outcome.exit_code, outcome.precisions, outcome.perplexity) == (3, [], None)
    assert "not numbers" in outcome.failures[0]


def test_what_cannot_be_measured_is_refused_before_any_work(options, monkeypatch):
    for dtype, message in (("int3", "--dtype must be one of"), ("fp8", "On the CPU --dtype is one of")):
        with pytest.raises(sut.InputError, match=message):
            sut.fidelity(replace(options, device="cpu"), ["int8", dtype])
    with pytest.raises(sut.InputError, match="needs the logits of one engine"):
        sut.fidelity(replace(options, replicas=2))
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(sut.InputError, match="Lower --samples"):
        sut.fidelity(options)
