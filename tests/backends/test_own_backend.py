"""A vendor's own class: its settings, its coroutines and its failures."""

import asyncio
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sut
from sut import SUT, Inbox, InputError, Request, RunOptions, StopRules
from sut.backends import choose_sut
from sut.cli import main
from sut.request import Listener
from sut.submission.inference.definition import Definition
from sut.submission.inference.documents import _command
from tests.suts import FATAL_ROW, Echo

ENGINE = """
import asyncio

class Client:
    def __init__(self, lanes):
        self.lanes, self.loop = lanes, asyncio.get_running_loop()

    async def stream(self, prompt, most):
        assert asyncio.get_running_loop() is self.loop
        for _ in range(most + 5):
            await asyncio.sleep(0)
            yield [10 + self.lanes]

    async def close(self):
        raise OSError("closed")

async def connect(lanes):
    return Client(lanes)
"""


@pytest.mark.parametrize("replicas", [None, 2])
def test_the_manuals_streaming_example_runs_with_its_settings(run, tmp_path, monkeypatch, replicas):
    manual = (Path(__file__).parents[2] / "docs/hardware.md").read_text()
    (tmp_path / "streaming.py").write_text(re.findall(r"```python\n(.*?)```", manual, re.S)[-1])
    (tmp_path / "my_engine.py").write_text(ENGINE)
    monkeypatch.chdir(tmp_path)
    settings = ["lanes=3", "firmware=a b='c'"]
    result = run(device="streaming:Streaming", sut_option=settings, accuracy=True, replicas=replicas)

    entries = json.loads(Path(result.out, "mlperf_log_accuracy.json").read_text())
    assert [entry["data"] for entry in entries] == ["0D000000" * 20] * 24
    assert any("OSError: closed" in note for note in result.notes)
    stored = sut.RunResult.load(result.out)
    assert stored.options["sut_option"] == {"firmware": "a b='c'", "lanes": "3"}
    assert stored.fingerprint.settings["sut_option.lanes"] == "3"
    words = shlex.split(_command(stored, "v6.0"))
    assert [words[at + 1] for at, word in enumerate(words) if word == "--sut-option"] == sorted(settings)


@pytest.mark.parametrize(("replicas", "subject"), [(None, "The run"), (2, r"[Rr]eplica \d.*")])
def test_a_failed_request_ends_the_run_with_its_own_sample(run, replicas, subject):
    result = run("FailsInACallback", samples=24, replicas=replicas)
    assert (result.status, result.tokens_per_second) == ("failed", None)
    cause = f"{subject} failed on sample {FATAL_ROW}: OSError: the card fell off the bus"
    assert re.fullmatch(cause, result.reasons[0])


def test_a_request_ends_once():
    heard = []

    class Hears(Listener):
        def finished(self, request):
            heard.append("finished")

        def failed(self, request, error):
            heard.append(str(error))

    failed, whole = (Request(0, np.array([1]), StopRules(2), Hears()) for _ in range(2))
    failed.fail("no link")
    for request in (failed, whole):
        request.extend([5, 6])
        request.fail("too late")
    assert (heard, failed.output) == (["no link", "finished"], [])
    with pytest.raises(OSError, match="unheard"):
        Request(0, np.array([1]), StopRules(2)).fail(OSError("unheard"))


def serve(generate, count, batch_size):
    requests = [Request(row, np.array([1]), StopRules(2)) for row in range(count)]
    setup = SimpleNamespace(options=RunOptions(batch_size=batch_size), rules=StopRules(2))
    type("Async", (SUT,), {"generate": staticmethod(generate)})(setup).serve(Inbox.holding(requests))
    return requests


def test_no_request_waits_for_the_longest_answer_of_an_earlier_batch():
    last, taken, most_open = asyncio.Event(), [], []

    async def answer(request):
        if request.index == 0:
            await asyncio.wait_for(last.wait(), 30)
        elif request.index == 9:
            last.set()
        request.extend([5, 6])

    async def generate(batch):
        taken.extend(batch)
        most_open.append(sum(not request.done for request in taken))
        await asyncio.gather(*map(answer, batch))

    assert [request.output for request in serve(generate, 10, 3)] == [[5, 6]] * 10
    assert max(most_open) == 3


def test_a_batch_that_ends_as_one_is_followed_by_a_whole_batch():
    sizes = []

    async def generate(batch):
        sizes.append(len(batch))
        await asyncio.sleep(0)
        for request in batch:
            request.extend([5, 6])

    assert all(request.done for request in serve(generate, 200, 64))
    assert sizes == [64, 64, 64, 8]


def test_a_cancelled_call_is_no_silence():
    async def generate(batch):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="cancelled"):
        serve(generate, 3, 1)


def test_a_class_is_a_device_if_another_process_can_import_it():
    assert RunOptions(device=Echo).device == "tests.suts:Echo"
    for unreachable in (type("Local", (SUT,), {}), type("InScript", (SUT,), {"__module__": "__main__"})):
        with pytest.raises(InputError, match="top level of a module"):
            RunOptions(device=unreachable)
    with pytest.raises(InputError, match="not an object of type Echo"):
        RunOptions(device=Echo.__new__(Echo))


def test_a_generate_that_yields_is_refused(monkeypatch):
    monkeypatch.setattr(Echo, "generate", lambda self, batch: (yield))
    with pytest.raises(InputError, match=r"request\.add"):
        choose_sut(RunOptions(device=Echo))


def test_a_setting_that_would_be_ignored_is_refused(monkeypatch):
    with pytest.raises(InputError, match="does not apply to --device cpu"):
        choose_sut(RunOptions(device="cpu", sut_option="lanes=2"))
    monkeypatch.setattr(Echo, "option_keys", ("lanes",))
    with pytest.raises(InputError, match=r"has no 'lane'\. It has lanes"):
        choose_sut(RunOptions(device=Echo, sut_option={"lane": 2}))


@pytest.mark.parametrize(
    ("given", "message"),
    [(["lanes"], "KEY=VALUE"), (["=2"], "KEY=VALUE"), (["a =2"], "no space"), (["a=1", "a=2"], "both")],
)
def test_a_malformed_setting_is_refused(given, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *(word for each in given for word in ("--sut-option", each))])
    assert message in capsys.readouterr().err


def test_a_submission_file_lays_a_scenarios_settings_over_its_own(tmp_path):
    path, start = tmp_path / "submission.yaml", "submitter: Example\ndivision: open\nbenchmark: demo\n"
    path.write_text(
        f"{start}hardware: {{sut_option: {{lanes: 4, firmware: 2.10, fast: no}}}}\n"
        "per_scenario: {Server: {hardware: {sut_option: [lanes=2]}}}"
    )
    offline, server = map(Definition.read(path).options, ("Offline", "Server"))
    assert (
        offline.sut_option == replace(offline).sut_option == {"fast": "no", "firmware": "2.10", "lanes": "4"}
    )
    assert server.sut_option == offline.sut_option | {"lanes": "2"}
    path.write_text(f"{start}hardware: {{sut_option: {{cards: [0, 1]}}}}")
    with pytest.raises(InputError, match=r"line 4, hardware\.sut_option: .*one text"):
        Definition.read(path)
