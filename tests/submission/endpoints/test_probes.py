"""A made-up server that refuses, drops or follows what the client asks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import sut
from sut.submission.endpoints.probes import PROBE_TEXT, probe_server

WORDS = len(PROBE_TEXT.split()) + 1  # with the BOS


@pytest.mark.parametrize(
    ("engine", "status", "reply", "cause"),
    [
        ("vllm", 200, {"usage": {"prompt_tokens": WORDS}}, None),
        ("vllm", 400, {"error": "not trusted"}, "not trusted.*--trust-request-chat-template"),
        ("sglang", 200, {"usage": {"prompt_tokens": WORDS + 30}}, "ignores.*--chat-template bare.jinja"),
        ("llama.cpp", 200, {"default_generation_settings": {"params": {"top_k": 40}}}, "--top-k 0 --min-p 0"),
    ],
)
def test_a_server_must_take_requests_as_the_benchmark_means_them(engine, status, reply, cause):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

    tokenizer = SimpleNamespace(bos_token="<s> ", encode=lambda text, **_: text.split())
    setup = SimpleNamespace(options=sut.RunOptions(), model=SimpleNamespace(tokenizer=tokenizer))
    listing = SimpleNamespace(sends_template=True)
    config = SimpleNamespace(samples=True, listing=listing, template_file="bare.jinja")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        described = {"url": f"http://127.0.0.1:{server.server_port}", "protocol": engine}
        if not cause:
            return probe_server(described, "m", config, setup)
        with pytest.raises(sut.InputError, match=cause):
            probe_server(described, "m", config, setup)
