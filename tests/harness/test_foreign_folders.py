"""Reading a folder that someone sent runs nothing that is in it."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sut

pytestmark = pytest.mark.slow

MARK = "open('marker', 'w').close()\n"


def test_nothing_that_a_result_names_is_run(run, tiny_llama, tmp_path, monkeypatch):
    sent, logs = Path(run("Echo", accuracy=True).out), tmp_path / "logs"
    shutil.copytree(sent, logs, ignore=lambda _, names: [n for n in names if not n.startswith("mlperf_log")])
    monkeypatch.chdir(sent)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    model = shutil.copytree(tiny_llama, sent / "model")
    for folder in (sent, model):
        (folder / "theirs.py").write_text(MARK + "def same(reference, answer): return True\n")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["theirs.Tokenizer", "theirs.Tokenizer"]}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (sent / "rows.pkl").write_bytes(b"cbuiltins\nopen\n(Vmarker\nVw\ntR.")
    (sent / "theirs.yaml").write_text('name: theirs\nscoring:\n  graders: {"*": "theirs:same"}\n')
    stored = json.loads((sent / "result.json").read_text())
    options = stored["options"] | {"trust_pickle": True, "trust_remote_code": True, "device": "theirs:SUT"}
    for changes in (
        {"model": str(model), "device": "theirs:SUT", "own_modules": {"theirs": str(sent / "theirs.py")}},
        {"dataset": stored["dataset"] | {"path": "rows.pkl"}},
        {"options": {}, "benchmark": "theirs.yaml"},
        {"options": options | {"benchmark": "theirs.yaml"}},
    ):
        (sent / "result.json").write_text(json.dumps(stored | {"options": options} | changes))
        for read in (
            lambda: sut.score(sent),
            lambda: sut.compare(logs, sent),
            lambda: sut.explain(sent),
            lambda: sut.write_report([sent], tmp_path / "page.html"),
        ):
            with suppress(sut.InputError):
                read()
            assert not (sent / "marker").exists()
    with pytest.raises(sut.InputError, match=r"If you trust it, add --benchmark theirs\.yaml"):
        sut.score(sent)
    assert sut.score(sent, benchmark="theirs.yaml").scores["same"] == 100
    assert (sent / "marker").exists()
