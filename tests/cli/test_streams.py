"""Whatever becomes of stdout and stderr, and whatever a backend says, the run and its exit code stand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sut import RunResult

slow = pytest.mark.slow


@pytest.fixture
def command(tiny_llama, tiny_dataset, tmp_path):
    def command(backend, *flags, out=tmp_path, redirection="", **streams):
        inputs = ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", "2", "--out", out]
        words = [sys.executable, "-m", "sut", "run", "--device", f"tests.suts:{backend}", *inputs, *flags]
        return subprocess.run(
            ["sh", "-c", f'exec "$@" {redirection}', "sh", *words],
            cwd=Path(__file__).parents[2],
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )

    return command


def test_a_reader_that_has_gone_costs_nothing(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as broken:
        assert command("Chatty", stdout=broken, stderr=broken).returncode == 0
    assert RunResult.load(tmp_path).status == "trial"


@pytest.mark.parametrize(
    "redirection",
    ["<&- >&- 2>&-", *(pytest.param(each, marks=slow) for each in (">&-", "2>&-", "2>/dev/full"))],
)
def test_a_closed_stream_costs_nothing(command, tmp_path, redirection):
    assert command("Chatty", redirection=redirection).returncode == 0
    assert RunResult.load(tmp_path).samples == 2


@slow
def test_output_that_a_full_disk_loses_is_an_error(command, tmp_path):
    done = command("Echo", "--json", redirection=">/dev/full")
    assert (done.returncode, RunResult.load(tmp_path).status) == (2, "trial")
    assert done.stderr.decode().endswith("No space left on device: 'stdout'\n")


def test_a_backends_words_and_a_folders_name_break_nothing(command, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    done = command("Garbles", "--verbose", "--timeout", "inf", out=out)
    printed = (done.stdout + done.stderr).decode()
    assert (done.returncode, re.findall("[\x1b\x9b\x07]", printed)) == (0, [])
    assert "Note: loading ?[2J?1m?" in printed
    stored = json.loads((out / "result.json").read_text(), parse_constant=pytest.fail)
    assert stored["backend"]["watts"] == [None, None]
    assert RunResult.load(out).out == str(out)
    assert (out / "report.html").exists()
