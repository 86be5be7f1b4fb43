"""The preflight, keys, the spreading of load, and each way for a server to fail."""

import base64
import contextlib
import itertools
import json
import resource
import traceback

import numpy as np
import pytest
from aiohttp import web

from sut import Inbox, InputError, Request
from sut.backends.endpoint import protocols
from sut.backends.endpoint.access import base_url
from sut.backends.endpoint.protocols import ServerFailure
from tests import tiny
from tests.backends.endpoint.conftest import RULES
from tests.backends.endpoint.mocks import OpenAi, Sglang, Vllm, expected

PROMPT = [20, 21, 22, 23]
KEY = "sk-0f8e2b7d"
both = pytest.mark.parametrize("mock", [Vllm, Sglang])


@both
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (429, "answered HTTP 429 Too Many Requests"),
        (503, "answered HTTP 503 Service Unavailable"),
        (307, "answered HTTP 307"),
        ("error", "reported an error: .*The engine died"),
        ("cut", "cut its stream after 1 tokens"),
        ("reset", "cut the connection"),
        ("abort", "abort"),
        ("cap", "stopped at a limit of its own, after 2 of 20 tokens"),
        ("bos", "read 5 prompt tokens, and was sent 4"),
        ("stranger", "sent what is not .* protocol"),
        ("whole", "did not stream: {"),
    ],
)
def test_a_failure_names_the_server_the_sample_and_the_cause(start, load, mock, fault, cause):
    server = start(mock(fault=fault))
    inbox, request = Inbox(), Request(7, np.array(PROMPT), RULES)
    inbox.put([request])  # and it stays open, as in a run
    try:
        with pytest.raises(ServerFailure, match=f"{server.url}, asked for sample 7, .*{cause}"):
            load(server).serve(inbox)
    finally:
        inbox.close()
    assert not request.done


@both
def test_a_stream_is_known_by_its_events_and_not_its_label(start, load, mock):
    assert tiny.answers(load(start(mock(label="application/json"))), [PROMPT]) == [expected(PROMPT)]


@pytest.mark.parametrize(
    ("fault", "scenario", "cause"),
    [
        ("undercount", "Server", "counted 3 tokens, and sent 5"),
        ("drop", "Server", "counted 5 tokens, and sent 4"),
        ("no eos", "Server", "cut its answer short, after 4 tokens"),
        ("too long", "Offline", "gave 60 tokens, and was asked for at most 20"),
    ],
)
def test_ids_that_are_not_the_answer_asked_for_fail(start, load, fault, scenario, cause):
    with pytest.raises(ServerFailure, match=cause):
        tiny.answers(load(start(Vllm(fault=fault)), scenario=scenario), [PROMPT])


@pytest.mark.parametrize("quirk", ["one short", "held open"])
def test_a_harmless_quirk_is_accepted(start, load, quirk):
    sut = load(start(Vllm(fault=quirk)), batch_size=1, timeout=5)
    assert tiny.answers(sut, [PROMPT] * 3) == [expected(PROMPT)] * 3


@pytest.mark.parametrize(("mock", "connections"), [(Vllm, 1), (OpenAi, 4)])
def test_a_connection_serves_again_unless_it_was_to_close(start, load, monkeypatch, mock, connections):
    """This server never repeats a request's `Connection: close`."""
    server, peers = mock(), set()

    async def generate(request):
        peers.add(request.transport.get_extra_info("peername"))
        request._message = request._message._replace(should_close=False)
        request._cache.pop("keep_alive", None)
        return await mock.generate(server, request)

    server.generate = generate
    sut = load(start(server), batch_size=1, scenario="Offline")
    peers.clear()
    tiny.answers(sut, [PROMPT] * 4)
    assert len(peers) == connections


@pytest.mark.parametrize(("fault", "scenario"), [("silence", "Offline"), ("pings", "Server")])
def test_a_silent_server_is_named_among_others(start, load, fault, scenario):
    silent = start(Vllm(fault=fault))
    sut = load(start(Vllm()), silent, scenario=scenario)
    sut.setup.options.timeout = 1
    with pytest.raises(ServerFailure, match=f"{silent.url}, asked for sample 1, was silent for 1 s"):
        tiny.answers(sut, [PROMPT] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("advances", [True, False])
def test_an_unstreamed_answer_is_no_silence_while_the_progress_page_changes(
    start, load, monkeypatch, advances
):
    """As llama.cpp's /slots does."""
    steps = itertools.count(step=advances)

    async def slots(_):
        return web.json_response([{"n_decoded": next(steps)}])

    routes = Vllm.routes
    monkeypatch.setattr(Vllm, "routes", lambda mock: [*routes(mock), web.get("/slots", slots)])
    monkeypatch.setattr(protocols.Vllm, "progress_path", "/slots")
    sut = load(server := start(Vllm()), scenario="Offline")
    sut.setup.options.timeout, server.pause = 2, 1
    with contextlib.nullcontext() if advances else pytest.raises(ServerFailure, match="raise the limit"):
        assert tiny.answers(sut, [PROMPT]) == [expected(PROMPT)]


def test_a_server_that_is_down_or_silent_fails_at_any_stage(start, load):
    with pytest.raises(ServerFailure, match="a preflight check, was silent"):
        load(start(Vllm(fault="silence", fault_after=0)), timeout=0.2)
    sut = load(server := start(Vllm()))
    server.__exit__()
    for work in (lambda: tiny.answers(sut, [PROMPT]), lambda: load(server)):
        with pytest.raises(ServerFailure, match="could not be reached: Connection refused"):
            work()


@both
@pytest.mark.parametrize("owner", [None, "a-router"])
def test_the_preflight_finds_the_protocol_and_refuses_another_tokenizer(start, load, mock, owner):
    facts = load(start(mock(owner=owner))).describe()["servers"][0]
    assert (facts["protocol"], facts["model"], facts["tokenizer_checked"]) == (mock.name, "tiny", True)
    assert facts["version"]
    with pytest.raises(InputError, match=r"The tokenizer of http.* is not that of"):
        load(start(mock(owner=owner, tokenizer_shift=1)))


def test_a_tokenizer_that_cannot_be_checked_is_noted(start, load):
    sut = load(start(Sglang(tokenizer_shift=None)))
    assert "was not checked" in sut.setup.watcher.messages[0]
    assert not sut.describe()["servers"][0]["tokenizer_checked"]


def test_the_preflight_refuses_what_could_not_run(start, load):
    with pytest.raises(InputError, match="300 prompt tokens, which with 20 new ones exceed the 319"):
        load(start(Vllm(context=319)))
    with pytest.raises(InputError, match=r"(?s)in no protocol.*at /generate: answered HTTP 404"):
        load(endpoint=start(Vllm()).url + "/elsewhere")
    with pytest.raises(InputError, match=r"(?s)return_token_ids.*add --protocol text"):
        load(start(Vllm(knows_token_ids=False)))
    with pytest.raises(InputError, match="add --endpoint"):
        load(device="endpoint")


def test_the_model_is_chosen_by_name(start, load):
    server = start(Vllm(models=("base", "adapter")))
    for name, fault in [(None, "has several models"), ("adaptor", "has no model adaptor")]:
        with pytest.raises(InputError, match=f"{fault}.*--api-model-name: base, adapter"):
            load(server, api_model_name=name)
    load(server, api_model_name="adapter")
    assert server.bodies[-1]["model"] == "adapter"


def test_flags_for_local_hardware_are_noted(start, load):
    sut = load(start(Vllm()), dtype="fp8", threads=3)
    assert [note.split()[0] for note in sut.setup.watcher.messages] == ["--dtype", "--threads"]
    assert sut.dtype == "fp8"


@pytest.mark.parametrize(("batch_size", "peak"), [(3, 3), (None, 150)])
def test_requests_in_flight_reach_the_bound_and_no_more(start, load, batch_size, peak):
    server, prompts = start(Vllm(gathers=peak)), [[20 + row] for row in range(150)]
    assert tiny.answers(load(server, batch_size=batch_size), prompts) == list(map(expected, prompts))
    assert server.peak == peak


def test_work_goes_to_the_server_with_room(start, load):
    quick, slow = start(Vllm()), start(Sglang())
    sut = load(slow, quick, quick, batch_size=4, scenario="Offline")
    slow.pause = 0.15
    assert tiny.answers(sut, [PROMPT] * 40) == [expected(PROMPT)] * 40
    few, many = (server["requests"] for server in sut.describe()["servers"])
    assert (few + many, slow.peak, sut.engine) == (40, 2, "sglang+vllm")
    assert few < many / 2


def test_idle_servers_take_turns(start, load):
    sut = load(start(Vllm()), start(Vllm()), batch_size=1)
    tiny.answers(sut, [PROMPT] * 6)
    assert [server["requests"] for server in sut.describe()["servers"]] == [3, 3]


def test_the_limit_on_open_files_is_raised(start, load):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        load(start(Vllm()), batch_size=500)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 500
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    ("environment", "header"),
    [
        ({"SUT_API_KEY": f"{KEY}\n", "OPENAI_API_KEY": "another"}, f"Bearer {KEY}"),
        (
            {"SUT_API_KEY": KEY, "SUT_API_USER": "me"},
            f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}",
        ),
    ],
)
def test_the_key_is_sent_and_never_shown(start, load, monkeypatch, environment, header):
    server = start(Sglang(key=header, fault=503))  # its error quotes the headers, and /server_info the key
    with pytest.raises(InputError, match="HTTP 401: it needs a key"):
        load(server)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sut = load(server)
    with pytest.raises(ServerFailure, match=r"REDACTED") as failure:
        tiny.answers(sut, [PROMPT])
    assert header.split()[1] not in "".join(traceback.format_exception(failure.value)) + json.dumps(
        sut.describe()
    )


def test_a_key_in_a_servers_facts_is_hidden(start, load, monkeypatch):
    monkeypatch.setenv("SUT_API_KEY", KEY)
    assert load(start(Vllm(models=(f"for-{KEY}",)))).describe()["servers"][0]["model"] == "for-REDACTED"
    with pytest.raises(InputError, match=r"--api-model-name: base, REDACTED"):
        load(start(Vllm(models=("base", KEY))))


@pytest.mark.parametrize(("key", "fault"), [("wrong", "refuses the key"), ("two\nlines", "cannot carry")])
def test_a_bad_key_is_named_and_not_shown(start, load, monkeypatch, key, fault):
    monkeypatch.setenv("SUT_API_KEY", key)
    with pytest.raises(InputError, match=fault) as refusal:
        load(start(Vllm(key=f"Bearer {KEY}")))
    assert key not in str(refusal.value)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions", "/generate", "/completion"])
def test_a_url_may_end_in_an_api_path(ending):
    assert base_url(f"localhost:8000{ending}") == "http://localhost:8000"
    assert base_url(f"https://[::1]/team{ending}") == "https://[::1]/team"


@pytest.mark.parametrize(
    "url", ["", "http://", "ftp://localhost", "localhost:port", "http://[::1", "me:secret"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InputError, match="must be an http or https URL"):
        base_url(url)


@pytest.mark.parametrize("form", ["http://me:{key}@{host}", "{key}@{host}", "http://{host}/?key={key}"])
def test_a_url_with_credentials_is_refused_unseen(start, load, form):
    with pytest.raises(InputError, match="SUT_API_KEY") as refusal:
        load(endpoint=form.format(key=KEY, host=start(Vllm()).url.removeprefix("http://")))
    assert KEY not in str(refusal.value)
