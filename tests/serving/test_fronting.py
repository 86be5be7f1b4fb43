"""`sut serve` in front of another server hides nothing of it."""

import openai
import pytest

import sut
from tests.backends.endpoint.mocks import Retokenised, Sglang, Vllm
from tests.serving.calls import call, metrics

pytestmark = pytest.mark.slow


@pytest.fixture
def run_against(chat_model, tiny_dataset, tmp_path):
    def run(server, **options):
        inputs = {"model": chat_model, "dataset": tiny_dataset, "max_new_tokens": 6, "out": tmp_path}
        return sut.run(sut.RunOptions(endpoint=server.url, samples=2, overwrite=True, **inputs | options))

    return run


def test_a_server_of_text_stays_one(serving, run_against):
    with (
        Retokenised(refuses=("top_k",)) as server,
        serving("auto", endpoint=server.url, protocol="text", max_new_tokens=100) as front,
    ):
        result = run_against(front)
        assert (result.status, result.declarations.text_only) == ("trial", True)
        with pytest.raises(sut.InputError, match="--protocol text"):
            run_against(front, protocol="vllm")
        for field in ({"return_token_ids": True}, {"top_k": 5}):
            status, reply = call(front.url, "/v1/completions", {"prompt": [150], **field})
            assert status == 400 and next(iter(field)) in reply["error"]["message"]

        def counted(*prompt, **extra):
            asked = {"model": "m", "prompt": prompt, "max_tokens": 4, **extra}
            return front.client.completions.create(**asked).usage.completion_tokens

        assert [counted(150, 22, 22, 22), counted(150, 23, 23, 23), counted(150, 23)] == [4, 4, 3]
        before, server.pause = metrics(front.url)["sut_output_tokens_total",], 0.01
        assert counted(150, 23, 23, 23, 23, max_tokens=20) == 6  # fewer than were passed on before its end
        assert metrics(front.url)["sut_output_tokens_total",] == before + 6
        assert counted(150, 21, 24, 25, stop="w21") == 2
        server.fault = 503
        with pytest.raises(openai.InternalServerError):
            counted(150)


def test_speculation_shows_through(serving, run_against):
    with Sglang(speculates=True) as server, serving("auto", endpoint=server.url, max_new_tokens=100) as front:
        behind, through = run_against(server).declarations, run_against(front).declarations
        assert behind.speculation and through == behind


def test_speculation_that_cannot_be_seen_is_not_denied(serving, run_against):
    with (
        Vllm(pages={"/metrics": "process_open_fds 20.0\n"}) as server,
        serving("auto", endpoint=server.url, max_new_tokens=100) as front,
    ):
        assert run_against(front).declarations.speculation_is_unseen
    with serving("Parrot", max_new_tokens=100) as own:
        assert run_against(own).declarations.speculation_is_unseen
