"""scripts/check_gpu.py: its budget and records with quick parts, and its real parts on tiny shapes."""

import json
import os
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest
import transformers

from scripts.gpu_check import logits, wheels
from scripts.gpu_check.plan import CheckSettings, Findings, Part
from scripts.gpu_check.session import GpuCheck
from sut import InputError
from sut.backends import CudaSUT
from sut.engine.kernels.cuda.metadata import AttentionMetadata
from tests import gpus
from tests.waiting import has_ended

gpu = gpus.gpu
slow = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SHAPE = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1, "vocab_size": 211}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
QUICK_PARTS = """
import os, subprocess, time

def good(settings, findings):
    findings.add(f"{settings.samples} samples", {"at": time.time()})

def crash(settings, findings):
    print("last words")
    os.abort()

def wrong(settings, findings):
    findings.add("too far apart", passed=False)

def hang(settings, findings):
    findings.add("before the hang", {"child": subprocess.Popen(["sleep", "100"]).pid})
    time.sleep(100)
"""


@pytest.fixture
def session(tmp_path, monkeypatch):
    (tmp_path / "quick_parts.py").write_text(QUICK_PARTS)
    monkeypatch.syspath_prepend(tmp_path)

    def session(samples=7, **limits):
        parts = {name: Part(f"quick_parts:{name}", limit) for name, limit in limits.items()}
        return GpuCheck(tmp_path / "out", CheckSettings(samples=samples), tmp_path / "out.tar.gz", parts)

    return session


@pytest.fixture
def shape(tmp_path):
    transformers.LlamaConfig(**SHAPE).save_pretrained(tmp_path)
    return str(tmp_path)


def within(seconds):
    return time.monotonic() + seconds


def archived(folder, name):
    with tarfile.open(folder / "out.tar.gz") as archive:
        return archive.extractfile(f"out/{name}").read().decode()


def test_the_check_goes_on_after_a_failure_and_a_second_run_keeps_what_passed(session, tmp_path, capsys):
    assert session(crash=60, wrong=60, good=60).run([], within(600)) == 1
    assert "Passed: good\nFailed: crash wrong\n" in capsys.readouterr().out
    for expected in ("signal 6", "| last words", "FAILED: too far apart", "7 samples"):
        assert expected in archived(tmp_path, "summary.txt")
    first = archived(tmp_path, "good/findings.json")
    assert session(good=60).run([], within(600)) == 0
    assert archived(tmp_path, "good/findings.json") == first
    assert session(good=60).run(["good"], within(600)) == 0
    assert archived(tmp_path, "good/findings.json") != first
    with pytest.raises(InputError, match="differs in its settings"):
        session(samples=8, good=60)


@slow
def test_a_part_is_ended_at_its_limit_or_left_at_the_budgets(session, tmp_path, capsys):
    assert session(hang=60, good=60).run([], within(4)) == 3
    assert "Left: hang good\n" in capsys.readouterr().out
    assert session(hang=4, good=60).run([], within(600)) == 1
    assert "Passed: good\nFailed: hang\n" in capsys.readouterr().out
    for expected in ("it took too long", "before the hang", "in hang"):
        assert expected in archived(tmp_path, "summary.txt")
    assert has_ended(Findings(tmp_path / "out/hang").figures["child"])


def check_gpu(folder, *arguments, python=(), **environment):
    command = [sys.executable, *python, ROOT / "scripts/check_gpu.py", "--out", folder / "out"]
    command += ["--wheels", folder, "--patience", "3", "--minutes", "60", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | environment)


def test_a_host_without_the_packages_is_told_to_gather_them(tmp_path):
    result = check_gpu(tmp_path, python=["-S"], PYTHONPATH="")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--gather" in result.stderr


@slow
def test_wheels_are_installed_beside_the_results_and_only_once(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "lacking-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lacking.py", "")
        wheel.writestr("lacking-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lacking\nVersion: 1\n")
        wheel.writestr("lacking-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("lacking-1.dist-info/RECORD", "")
    assert wheels.install(tmp_path, tmp_path / "site") == [tmp_path / "site"]
    assert (tmp_path / "site/lacking.py").exists()
    monkeypatch.setattr(wheels, "PIP", ["false"])
    assert wheels.install(tmp_path, tmp_path / "site") == [tmp_path / "site"]


@slow
def test_a_machine_without_a_gpu_is_refused(tmp_path):
    result = check_gpu(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--device cuda cannot be used" in result.stderr


@slow
@pytest.mark.parametrize(("least_page", "blamed"), [(0, "decode alone"), (50, "into the pool")])
def test_the_logits_show_a_wrong_page(gpu, shape, tmp_path, monkeypatch, least_page, blamed):
    def write(metadata, chunks, tile_tokens, real=AttentionMetadata.write):
        def misled(chunk):
            (table,) = chunk.tables
            wrong = chunk.start >= 64 and table[0] >= least_page
            return chunk._replace(tables=[[table[1], table[1]]]) if wrong else chunk

        real(metadata, list(map(misled, chunks)), tile_tokens)

    monkeypatch.setattr(AttentionMetadata, "write", write)
    monkeypatch.setattr(CudaSUT, "_open_gpu", staticmethod(lambda device: gpu))
    monkeypatch.setattr(logits, "check", lambda kernels, config: {"nothing": 0})
    monkeypatch.setattr(logits, "PRECISIONS", {"fp8": logits.PRECISIONS["fp8"]})
    gpus.needs(gpu, "fp8")
    sizes = {"input_tokens": 66, "max_new_tokens": 2, "step_tokens": 8, "kv_memory": 0.001}
    logits.compare(CheckSettings("sut.backends:CudaSUT", shape, **sizes), findings := Findings(tmp_path))
    failures = [line for line in findings.lines if line.startswith("FAILED")]
    assert blamed in failures[0]
    assert not any("prefill alone" in line for line in failures)


@slow
def test_the_gpus_parts_run_on_a_tiny_shape(tmp_path, shape, gpu):
    gpus.needs(gpu, "fp8")
    result = check_gpu(
        *(tmp_path, "logits", "steps", "fp8-switches", "--device", "tests.gpus:InterpretedSUT"),
        *("--model", shape, "--samples", "3", "--input-tokens", "9", "--max-new-tokens", "3"),
        *("--step-tokens", "12", "--kv-memory", "0.001"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    errors, steps = (Findings(tmp_path / "out" / name).figures for name in ("logits", "steps"))
    assert 0 < errors["bfloat16, in a full step"] < errors["fp8 with switches, in a full step"]
    for variant in ("greedy", "late_scales", "transposed_values", "sampling"):
        assert steps[variant]["full step"]["ms"] > 0
    run = json.loads(archived(tmp_path, "fp8-switches/run/result.json"))
    assert (run["engine"], run["dtype"], run["output_tokens"]) == ("native", "fp8", 9)
    assert run["backend"]["switches"] == ["late_scales", "transposed_values"]


@slow
def test_server_gets_85_percent_of_offline_and_the_cpu_its_table(tmp_path, shape):
    """On the CPU's kernels: the interpreter is too slow for the samples that Server needs."""
    result = check_gpu(
        *(tmp_path, "bfloat16", "server", "cpu-scaling", "--device", "cpu", "--model", shape),
        *("--samples", "400", "--input-tokens", "9", "--max-new-tokens", "3", "--server-seconds", "0.2"),
        *("--cpu-model", shape),
    )
    offline, server = (
        json.loads(archived(tmp_path, f"{name}/run/result.json")) for name in ("bfloat16", "server")
    )
    assert (offline["samples"], server["scenario"]) == (200, "Server")
    assert server["options"]["target_qps"] == pytest.approx(0.85 * offline["samples_per_second"])
    assert result.returncode == {"valid": 0, "invalid": 1}[server["status"]]
    one_thread = json.loads(archived(tmp_path, "cpu-scaling/scaling.json"))["timings"]["prefill"]["1"]
    assert one_thread["operation_ms"]["attention"] > 0
    assert f"1 {one_thread['tokens_per_second']:,.1f} 100%" in " ".join(result.stdout.split())
