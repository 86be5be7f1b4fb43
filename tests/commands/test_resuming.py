"""A sweep or bench that ends early, and the next command in its folder."""

import pytest

import sut
from sut.records.folder import FolderError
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
