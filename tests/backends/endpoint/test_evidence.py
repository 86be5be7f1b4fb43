"""A figure needs evidence: counts that the text bears out, and no KV from earlier requests."""

import asyncio
import copy
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

import sut
from sut import InputError, Request, StopRules
from sut.backends.endpoint import evidence
from sut.backends.endpoint.protocols import ChatText, ServerFailure
from sut.backends.endpoint.text_accumulator import TextAccumulator
from sut.options.needs import Needs
from tests import tiny
from tests.backends.endpoint.mocks import OpenAi, Sglang, Vllm

PROMPT = [20, 21, 22, 23] * 10
WORD = " word"  # one token
CACHE_ON = 'vllm:cache_config_info{enable_prefix_caching="True",engine="0"} 1.0\n'
SWITCHED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def chat(smol):
    (tokenizer := copy.deepcopy(smol.tokenizer)).chat_template = SWITCHED
    return ChatText(SimpleNamespace(tokenizer=tokenizer, name="m"))


def said(field, count, piece=WORD):
    return [{"choices": [{"delta": {field: piece}}]}] * count


def ending(reason, counted=None, reasoning=0):
    usage = {"completion_tokens": counted, "completion_tokens_details": {"reasoning_tokens": reasoning}}
    return [{"choices": [{"delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": usage}]


def answer(chat, events, prompt=(100, 101), is_read=False, stops=()):
    request = Request(0, np.array(prompt), StopRules(100, eos=frozenset([2]), stop_sequences=stops))
    builder = TextAccumulator(request, chat, is_read)
    builder.next_completion()
    for event in events:
        builder.take(chat.decode(event, 0))
    builder.settle()
    return request.output


@pytest.mark.parametrize(
    ("events", "count"),
    [
        (said("content", 100) + ending("length", 99), 100),
        (said("content", 40) + ending("stop"), 41),
        (said("content", 100, " ") + ending("length", 100), 100),  # its text merges into few tokens
        (said("content", 100, "\ufffd") + ending("length", 100), 100),
        (said("content", 5) + ending("stop", 51, reasoning=45), 6),
        (said("reasoning", 45) + said("content", 5) + ending("stop", 53, reasoning=45), 53),
        (said("reasoning", 45) + said("content", 5) + ending("stop", 6, reasoning=45), 51),
        (said("content", 9) + ending("stop", 10) + [{"usage": {"completion_tokens": 0}}], 10),
        (said("content", 9) + ending("stop", 10) + [{"choices": None, "usage": {"prompt_tokens": 2}}], 10),
    ],
)
def test_the_tokens_that_arrived_are_counted(chat, events, count):
    assert len(answer(chat, events)) == count


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (said("content", 70) + ending("length"), "after 70 of 100 tokens"),
        (said("content", 70) + ending("length", 100), "counted 100 tokens, and sent text of 70"),
        (said("content", 5) + ending("stop", 50), "counted 50 tokens, and sent text of 5"),
        (said("content", 20, WORD * 4) + ending("stop", 20), "counted 20 tokens, and sent text of 80"),
        (said("content", 200) + ending("stop"), "gave 200 tokens"),
        (said("content", 200) + ending("length", 100), "sent text of 200"),
        (said("reasoning", 5) + said("content", 5) + ending("stop", 90, reasoning=85), "sent text of 10"),
        (said("content", 5) + ending("length", 100, reasoning=95), "spent 95 of its 100 tokens"),
    ],
)
@pytest.mark.parametrize("is_read", [False, True])
def test_counts_that_the_text_gainsays_fail(chat, events, cause, is_read):
    with pytest.raises(ServerFailure, match=cause):
        answer(chat, events, is_read=is_read)


def test_a_surplus_that_one_answer_excuses_fails_if_each_has_it(chat):
    chat = ChatText(chat.model)
    capped = said("content", 92) + ending("length", 100)
    for events in [capped, *[said("content", 33, WORD * 3) + ending("length", 100)] * 10]:
        assert len(answer(chat, events)) == 100
    with pytest.raises(ServerFailure, match="keeps counting more tokens than it sends"):
        for _ in range(100):
            answer(chat, capped)


@pytest.mark.parametrize(("counted", "stops"), [(7, ()), (14, (tuple(range(30, 38)),))])
def test_a_short_answer_may_lose_empty_reasoning_and_its_stop_sequence(chat, counted, stops):
    assert len(answer(chat, said("content", 2) + ending("stop", counted), stops=stops)) == counted


def test_a_cut_prompt_is_found_although_streams_have_no_usage(start, load):
    class Cuts(OpenAi):
        def _usage(self, usage):
            counts = super()._usage(usage) | {"prompt_tokens": min(usage["prompt_tokens"], 100)}
            return None if self.streams else counts

        def read(self, body):
            self.streams = body["stream"]
            return super().read(body)

    load(start(Cuts()), longest=100)
    with pytest.raises(ServerFailure, match="read 100 tokens of a prompt of 300"):
        load(start(Cuts()), longest=300)


def test_a_kv_precision_that_nothing_follows_is_refused(start, load):
    with pytest.raises(InputError, match="sets its own KV precision"):
        load(start(Vllm()), kv_dtype="fp8")


@pytest.mark.parametrize("thought", [3, 97])
def test_reasoning_is_marked_in_an_answer_that_is_read(chat, thought):
    ids = answer(
        chat, said("reasoning_content", thought) + said("content", 1, "12") + ending("stop"), is_read=True
    )
    assert chat.prompts.text(ids, special=False).endswith(f"{WORD}</think>12")


@pytest.mark.parametrize(
    ("events", "text"),
    [
        (said("content", 100, " "), " " * 100),
        (said("content", 1, WORD * 5) + said("content", 99), WORD * 104),
        (said("reasoning", 100), "<think>" + WORD * 100),
    ],
)
def test_a_cut_off_answer_that_is_read_has_its_text_and_no_other_token(chat, events, text):
    assert answer(chat, events + ending("length", 100), is_read=True) == chat.model.tokenizer.encode(text)


def test_the_server_is_told_not_to_think_and_must_obey(chat):
    messages = [{"role": "user", "content": "Why?"}]
    text = chat.model.tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False)
    prompt = chat.model.tokenizer.encode(text)
    completion = TextAccumulator(Request(0, np.array(prompt), StopRules(9)), chat, True).next_completion()
    body = chat.encode(completion, True, None)
    assert (body["messages"], body["chat_template_kwargs"]) == (messages, {"enable_thinking": False})
    with pytest.raises(ServerFailure, match="reasoned, although told not to"):
        answer(chat, said("reasoning", 3) + said("content", 1) + ending("stop"), prompt)


def accusations(trials, seconds):
    """Of simulated servers. `seconds` is given whether the prompt is a repeat, its place, and a generator."""

    async def count():
        found, asked, generator = 0, [], random.Random(0)

        async def timed(repeats):
            asked.append(repeats)
            return seconds(repeats, len(asked), generator)

        for _ in range(trials):
            found += await evidence.repeats_are_quicker(timed, generator)
        return found, len(asked) / trials

    return asyncio.run(count())


@pytest.mark.parametrize(
    "noise",
    [
        lambda _, place, draw: draw.expovariate(1),
        lambda _, place, draw: draw.lognormvariate(0, 3),
        lambda _, place, draw: 1 + 9 * (place % 2),  # every other request is slow
        lambda _, place, draw: 0.7 ** (place % 50),  # it warms up
    ],
)
def test_noise_accuses_no_server_and_takes_few_requests(noise):
    found, requests = accusations(2000, noise)
    assert found == 0 and requests < 8


def test_a_cache_is_found_through_noise():
    found, _ = accusations(200, lambda repeats, _, draw: (1 if repeats else 10) * draw.lognormvariate(0, 0.5))
    assert found == 200


@pytest.mark.parametrize("mock", [Vllm, Sglang])
def test_a_cache_is_defeated_unless_it_is_asked_for(start, load, mock):
    for asked in (False, True):
        loaded = load(start(mock()), prefix_cache=asked)
        tiny.answers(loaded, [PROMPT] * 3)
        facts = loaded.describe()
        assert (facts["kv_reuse"], facts["servers"][0]["cached_prompt_tokens"]) == (asked, asked * (288 + 64))


@pytest.mark.parametrize("mock", [Vllm, Sglang])
def test_reported_reuse_is_refused_where_speed_is_measured(start, load, mock):
    with pytest.raises(InputError, match=r"reports cached prompt tokens.*--prefix-cache"):
        load(start(mock(honours_salt=False)))
    assert load(start(mock(honours_salt=False)), accuracy=True).describe()["kv_reuse"]
    loaded = load(server := start(mock()), batch_size=1)
    server.honours_salt = False
    with pytest.raises(ServerFailure, match=r"sample 1, reuses KV.*took 32 tokens"):
        tiny.answers(loaded, [PROMPT] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("mock", [Vllm, OpenAi])
def test_unreported_reuse_is_found_by_timing(start, load, mock):
    with pytest.raises(InputError, match="much sooner the second time"):
        load(start(mock(honours_salt=False, tells_cached=False, prefill=0.2)))
    assert not load(start(mock(prefill=0.2))).describe()["kv_reuse"]


@pytest.mark.parametrize("server", [Vllm(pages={"/metrics": CACHE_ON}, tells_cached=False), Sglang()])
def test_a_cache_that_another_client_would_hit_is_refused(start, load, monkeypatch, server):
    load(start(server))
    monkeypatch.setattr(sut.RunOptions, "needs", Needs(other_client=True))
    with pytest.raises(InputError, match="its prefix cache is on"):
        load(server)


@pytest.mark.slow
def test_a_sweep_of_made_up_prompts_never_meets_a_cache(start, command, tiny_llama):
    traffic = ["--input-tokens", 40, "--output-tokens", 4, "--batch-size", "2,4", "--concurrency", 1]
    server = start(Vllm(honours_salt=False))
    done = command("sweep", "--model", tiny_llama, "--endpoint", server.url, *traffic, "--min-duration", 0.2)
    assert (done.returncode, len(json.loads(done.stdout)["points"])) == (0, 2)
    timed = [tuple(body["prompt"]) for body in server.bodies]
    assert len(timed) - len(set(timed)) == 4  # each curve's preflight, and the second's warm-up
