"""The API's fields, against a backend that gives back its prompt."""

import json
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

import sut
from sut.serving import routes, rules, templates
from sut.serving.fields import PromptRequest
from tests.serving import backends
from tests.serving.calls import begin_stream, call, metrics, send

WORDS = "w20 w21 w22 w23"
CHAT = [{"role": "user", "content": "w20 w21"}]


@pytest.fixture(scope="module")
def server(serving):
    with serving("Faulty", allow_chat_template=True, max_requests=32) as server:
        yield server


def both_ways(server, **fields):
    """Text, reason and counts, which must be the same whole and streamed."""
    status, whole = call(server.url, "/v1/completions", fields)
    assert status == 200, whole
    extra = {"stream_options": {"include_usage": True}} | fields
    *chunks, last = server.client.completions.create(model="m", prompt="", stream=True, extra_body=extra)
    (choice,) = whole["choices"]
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice["text"]
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
    assert (last.choices, last.usage.to_dict()) == ([], whole["usage"])
    assert whole["usage"]["prompt_tokens"] == 4
    assert choice["text"][:1] in ("", " ")  # it goes on from the prompt's last word
    return choice["text"][1:], choice["finish_reason"], whole["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, (WORDS, "stop", 5)),
        ({"prompt": [20, 21, 22, 23]}, (WORDS, "stop", 5)),
        ({"prompt": [WORDS]}, (WORDS, "stop", 5)),
        ({"max_tokens": 1}, ("w20", "length", 1)),
        ({"max_tokens": 5}, (WORDS, "stop", 5)),
        ({"ignore_eos": True, "max_tokens": 7}, (f"{WORDS} w20 w21", "length", 7)),
        (
            {"ignore_eos": True, "max_tokens": 6, "skip_special_tokens": False},
            (f"{WORDS} </s> w20", "length", 6),
        ),
        ({"skip_special_tokens": False}, (WORDS, "stop", 5)),
        ({"min_tokens": 5}, (f"{WORDS} w20 w20 w21 w22 w23", "stop", 10)),
        ({"stop": "1 w2"}, ("w20 w2", "stop", 3)),
        ({"stop": ["w23", "w20"]}, ("", "stop", 1)),
        ({"stop": "w21", "include_stop_str_in_output": True}, ("w20 w21", "stop", 2)),
        ({"stop": "w23 and more"}, (WORDS, "stop", 5)),
        ({"stop": "w21", "max_tokens": 2}, ("w20 ", "stop", 2)),
        ({"stop": "w20", "min_tokens": 1}, (WORDS, "stop", 5)),
        ({"stop_token_ids": [22]}, ("w20 w21", "stop", 3)),
        ({"stop_token_ids": [20]}, ("", "stop", 1)),
        ({"stop_token_ids": [2], "min_tokens": 1}, (WORDS, "stop", 5)),
        (
            {
                "stop": None,
                "logprobs": None,
                "echo": False,
                "repetition_penalty": 1.0,
                "frequency_penalty": 0.0,
            }
            | {"top_k": 0, "top_p": 1, "seed": 9315206023656308754, "user": "me", "best_of": 1},
            (WORDS, "stop", 5),
        ),
    ],
)
def test_a_request_has_its_own_rules(server, fields, answer):
    assert both_ways(server, **{"prompt": WORDS} | fields) == answer


def test_a_chat_whole_and_streamed(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "w20"}, {"type": "text", "text": "w21"}]}]
    whole = server.client.chat.completions.create(model="m", messages=parts)
    assert (whole.object, whole.choices[0].message.content) == ("chat.completion", "w3 w20 w21 w4")
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(
        server.client.chat.completions.create(
            model="m", messages=CHAT, max_completion_tokens=3, stream=True, stream_options=usage
        )
    )
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks[:-1]]
    assert deltas == [{"role": "assistant", "content": "w3"}, {"content": " w20"}, {"content": " w21"}]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}


def test_what_cannot_change_the_answer_is_accepted_at_any_depth(server):
    earlier = {"role": "assistant", "content": "w22"}
    padded = [
        {
            "role": "user",
            "name": "bob",
            "content": [{"type": "text", "text": "w20 w21", "cache_control": {}}],
        },
        earlier | {"annotations": [], "refusal": None, "tool_calls": [], "provider_specific_fields": {}},
    ]
    padded[1] |= {"id": "msg_1", "thinking_blocks": [], "images": [], "extra_content": {"a": 1}}
    extras = {"service_tier": "auto", "modalities": ["text"], "parallel_tool_calls": False, "store": True}
    extras |= {
        "prompt_cache_key": "k",
        "safety_identifier": "s",
        "reasoning_effort": "minimal",
        "function_call": "none",
        "stream_options": {"include_obfuscation": False},
    }
    extras |= {
        "tools": [{"type": "function", "function": {"name": "f", "strict": False}}],
        "tool_choice": "none",
    }
    plain, full = (
        server.client.chat.completions.create(model="m", **asked).choices
        for asked in ({"messages": [*CHAT, earlier]}, {"messages": padded} | extras)
    )
    assert plain == full


def test_a_seed_of_minus_one_is_random():
    asked = PromptRequest(prompt="", temperature=1, seed=-1)
    limits = SimpleNamespace(defaults=sut.StopRules(1), decodings=["sampling"])
    assert len({rules.decoding_for(asked, limits).seed for _ in range(3)}) > 1


def test_a_silent_upload_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr(routes, "UPLOAD_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as silent:
        silent.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 50\r\n\r\n{"pro')
        assert silent.recv(12) == b"HTTP/1.1 408"


def test_the_log_gives_each_reason_for_a_refusal_once(server, monkeypatch):
    lines = []
    monkeypatch.setattr(sut.Watcher, "inform", lambda _, line: lines.append(line))
    for _ in range(2):
        call(server.url, "/v1/completions", {"prompt": WORDS, "unheard_of": 1})
    (line,) = lines
    assert "status 400. unheard_of: this server cannot honour" in line


def test_several_prompts_and_choices_with_their_ids(server):
    body = {"prompt": [[20], [21, 22]], "n": 2, "return_token_ids": True}
    _, reply = call(server.url, "/v1/completions", body)
    assert [(each["index"], each["prompt_token_ids"], each["token_ids"]) for each in reply["choices"]] == [
        (0, [20], [20, 2]),
        (1, [20], [20, 2]),
        (2, [21, 22], [21, 22, 2]),
        (3, [21, 22], [21, 22, 2]),
    ]
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 10, "total_tokens": 13}
    _, chat = call(server.url, "/v1/chat/completions", {"messages": CHAT, "return_token_ids": True})
    assert chat["choices"][0]["token_ids"] == [*chat["prompt_token_ids"], 2] == [3, 20, 21, 4, 2]


def test_the_other_paths(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == ("m", 512)
    assert server.client.models.retrieve("m") == card
    assert call(server.url, "/v1/models/other/m")[0] == 404
    assert call(server.url, "/health")[0] == 200
    assert call(server.url, "/tokenize", {"prompt": WORDS})[1]["tokens"] == [20, 21, 22, 23]
    thinking = {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False}}
    assert call(server.url, "/tokenize", thinking)[1] == {
        "count": 5,
        "max_model_len": 512,
        "tokens": [3, 20, 21, 4, 5],
    }
    assert [call(server.url, path)[0] for path in ("/v1/embeddings", "/v1/completions")] == [404, 405]


def test_the_metrics_count_what_clients_got(server):
    before = metrics(server.url)
    both_ways(server, prompt=WORDS)
    call(server.url, "/v1/completions", {})
    grown = {key: value - before[key] for key, value in metrics(server.url).items()}
    assert grown["sut_requests_total", "completed"] == grown["sut_time_to_first_token_seconds_count",] == 2
    assert grown["sut_requests_total", "refused"] == 1
    assert (grown["sut_prompt_tokens_total",], grown["sut_output_tokens_total",]) == (8, 10)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logprobs": 0}, "logprobs"),
        ({"suffix": "w20"}, "suffix"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"guided_json": {}}, "guided_json"),
        ({"stream_options": {"obfuscate": True}}, "stream_options.obfuscate"),
        ({"temperature": 0.5}, "temperature"),  # this backend is greedy
        ({"top_k": 5}, "temperature"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_tokens": 257}, "max_tokens"),  # half of the context, which is all that this SUT was told of
        ({"min_tokens": 17}, "min_tokens"),
        ({"min_tokens": 2, "stop_token_ids": [20]}, "stop_token_ids"),
        ({"n": 33}, "n"),
        ({"stop": [""]}, "stop.0"),
        *(
            ({"prompt": each}, "prompt")
            for each in ("", [], [[]], [211], [-1], [2**70], [1.5], [True], None, {})
        ),
        ({"prompt": [20] * 257}, "prompt"),
        ({"prompt": "w20 " * 20_000}, "prompt"),
        ({"prompt": ["w20"] * 33}, "prompt"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "w20"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "messages.0.tool_calls.0.function.arguments",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        ({"messages": CHAT, "tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),  # this backend takes no mask
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": CHAT, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"messages": CHAT, "modalities": ["audio"]}, "modalities"),
        ({"messages": CHAT, "max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "w20"}}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    path, body = (
        ("chat/completions", fields) if "messages" in fields else ("completions", {"prompt": WORDS} | fields)
    )
    status, reply = call(server.url, f"/v1/{path}", body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert reply["error"]["message"].startswith(param)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "w20", "top_p": NaN}', b"[" * 10**5],
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert call(server.url, "/v1/completions", body)[0] == 400


def test_another_model_and_a_large_body_are_refused(server):
    with pytest.raises(openai.NotFoundError, match="has only m"):
        server.client.completions.create(model="gpt", prompt=WORDS)
    # The body never comes, so the answer cannot have waited for it.
    assert call(server.url, "/v1/completions", b"", {"Content-Length": str(2**30)})[0] == 413


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (backends.FAILS, "no room"),
        (backends.STRAYS, "outside the vocabulary"),
        (backends.GIVES_UP, "after 3"),
    ],
)
def test_a_broken_answer_fails_alone(server, order, cause):
    _, neighbour = begin_stream(server.url, [20])
    status, reply = call(server.url, "/v1/completions", {"prompt": [order], "ignore_eos": True})
    assert status == 500
    assert cause in reply["error"]["message"]
    with pytest.raises(openai.APIError, match=cause):
        list(
            server.client.completions.create(
                model="m", prompt=[order] * 9, stream=True, extra_body={"min_tokens": 5}
            )
        )
    assert neighbour.read().endswith(b"data: [DONE]\n\n")


def with_template(server, template):
    return call(server.url, "/v1/chat/completions", {"messages": CHAT, "chat_template": template})


def test_a_request_may_bring_its_template(server):
    template = "{% for message in messages %}{{ message['content'] | trim }} {% endfor %}w9 {{ eos_token }}"
    _, reply = with_template(server, template)
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == ("w20 w21 w9", 4)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ 'w20 ' * 10**9 }}", "more than 256 MiB"),
        ("{% for _ in range(99999) %}{{ 'w20 ' * 99 }}{% endfor %}", "longer than"),
    ],
)
def test_a_template_is_held_to_its_limits(server, template, cause):
    status, reply = with_template(server, template)
    assert (status, reply["error"]["param"]) == (400, "chat_template")
    assert cause in reply["error"]["message"]


def test_an_endless_template_holds_up_no_other(server, monkeypatch):
    monkeypatch.setattr(templates, "SECONDS", 0.5)
    endless = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    slow = send(server.url, "/v1/chat/completions", {"messages": CHAT, "chat_template": endless})
    assert both_ways(server, prompt=WORDS)[0] == WORDS
    assert "longer than 0.5 s" in json.load(slow.getresponse())["error"]["message"]
    assert with_template(server, "w20")[0] == 200
