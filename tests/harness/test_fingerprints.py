"""What a run's fingerprint sees, and what it passes over."""

import os
import shutil
import sys
from dataclasses import replace

import pytest

import sut
from qsl.pickles import write_pickle
from sut.backends.loaded_code import own_code_now, versions_now
from sut.harness import fingerprint, named_files
from sut.model_files import ModelFiles
from sut.records.fingerprint import Fingerprint
from sut.system import host
from sut.workloads.benchmark import load_benchmark
from tests import tiny

VENDOR = """
import ctypes, pathlib, sys, tempfile
from sut import SUT

HERE = pathlib.Path(__file__).parent

class Card(SUT):
    def load(self):
        import parts.kernels, safetensors
        pathlib.Path(parts.kernels.__file__).write_text("edited = 'after its import'")
        sys.path.insert(0, str(HERE / "private"))
        import tables
        ctypes.CDLL(str(HERE / "libcard.so"))
        sys.path.append(scratch := tempfile.mkdtemp(dir=HERE.parent))
        pathlib.Path(scratch, "generated.py").touch()
        import generated

    def generate(self, batch):
        import late
        try:
            import exact
        except ImportError:
            pass
        for request in batch:
            request.extend([5, 6, *request.rules.eos])
"""
MODULES = {
    "card": "card.py",
    "late": "late.py",
    "parts.kernels": "parts/kernels.py",
    "tables": "private/tables.py",
}


@pytest.mark.parametrize("replicas", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_records_the_code_that_its_backend_loaded(replicas, tiny_llama, tmp_path, monkeypatch):
    folder = tmp_path / "vendor"
    for name in (*MODULES.values(), "tables.py", "unused.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(VENDOR if name == "card.py" else f"name = {name!r}")
    shutil.copy(pytest.importorskip("psutil._psutil_linux").__file__, folder / "libcard.so")
    write_pickle(dataset := tmp_path / "rows.pkl", {"tok_input": tiny.prompts(2)})
    monkeypatch.chdir(folder)
    options = sut.RunOptions(model=tiny_llama, dataset=dataset, device="card:Card", samples=2)

    result = sut.run(replace(options, replicas=replicas, out=tmp_path / "out"))

    assert result.status == "trial", result.reasons
    assert result.own_modules == {name: str(folder / file) for name, file in MODULES.items()}
    stored = sut.RunResult.load(tmp_path / "out").fingerprint
    assert stored == result.fingerprint
    assert {"sut/request.py", "qsl/dataset.py", "sut/engine/kernels/cpu/program.cpp"} < stored.code.keys()
    assert versions_now(["safetensors"]).items() < stored.libraries.items()
    assert "llm-sut" not in stored.libraries
    assert (stored.hardware, stored.data) == (host.identity(), {"dataset": result.dataset["sha256"]})

    monkeypatch.chdir(moved := folder.rename(tmp_path / "moved"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])

    def changes():
        now = own_code_now(result.device, result.own_modules | {"unused": "unused.py"}, stored.own_code)
        assert now.modules.keys() == MODULES.keys()
        assert now.modules == {name: str(moved / file) for name, file in MODULES.items()}
        return stored.differences(replace(stored, own_code=now.digests))

    assert changes() == ["your code (parts/kernels.py)"]
    for name in ("private/tables.py", "libcard.so", "unused.py"):
        (moved / name).write_text("")
    assert changes() == ["your code (./libcard.so, ./private/tables.py, parts/kernels.py)"]
    (moved / "exact.py").touch()
    assert changes() == ["your code (./libcard.so, ./private/tables.py, import exact, parts/kernels.py)"]


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def taken(model, **flags):
    options = sut.RunOptions(model=model, **flags)
    return fingerprint.before_loading(options, load_benchmark("demo"), ModelFiles(str(model)), "", {})


def test_a_copy_of_a_model_is_the_same_model(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("A copy.")
    assert taken(model) == taken(copy, timeout=5, out=tmp_path)


@pytest.mark.parametrize(("name", "counts"), [("kernel_key", True), ("api_key", False)])
def test_a_hidden_value_counts_unless_it_is_surely_a_key(model, name, counts):
    for flags in (
        lambda value: {"sut_option": {name: value}},
        lambda value: {"launch": f"x {{port}} --{name} {value}"},
    ):
        before, after = (taken(model, **flags(value)) for value in ("abc-123", "abc-456"))
        assert (bool(before.differences(after)), "abc-123" in repr(before)) == (counts, False)


def test_large_weights_count_by_their_samples_and_their_time(model, monkeypatch):
    monkeypatch.setattr(named_files, "WHOLE_BYTES", 2**20)
    (shard := model / "shard.bin").write_bytes(bytes(2**21))
    os.utime(shard, (1, 1))
    before = taken(model)
    os.utime(shard, (2, 2))
    assert before.differences(taken(model)) == ["the weights (shard.bin)"]
    shard.write_bytes(bytes(2**21 - 1) + b"x")
    os.utime(shard, (1, 1))
    assert before.differences(taken(model)) == ["the weights (shard.bin)"]


def test_a_draft_counts_by_its_content(model, tmp_path):
    draft = shutil.copytree(model, tmp_path / "draft")
    before = taken(model, draft=draft)
    (draft / "model.safetensors").write_bytes(b"other")
    assert before.differences(taken(model, draft=draft)) == ["the weights (draft/model.safetensors)"]


def test_a_draft_that_only_the_sut_can_find_counts_by_its_name(model):
    assert taken(model, draft="./on-the-card").weights["draft"] == "./on-the-card"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"sut_option": {"table": "kept/a b.bin"}}, "kept/a b.bin"),
        ({"sut_option": {"engines": "kept,other"}}, "kept"),
        ({"launch": "serve --port {port} --template=kept/deep/chat.jinja"}, "kept/deep/chat.jinja"),
        ({"launch": "docker run -p {port}:80 -v ./kept:/model image"}, "./kept"),
        ({"engine": "vllm", "engine_args": """--speculative-config '{"model": "kept/deep"}'"""}, "kept/deep"),
    ],
)
def test_what_an_option_names_counts_by_its_content(flags, name, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept/deep").mkdir(parents=True)
    files = [tmp_path / "kept/a b.bin", tmp_path / "kept/deep/chat.jinja"]
    for path in files:
        path.write_text("first")
    before = taken(model, **flags)
    for other in ("kept/server.log", "unnamed.bin"):
        (tmp_path / other).write_text("no input")
    assert taken(model, **flags) == before
    for path in files:
        path.write_text("second")
    assert before.differences(taken(model, **flags)) == [f"the files that options name ({name})"]


def test_an_own_sut_may_read_the_folders_in_its_model(model):
    (model / "compiled").mkdir()
    before = [taken(model, device=device) for device in ("card:Card", "cuda:0")]
    (model / "compiled/graph.bin").write_text("new")
    assert "the model's compiled/" in before[0].differences(taken(model, device="card:Card"))[0]
    assert before[1] == taken(model, device="cuda:0")


def test_the_measurements_of_a_quant_config_count(model, tmp_path):
    (config := tmp_path / "quant.json").write_text(f'{{"dump_stats_path": "{tmp_path}/measure"}}')
    (measured := tmp_path / "measure_hooks_maxabs.npz").write_text("first")
    before = taken(model, quant_config=config)
    measured.write_text("second")
    assert measured.name in before.differences(taken(model, quant_config=config))[0]


def test_a_launched_servers_variables_count_but_not_its_key(model, monkeypatch):
    before = taken(model, engine="vllm")
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert taken(model, engine="vllm") == before
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
    assert "VLLM_ATTENTION_BACKEND" in before.differences(taken(model, engine="vllm"))[0]


def test_a_changed_setting_is_named(model, monkeypatch):
    before = taken(model, batch_size=4)
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    (change,) = before.differences(taken(model, batch_size=8))
    assert change.startswith("the settings (OMP_NUM_THREADS: ")
    assert change.endswith(" -> 77, batch_size: 4 -> 8)")


def test_the_rate_decides_a_performance_run_and_no_accuracy_run(model):
    assert "target_qps: 1.0 -> 2.0" in taken(model, target_qps=1).differences(taken(model, target_qps=2))[0]
    assert taken(model, accuracy=True, target_qps=1) == taken(model, accuracy=True, target_qps=2)


def test_a_library_that_only_one_run_loaded_is_no_difference():
    first = Fingerprint(libraries={"torch": "2.10", "nltk": "3"}, code={"a.py": "1"})
    second = Fingerprint(libraries={"torch": "2.11"}, code={"a.py": "1", "b.py": "2"})
    assert first.differences(second) == ["llm-sut's code (b.py)", "the libraries (torch: 2.10 -> 2.11)"]


def test_cards_and_their_driver_are_part_of_the_hardware(tmp_path):
    files = {"sys/module/nvidia/version": "580.1\n"}
    for slot, kind in enumerate(("0x030200", "0x030200", "0x020000")):
        facts = {"class": kind, "vendor": "0x10de", "device": "0x2330"}
        files |= {f"sys/bus/pci/devices/{slot}/{name}": f"{text}\n" for name, text in facts.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert {"cards 0x10de:0x2330": "2", "nvidia driver": "580.1"}.items() < host.identity(tmp_path).items()
