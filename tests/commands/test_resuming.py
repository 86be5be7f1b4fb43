"""A sweep or bench that ends early, and the next command in its folder."""

from dataclasses import replace

import pytest

import sut
from sut.records.claim import Claim
from sut.records.folder import FolderError
from tests.backends.endpoint.mocks import Vllm
from tests.records.test_claims import contents, put

pytestmark = pytest.mark.slow


class AtTheSecond(sut.Watcher):
    def __init__(self, action):
        self.action = action

    def inform(self, message):
        if message == "== batch size 2":
            self.action()


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def bench(tiny_llama, tmp_path):
    def bench(sizes, watcher=None, **changes):
        usual = {"device": "tests.simulated:Stepper", "input_tokens": 8, "output_tokens": 4, "iterations": 1}
        options = sut.BenchOptions(model=tiny_llama, out=tmp_path, **usual | changes)
        return sut.bench(options, {"batch_size": sizes}, watcher)

    return bench


def test_only_the_same_command_resumes_and_it_keeps_what_had_finished(bench, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        bench([1, 2], AtTheSecond(interrupt))
    before, first = contents(tmp_path), contents(tmp_path / "batch-size-1")
    with pytest.raises(FolderError, match=r"batch-size-1 differs in .*output_tokens"):
        bench([1, 2], output_tokens=5)
    with pytest.raises(FolderError, match="none of these configurations"):
        bench([2, 3])
    with pytest.raises(sut.InputError, match="no_such_module"):
        bench([1, 2], device="no_such_module:SUT", overwrite=True)
    assert contents(tmp_path) == before

    assert [each.label for each in bench([1, 2]).timings] == ["batch size 1", "batch size 2"]
    assert contents(tmp_path / "batch-size-1") == first
    with pytest.raises(FolderError, match="add --overwrite"):
        bench([1, 2])
    bench([3], overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "batch-size-3",
        "bench.html",
        "bench.json",
    ]


def test_a_fault_of_the_folder_is_no_configuration_that_cannot_run(bench, tmp_path):
    with pytest.raises(FolderError, match="Cannot write results"):
        bench([1, 2], AtTheSecond(lambda: put(tmp_path / "batch-size-2")))


FRAIL = """
import os
from tests.simulated import Quantised

class Frail(Quantised):
    def load(self):
        super().load()
        self.left = int(os.environ["STEPS"])
        assert self.left, "the card is gone"

    def advance(self, running):
        self.left -= len(running) > 2
        assert self.left, "the card is full"
        super().advance(running)

    def describe(self):
        return {"gpu": os.environ["CARD"]}
"""


class Told(sut.Watcher):
    def __init__(self, stop_at=None):
        self.messages, self.stop_at = [], stop_at

    def inform(self, message):
        self.messages.append(message)
        if self.stop_at and message.startswith(self.stop_at):
            interrupt()


def test_a_failed_sweep_goes_on_from_its_points(tiny_llama, tmp_path, monkeypatch):
    (code := tmp_path / "frail.py").write_text(FRAIL)
    monkeypatch.syspath_prepend(tmp_path)

    def sweep(steps, card="old", users=(1, 2, 8)):
        monkeypatch.setenv("STEPS", str(steps))
        monkeypatch.setenv("CARD", card)
        usual = {"input_tokens": 8, "output_tokens": 4, "min_duration": 0.1, "out": tmp_path / "out"}
        return sut.sweep(sut.SweepOptions(model=tiny_llama, device="frail:Frail", concurrency=users, **usual))

    failed = sweep(20)
    assert (failed.exit_code, [point.concurrency for point in failed.points]) == (3, [1, 2])
    unloaded = sweep(0)
    assert (unloaded.exit_code, "the card is gone" in str(unloaded.answer.notes)) == (3, True)
    with pytest.raises(FolderError, match="gpu: old -> new"):
        sweep(-1, card="new")
    with pytest.raises(FolderError, match="concurrency"):
        sweep(-1, users=[1])
    code.write_text(FRAIL + "# another SUT")
    with pytest.raises(FolderError, match="your code"):
        sweep(-1)
    code.write_text(FRAIL)
    whole = sweep(-1)
    assert (whole.exit_code, whole.points[:2], len(whole.points)) == (0, failed.points, 3)


def test_no_part_of_a_sweep_goes_on_at_a_server_that_has_changed(tiny_llama, tmp_path):
    def sweep(watcher=None):
        usual = {"input_tokens": 8, "output_tokens": 4, "max_duration": 0.1, "concurrency": [1]}
        options = sut.SweepOptions(model=tiny_llama, endpoint=[server.url], out=tmp_path, **usual)
        return sut.sweep(options, {"batch_size": [1, 2]}, watcher)

    with Vllm(pages={"/version": (version := {"version": "0.11.0"})}) as server:
        with pytest.raises(KeyboardInterrupt):
            sweep(AtTheSecond(interrupt))
        version["version"] = "0.12.0"
        with pytest.raises(FolderError, match=r"batch-size-1 differs in .*0\.11\.0.* -> .*0\.12\.0"):
            sweep()
        version["version"] = "0.11.0"
        assert len(sweep().points) == 2


def test_a_kill_as_a_run_takes_its_folder_again_loses_no_point(tmp_path):
    options = sut.SweepOptions(out=tmp_path)
    result = sut.RunResult(benchmark="", scenario="", mode="", device="", started="", out=str(tmp_path / "a"))
    Claim.of_parts(options).part("a", options).take(result, sut.Watcher()).close()
    put(tmp_path / "a/points.jsonl")
    again = replace(Claim.of_parts(options), overwrite=True, kept_parts=("a",))
    again.part("a", options).begin(sut.Watcher())
    assert sorted(path.name for path in tmp_path.glob("a/[!.]*")) == ["points.jsonl", "result.json"]


def test_a_stopped_count_goes_on_from_its_trials(tiny_llama, tmp_path):
    usual = {"input_tokens": 8, "output_tokens": 10, "min_duration": 0.2, "max_duration": 4, "out": tmp_path}
    options = sut.SweepOptions(
        model=tiny_llama,
        device="tests.simulated:Quantised",
        concurrency=[2],
        ttft=5000,
        target_qps=1000,
        **usual,
    )
    with pytest.raises(KeyboardInterrupt):
        sut.sweep(options, watcher=Told("So far"))
    before = sut.Sweep.load(tmp_path).answer.point
    with pytest.raises(KeyboardInterrupt):
        sut.sweep(options, watcher=(told := Told("Trying")))
    assert told.messages[-2].startswith("So far") and f"{before.machines} machines" in told.messages[-2]
    assert before in sut.Sweep.load(tmp_path).points
