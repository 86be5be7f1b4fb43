"""DFlash drafts. A broken draft still gives the right tokens, so the authors' package is the oracle."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
import transformers

from qsl import InputError
from sut import StopRules
from sut.engine.kernels.cpu import CpuPass
from sut.engine.kernels.reference import ReferenceKernels
from sut.request import Decoding
from tests import drafts, packages, tiny
from tests.engine.engines import built, served

always_draft = drafts.always_draft
PROMPTS = tiny.prompts(5, longest=140)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return drafts.save_pair(tmp_path_factory.mktemp("dflash"))


@pytest.mark.parametrize(
    ("dtype", "decoding"),
    [("float32", Decoding()), ("int8", Decoding()), ("int4", Decoding(temperature=0.1, top_k=4))],
)
def test_a_draft_changes_no_token_in_a_batch_or_a_full_cache(pair, always_draft, dtype, decoding):
    target, draft = pair
    rules = StopRules(60, 3, decoding=decoding)
    memory = 0.0006 if dtype == "float32" else 0.00031  # seven pages
    sut = tiny.load_sut(target, rules, 140, dtype=dtype, draft=str(draft), kv_memory=memory)
    assert tiny.answers(sut, PROMPTS) == tiny.answers(tiny.load_sut(target, rules, dtype=dtype), PROMPTS)
    assert max(sut.describe()["acceptance_histogram"]) > 2
    assert sut.describe()["preemptions"]


def test_the_reference_drafts_what_the_kernels_do(pair, always_draft, monkeypatch):
    def rounds():
        engine = built(pair[0], StopRules(20), draft=str(pair[1]), scenario="Server")
        served(engine, PROMPTS)
        return engine.scheduler.rounds

    expected = rounds()
    monkeypatch.setattr("sut.engine.kernels.cpu.CpuKernels", lambda *_: ReferenceKernels("float32"))
    assert rounds() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"num_target_layers": 36}, r"are \(36, "),
        ({"is_causal": True}, "is_causal"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 3]}}, "before the model's last"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": 2}}, "must list layers"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0], "block_size": None}}, "block_size"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "mask_token_id"),
    ],
)
def test_a_draft_of_another_kind_or_model_is_refused(pair, tmp_path, change, message):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((pair[1] / "config.json").read_text()) | change)
    )
    with pytest.raises(InputError, match=message):
        tiny.load_sut(pair[0], StopRules(4), draft=str(tmp_path))


@pytest.mark.slow
def test_states_and_rounds_are_those_of_the_authors_package(pair, always_draft, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(packages.install("dflash==0.1.0"))
    authors = importlib.import_module("dflash.model")
    monkeypatch.setattr(authors, "_cuda_time", lambda: 0)
    target = transformers.AutoModelForCausalLM.from_pretrained(pair[0])
    draft = authors.DFlashDraftModel.from_pretrained(pair[1])
    draft.save_pretrained(tmp_path / "draft")  # in the published format, by its authors' code
    expected_states, states, inputs, rounds = [], [], [], []
    draft.norm.register_forward_pre_hook(lambda _, arguments: expected_states.append(arguments[0][0, 1:]))

    argmax = CpuPass.sample_linear
    monkeypatch.setattr(
        CpuPass, "sample_linear", lambda ops, rows, *rest: inputs.append(rows) or argmax(ops, rows, *rest)
    )
    engine = built(pair[0], StopRules(40), draft=str(tmp_path / "draft"))
    drafter = engine.drafter
    step, drafter.config = drafter.forward_pass, replace(drafter.config, lookup=False)

    def observed(chunks):
        output = step(chunks)
        states.append(torch.from_numpy(step.read(inputs[0])))
        rounds.append(chunks[0].start)
        return output

    drafter.forward_pass, lengths = observed, set()
    for prompt in PROMPTS:
        for record in (expected_states, states, rounds):
            record.clear()
        theirs = authors.dflash_generate(draft, target, torch.tensor([prompt]), 40, None, return_stats=True)
        assert served(engine, [prompt]) == [theirs.output_ids[0, len(prompt) :].tolist()]
        starts = torch.tensor([len(prompt), *theirs.acceptance_lengths]).cumsum(0).tolist()
        assert rounds == [
            start for start in starts if start < len(prompt) + 38
        ]  # the last token is not drafted
        for ours, expected in zip(states, expected_states, strict=False):
            torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)
        lengths |= set(theirs.acceptance_lengths)
    assert len(lengths) > 3
