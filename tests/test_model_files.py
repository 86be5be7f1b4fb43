"""Models that cannot be had, from a stand-in for the hub, and tokenizers."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
from huggingface_hub import constants
from transformers.models.auto import tokenization_auto

from qsl import InputError
from sut.cli import main
from sut.model_files import ModelFiles

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """As on the real one, anyone may list a gated model's files, and nobody may fetch them."""

    def do_GET(self):
        if "/org/gated" not in self.path:
            self.answer(404, {}, "RepoNotFound")
        elif "/resolve/" in self.path:
            self.answer(403, {}, "GatedRepo")
        elif "/tree/" in self.path:
            self.answer(200, [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}])
        else:
            self.answer(200, {"id": "org/gated", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    def use(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)

    return use


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/gated", "is gated. Accept the terms"),
        ("org/mispelt", "no model of that name. Check its spelling"),
        ("models/llama/8b", "is no local folder, and the hub has no model"),
    ],
)
def test_a_model_that_the_hub_withholds(use_hub, name, cause):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        use_hub(server.server_port)
        try:
            with pytest.raises(InputError, match=f"{name} .*{cause}"):
                ModelFiles(name)
        finally:
            server.shutdown()


def test_without_a_network_only_a_cached_model_loads(use_hub, tiny_llama, tmp_path):
    snapshot = shutil.copytree(tiny_llama, tmp_path / "models--org--tiny" / "snapshots" / COMMIT)
    (refs := tmp_path / "models--org--tiny" / "refs").mkdir()
    (refs / "main").write_text(COMMIT)
    with socket.socket() as deaf:  # it never listens, so each connection is refused
        deaf.bind(("127.0.0.1", 0))
        use_hub(deaf.getsockname()[1])
        model = ModelFiles("org/tiny")
        assert model.weight_files == [snapshot / "model.safetensors"]
        assert model.tokenizer.decode([20]) == "w20"
        with pytest.raises(InputError, match="not in the cache and could not be downloaded"):
            ModelFiles("org/other")


@pytest.mark.slow
def test_commands_run_a_tokenizers_code_only_when_trusted(tiny_llama, tmp_path, capfd):
    (model := tmp_path / "model").mkdir()
    shutil.copy(tiny_llama / "tokenizer.json", model)
    (model / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (rows := tmp_path / "rows.csv").write_text("input,output\nw20,w21\n")
    (log := tmp_path / "log.json").write_text('[{"qsl_idx": 0, "data": "15000000"}]')

    def sut(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, "".join(capfd.readouterr())

    for command, printed in (
        (["prepare", rows, "--raw", "--out", tmp_path / "rows.pkl"], "1 row, 1 token,"),
        (["score", log, "--dataset", rows], "'rouge1': 100.0"),
        (["compare", log, shutil.copy(log, tmp_path / "other.json"), "--dataset", rows], "rouge1"),
    ):
        code, text = sut(*command, "--model", model)
        assert (code, "add --trust-remote-code" in text) == (2, True)
        code, text = sut(*command, "--model", model, "--trust-remote-code")
        assert (code, printed in text) == (0, True)


def test_a_tokenizers_own_code_runs_at_every_load(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast as Fast\n"
        "class Own(Fast):\n"
        "    @classmethod\n"
        "    def from_pretrained(cls, folder, **_):\n"
        "        return Fast.from_pretrained(folder, eos_token='w30')\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    for _ in range(2):
        assert ModelFiles(str(model), trust_remote_code=True).tokenizer.eos_token_id == 30


def test_a_tokenizer_class_that_a_sut_has_registered_is_used(tiny_llama, tmp_path, monkeypatch):
    class Vendors(transformers.PreTrainedTokenizerFast):
        pass

    shutil.copy(tiny_llama / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Vendors"}')
    assert type(ModelFiles(str(tmp_path)).tokenizer) is not Vendors
    monkeypatch.setitem(tokenization_auto.REGISTERED_TOKENIZER_CLASSES, "Vendors", Vendors)
    assert type(ModelFiles(str(tmp_path)).tokenizer) is Vendors


def test_a_tokenizer_is_the_one_that_transformers_would_choose_now(smol, tmp_path, monkeypatch):
    model = shutil.copytree(smol.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))

    def facts(tokenizer):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": " In 1984,  é<|im_end|>\n"}])
        return type(tokenizer), tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, chat

    def class_of_two_loads():
        expected = facts(transformers.AutoTokenizer.from_pretrained(model))
        with monkeypatch.context() as patch:  # as in a process that has no other use for it
            patch.setattr("sut.model_files.tokenizer._AUTO", "not imported")
            assert [facts(ModelFiles(str(model)).tokenizer) == expected for _ in range(2)] == [True, True]
        return expected[0]

    first, settings = class_of_two_loads(), model / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("GPT2Tokenizer", "Qwen2Tokenizer"))
    assert [entry.read_text() for entry in cache.glob("*/*/*")] == [first.__name__]
    assert class_of_two_loads() is not first
    for entry in cache.glob("*/*/*"):
        entry.write_bytes(b"\xff")
    assert class_of_two_loads() is not first


def test_a_type_that_transformers_lacks_still_has_its_eos(tmp_path):
    text = {"model_type": "newest_text", "vocab_size": 100}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "newest", "eos_token_id": 1, "text_config": text})
    )
    assert ModelFiles(str(tmp_path)).eos == {1}
