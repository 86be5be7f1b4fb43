"""Whole commands, given made-up keys in every way, and a SUT that shows them all."""

import json
import shlex
import sys

import pytest

import sut

pytestmark = pytest.mark.slow

KEYS = {name: f"made-up-{name}-7f3" for name in ("variable", "option", "url", "source", "note", "log")}
BACKEND = f"""
import os
from tests.suts import Replay

API_KEY = "{KEYS["source"]}"

class Shows:
    def told(self):
        return " ".join([os.environ["VENDOR_TOKEN"], *self.setup.options.sut_option.values()])

    def describe(self):
        return {{"told": self.told(), "api_key": API_KEY}}

class Replays(Shows, Replay): pass

class Fails(Replays):
    def load(self):
        raise RuntimeError(self.told())
"""


@pytest.fixture
def hardware(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/showing.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setenv("VENDOR_TOKEN", KEYS["variable"])

    def hardware(name, key=KEYS["option"]):
        settings = {"api_key": key, "store": f"redis://me:{KEYS['url']}@localhost", "max_tokens": "128"}
        return {"device": f"showing:{name}", "sut_option": settings}

    yield hardware
    sys.modules.pop("showing", None)


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [(name, path) for path in files for name, key in KEYS.items() if key.encode() in path.read_bytes()]


def test_a_submission_holds_no_key_and_outlasts_a_change_of_key(definition, hardware, tmp_path):
    out, system = tmp_path / "out", {"sw_notes": f"from https://me:{KEYS['note']}@example.com"}
    outcome = sut.submit(definition(hardware=hardware("Replays"), system=system), out, rehearsal=True)
    assert (outcome.status, leaks(out)) == ("done", [])
    (readme,) = out.glob("open/*/results/*/*/*/README.md")
    assert "--sut-option api_key=REDACTED --sut-option max_tokens=128" in readme.read_text()
    runs = set(out.glob("runs/*/result.json"))
    path = definition(hardware=hardware("Replays", "another-made-up-key"), system=system)
    assert sut.submit(path, out, rehearsal=True).status == "done"
    assert set(out.glob("runs/*/result.json")) == runs


def test_a_failure_holds_no_key(hardware, tiny_llama, tiny_dataset, tmp_path):
    out = tmp_path / "out"
    result = sut.run(sut.RunOptions(model=tiny_llama, dataset=tiny_dataset, out=out, **hardware("Fails")))
    assert "REDACTED REDACTED 128 redis://me:REDACTED@localhost" in result.reasons[0]
    assert leaks(out) == []


def test_a_servers_log_holds_no_key(tiny_llama, tiny_dataset, tmp_path):
    script = f"import sys; print(sys.argv[-1]); print('password=' + {KEYS['log'][::-1]!r}[::-1])"
    launch = shlex.join([sys.executable, "-c", script, "{port}", "--api-key", KEYS["option"]])
    out = tmp_path / "out"
    result = sut.run(sut.RunOptions(model=tiny_llama, dataset=tiny_dataset, out=out, launch=launch))
    assert (result.status, leaks(out)) == ("failed", [])
    assert (out / "launched_server.log").read_text() == "REDACTED\npassword=REDACTED\n"


def test_a_page_of_an_older_run_holds_no_key(hardware, tiny_llama, tiny_dataset, tmp_path):
    out = tmp_path / "out"
    sut.run(sut.RunOptions(model=tiny_llama, dataset=tiny_dataset, out=out, **hardware("Fails")))
    stored = json.loads((out / "result.json").read_text())
    stored["options"]["sut_option"]["password"], stored["reasons"] = "old-made-up-1", ["old-made-up-1"]
    (out / "result.json").write_text(json.dumps(stored))
    sut.write_report([out], page := tmp_path / "page.html")
    assert "REDACTED" in page.read_text()
    assert "old-made-up-1" not in page.read_text()
