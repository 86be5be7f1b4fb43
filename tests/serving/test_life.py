"""Clients that leave, a full queue, a key, a dead backend and SIGTERM."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import sut
from tests.serving import backends
from tests.serving.calls import begin_stream, call, metrics, send
from tests.waiting import wait_until

STALLED = {"prompt": [backends.STALLS], "ignore_eos": True}


def wait_for_open(server, count):
    wait_until(lambda: metrics(server.url)["sut_open_answers",] == count)


@pytest.mark.parametrize(
    ("backend", "replicas"), [("OneAtATime", None), ("OneAtATime", 2), ("Awaiting", None)]
)
def test_clients_that_leave_make_room_and_a_full_queue_says_so(serving, backend, replicas):
    copies = replicas or 1
    with serving(backend, replicas=replicas, threads=1, max_requests=copies + 3) as server:
        running = [begin_stream(server.url, [backends.STALLS])[0] for _ in range(copies)]
        waiting = [send(server.url, "/v1/completions", STALLED) for _ in range(3)]
        wait_for_open(server, copies + 3)
        wait_until(lambda: metrics(server.url)["sut_running_answers",] == copies)
        gauges = metrics(server.url)
        assert (gauges["sut_waiting_answers",], gauges.get(("sut_kv_cache_usage_ratio",))) == (3, None)
        with pytest.raises(openai.RateLimitError, match=f"holds {copies + 3} requests"):
            server.client.completions.create(model="m", prompt="w20")
        for connection in waiting:
            connection.close()
        wait_for_open(server, copies)
        for connection in running:
            connection.close()
        wait_for_open(server, 0)
        # Each copy must have dropped its request, and taken none of those that waited.
        for connection in [begin_stream(server.url, [backends.STALLS])[0] for _ in range(copies)]:
            connection.close()
        assert server.client.completions.create(model="m", prompt="w20").choices[0].text == " w20"
        for fields, param in [
            ({"temperature": 1}, "temperature"),
            ({"chat_template": "w20"}, "chat_template"),
        ]:
            body = {"messages": [{"role": "user", "content": "w20"}]} | fields
            assert call(server.url, "/v1/chat/completions", body)[1]["error"]["param"] == param
    result = sut.RunResult.load(server.wait().out)
    ends = {"completed": 1, "cancelled": 2 * copies + 3, "refused": 2, "overloaded": 1, "failed": 0}
    assert (result.status, result.backend["requests"], result.tokens_per_second) == ("trial", ends, None)


def test_a_key_guards_all_but_health_and_a_drain_has_an_end(serving, monkeypatch):
    monkeypatch.setenv("SUT_API_KEY", "sesame")
    with serving("Faulty", key="sesame", drain_timeout=0.1) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [call(server.url, path)[0] for path in ("/health", "/v1/models", "/metrics")] == [
            200,
            401,
            401,
        ]
        assert (
            call(server.url, "/v1/completions", {"prompt": "w20"}, {"Authorization": "Bearer sésame"})[0]
            == 401
        )
        stream = server.client.completions.create(model="m", prompt="", stream=True, extra_body=STALLED)
        server.drain()
        with pytest.raises(openai.APIError, match="was stopped"):
            list(stream)
    assert server.outcomes()["failed"] == 1


@pytest.mark.parametrize(
    ("order", "cause"), [(backends.RAISES, "fell off"), (backends.HANGS, "silent for 1 s")]
)
def test_a_dead_backend_fails_every_open_request(serving, order, cause):
    with serving("Faulty", timeout=1) as server:
        _, stream = begin_stream(server.url, [backends.STALLS])
        status, reply = call(server.url, "/v1/completions", {"prompt": [order], "ignore_eos": True})
        assert status == 503
        assert cause in reply["error"]["message"]
        with pytest.raises(http.client.IncompleteRead) as cut:
            stream.read()
        assert cause.encode() in cut.value.partial
        assert b"[DONE]" not in cut.value.partial
        result = server.wait()
    assert (result.exit_code, result.backend["requests"]["failed"]) == (3, 2)


@pytest.fixture
def command(chat_model, tmp_path):
    flags = ["--model", chat_model, "--device", "tests.serving.backends:Faulty", "--out", tmp_path, "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "sut", "serve", "--port", "0", *flags],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            process.url = next(
                found[1] for line in process.stderr if (found := re.search(r"at (http\S+)", line))
            )
            yield process
        finally:
            process.kill()


def test_sigterm_drains(command):
    _, stream = begin_stream(command.url, [20], max_tokens=256)
    command.send_signal(signal.SIGTERM)
    assert stream.read().endswith(b"data: [DONE]\n\n")
    result = json.loads(command.communicate(timeout=60)[0])
    assert (command.returncode, result["samples"], result["output_tokens"]) == (0, 1, 256)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("crash", 3), ("Ctrl-C", 130)])
def test_the_exit_code_tells_why_streams_were_cut(command, ending, code):
    _, stream = begin_stream(command.url, [backends.CRASHES if ending == "crash" else backends.STALLS])
    if ending == "Ctrl-C":
        command.send_signal(signal.SIGINT)
    with pytest.raises(http.client.IncompleteRead):
        stream.read()
    command.communicate(timeout=60)
    assert command.returncode == code


def test_what_cannot_be_served_is_refused(serving):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(sut.InputError, match="already in use"),
    ):
        sut.serve(sut.ServeOptions(port=taken.getsockname()[1])).__enter__()
    with pytest.raises(sut.InputError, match="exceeds the model's context"):
        serving("Parrot", max_model_len=513).__enter__()
