"""Our engines behind the server: a request's answer owes nothing to those beside it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import sut
from sut import Inbox, Request, StopRules
from sut.backends.endpoint.protocols.llm_sut import LlmSut
from sut.model_files import ModelFiles
from sut.request import Decoding
from tests import heads, tiny
from tests.backends.endpoint.mocks import Retokenised, Vllm
from tests.serving.calls import begin_stream, call, metrics, send
from tests.waiting import wait_until

EOS = frozenset(tiny.EOS)
MIXED = [
    StopRules(30, eos=EOS),
    StopRules(30, 0),
    StopRules(5, eos=EOS, decoding=Decoding(temperature=0.8, top_k=20, seed=3)),
    StopRules(40, 35, EOS, decoding=Decoding(repetition_penalty=1.5)),
]


def test_transformers_follows_each_request_in_a_batch(tmp_path):
    """This model has 512 positions, which the first prompt and the longest answer together exceed."""
    model = tiny.load_sut(tiny.save_model(tmp_path, "gpt2"), MIXED[0])

    def requests():
        lengths = (480, 9, 20, 3)
        return [
            Request(0, np.arange(length) % 190 + 12, rules)
            for length, rules in zip(lengths, MIXED, strict=True)
        ]

    model.serve(Inbox.holding(together := requests()))
    for request in (alone := requests()):
        model.serve(Inbox.holding([request]))
    assert [each.output for each in together] == [each.output for each in alone]
    assert all(each.rules.ends(each.output) for each in together)


def test_a_run_drives_the_server(serving, chat_model, tiny_dataset, tmp_path):
    with serving("Parrot", max_new_tokens=100) as server:
        inputs = {"model": chat_model, "dataset": tiny_dataset, "max_new_tokens": 6, "out": tmp_path}
        result = sut.run(
            sut.RunOptions(endpoint=server.url, accuracy=True, scenario="SingleStream", **inputs)
        )
    assert (result.status, result.samples, result.scores["rouge1"]) == ("valid", 24, 100)
    assert (result.engine, result.backend["servers"][0]["tokenizer_checked"]) == ("llm-sut", True)
    assert server.wait().backend["requests"]["refused"] == 0


@pytest.mark.slow
def test_a_run_sees_the_servers_precision_and_draft(serving, chat_model, tiny_dataset, tmp_path):
    with serving("cpu", threads=1, dtype="int8", draft="ngram", block_size=5) as server:
        inputs = {"model": chat_model, "dataset": tiny_dataset, "max_new_tokens": 6, "out": tmp_path}
        result = sut.run(sut.RunOptions(endpoint=server.url, protocol="vllm", samples=2, **inputs))
    assert (result.engine, result.dtype) == ("llm-sut", "int8")
    assert (result.declarations.speculation, result.declarations.draft_tokens) == ("ngram", (4,))


@pytest.mark.slow
def test_a_served_draft_model_changes_no_answer_and_is_declared(serving, chat_model):
    bodies = [
        {"prompt": [20, 30, 40] * 30, "max_tokens": 150, "ignore_eos": True, "return_token_ids": True}
        | fields
        for fields in [
            {"temperature": 0},
            {"temperature": 0.7, "seed": 3},
            {"frequency_penalty": 0.5, "seed": 1},
        ]
    ]
    answers = []
    adaptive = {"draft": str(chat_model), "prefix_cache": True}
    for draft in ({}, adaptive, adaptive | {"draft_policy": "fixed"}):  # only the last is sure to draft
        with serving("cpu", threads=1, max_new_tokens=150, **draft) as server:
            replies = [call(server.url, "/v1/completions", body)[1] for body in bodies]
            answers.append([reply["choices"][0]["token_ids"] for reply in replies])
            declared = call(server.url, "/server_info")[1]["draft"]
    assert answers[0] == answers[1] == answers[2]
    assert declared == str(chat_model)
    assert server.wait().backend["acceptance_length"] > 1


@pytest.mark.slow
def test_the_native_engine_answers_as_if_alone(serving):
    bodies = [
        {"prompt": prompt, "max_tokens": 40, "return_token_ids": True} | fields
        for prompt in [[20, 30, 40], [50] * 450]
        for fields in [{}, {"ignore_eos": True}, {"temperature": 1.5, "seed": 2**63 + 1}, {"min_tokens": 39}]
    ]
    with serving("cpu", threads=1) as server, ThreadPoolExecutor(len(bodies)) as threads:

        def answer(body):
            return call(server.url, "/v1/completions", body)[1]["choices"][0]["token_ids"]

        alone = list(map(answer, bodies))
        assert list(threads.map(answer, bodies)) == alone
        assert len({tuple(answer(bodies[2] | {"seed": seed})) for seed in (2**63 + 1, 1, None, None)}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["speculators", *heads.MTP_MODELS])
def test_a_head_and_the_prefix_cache_change_no_served_token(serving, tmp_path, kind):
    model, draft, _ = heads.save(tmp_path / "model", kind)
    sampled = {"temperature": 1, "top_k": 3, "presence_penalty": 1.5, "seed": 7}
    bodies = [
        {"prompt": [*range(20, 120), last], "max_tokens": 30, "return_token_ids": True} | fields
        for last in (13, 14)
        for fields in [{"temperature": 0}, sampled]
    ]

    def answers(**options):
        with serving("cpu", model=model, threads=1, **options) as server:
            replies = [call(server.url, "/v1/completions", body)[1] for body in bodies]
            settings = call(server.url, "/server_info")[1]
        return [each["choices"][0]["token_ids"] for each in replies], replies[-1], settings, server.wait()

    tokens, last, settings, result = answers(
        draft=draft, draft_policy="fixed", block_size=4, prefix_cache=True
    )
    assert tokens == answers()[0]
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    speculation = LlmSut(ModelFiles(str(model))).learn({"/server_info": settings}).speculation
    assert (speculation.tokens, speculation.traits) == (3, ("draft_is_rounded",))
    assert result.backend["speculation"] == draft


@pytest.mark.slow
def test_the_text_of_a_server_behind_this_one_arrives_unchanged_and_at_once(serving):
    with (
        Retokenised(refuses=("top_k",)) as server,
        serving("auto", endpoint=server.url, protocol="text") as front,
    ):

        def answer(*prompt, **extra):
            asked = {"model": "m", "prompt": prompt, "max_tokens": 4, "extra_body": extra}
            (choice,) = front.client.completions.create(**asked).choices
            return choice.text.split(), choice.finish_reason

        with pytest.raises(openai.BadRequestError, match="top_k"):  # and the others are still served
            answer(150, top_k=5)
        assert answer(150, 21) == (["w150", "w21"], "stop")
        assert answer(150, 23, 23) == (["w150", *["w23"] * 4], "stop")
        for ignore_eos in (False, True):
            assert answer(150, 21, 22, 24, 25, ignore_eos=ignore_eos) == (["w150", "w21", "w24"], "length")
        assert answer(150, 22, 22, 22) == (["w150"], "length")
        server.fault = "pings"  # so the answer never gets past its first event
        begin_stream(front.url, [150, 21])[0].close()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silence", "pings"])
def test_a_client_that_leaves_frees_its_place_at_a_silent_server_behind_this_one(serving, fault):
    with Vllm() as server, serving("auto", endpoint=server.url, batch_size=1) as front:
        body, server.fault = {"prompt": [150, 21], "max_tokens": 4}, fault
        connection = send(front.url, "/v1/completions", body)
        wait_until(lambda: server.active)
        connection.close()
        wait_until(lambda: not server.active)
        server.fault = None
        assert call(front.url, "/v1/completions", body)[0] == 200


@pytest.mark.slow
def test_an_answer_in_one_piece_has_no_tpot_in_the_metrics(serving):
    with serving("tests.suts:Echo") as server:
        assert call(server.url, "/v1/completions", {"prompt": [20, 21, 22]})[0] == 200
        counts = metrics(server.url)
    assert counts["sut_request_duration_seconds_count",] == 1
    assert counts["sut_time_per_output_token_seconds_count",] == 0
