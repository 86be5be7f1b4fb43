"""The transformers engine's continuous batching, with stock `generate` on each prompt alone as the oracle."""

import numpy as np
import pytest
import torch
import transformers

from sut import Inbox, Request, StopRules
from sut.engine.hf import continuous
from sut.engine.hf.attention import check_fused_attention
from sut.engine.hf.continuous import ContinuousBatch, batches_continuously
from sut.request import Listener
from tests import tiny

SHAPE = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def random_model(model_type, **changes):
    check_fused_attention()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = transformers.GenerationConfig()
    return model


def requests(*lengths, listener=None):
    random = np.random.default_rng(1)
    return [
        Request(row, random.integers(3, 200, size=prompt), StopRules(answer), listener)
        for row, (prompt, answer) in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gpt2", {}), ("gemma2", {"sliding_window": 16}), ("cohere2", {"sliding_window": 16})],
)
def test_tokens_survive_chunks_windows_and_a_cache_that_grows(model_type, changes, monkeypatch):
    model = random_model(model_type, **changes)
    before = model.config.to_dict()
    assert batches_continuously(model)
    assert model.config.to_dict() == before
    monkeypatch.setattr(continuous, "FIRST_PROMPT_TOKENS", 0)
    monkeypatch.setattr(continuous, "FIRST_ANSWER_TOKENS", 2)
    sent, batch = requests((5, 70), (20, 5), (1, 3), (150, 9), (33, 20)), ContinuousBatch(model, 2, 24)
    starts = []
    monkeypatch.setattr(
        batch, "_start", lambda pages, start=batch._start: (starts.append(pages), start(pages))
    )
    batch.serve(Inbox.holding(sent))
    assert len(starts) > 1
    for request in sent:
        stock = model.generate(
            torch.tensor(request.prompt)[None], max_new_tokens=request.rules.max_new_tokens
        )
        assert request.output == stock[0, len(request.prompt) :].tolist()


def test_a_scheduler_that_stalls_is_an_error_and_no_hang(monkeypatch):
    scheduler = transformers.generation.continuous_batching.scheduler.FIFOScheduler
    monkeypatch.setattr(scheduler, "_get_waiting_candidates", lambda _: [])
    with pytest.raises(RuntimeError, match="schedules none"):
        ContinuousBatch(random_model("llama"), 2).serve(Inbox.holding(requests((4, 3))))


def test_the_cache_that_warm_up_leaves_serves_full_answers(tiny_llama, monkeypatch):
    class WarmUp(Listener):
        def finished(self, request):
            inbox.put(requests((90, 40), (90, 40)))
            inbox.close()

    sut = tiny.load_sut(tiny_llama, StopRules(40), 90, engine="transformers", batch_size=2)
    inbox, starts, start = Inbox(), [], ContinuousBatch._start
    monkeypatch.setattr(ContinuousBatch, "_start", lambda *given: starts.append(start(*given)))
    inbox.put(requests((4, 3), listener=WarmUp()))
    sut.serve(inbox)
    assert len(starts) == 1


def test_short_requests_pass_a_long_one(tiny_llama):
    class Order(Listener):
        def finished(self, request):
            order.append(request.index)

    order, sut = [], tiny.load_sut(tiny_llama, StopRules(30), engine="transformers", batch_size=2)
    sut.serve(Inbox.holding(requests((9, 30), (4, 3), (4, 3), (4, 3), listener=Order())))
    assert order == [1, 2, 3, 0]
    assert sut.describe()["batching"] == "continuous"


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mamba", {}),
        ("olmo2", {"sliding_window": 4096}),  # which this model does not follow
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_models_that_it_does_not_fit_keep_padded_batches(model_type, changes):
    assert not batches_continuously(random_model(model_type, **changes))


def test_the_trial_notices_a_model_that_mixes_its_sequences():
    model = random_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.mean(1, keepdim=True))
    assert not batches_continuously(model)
