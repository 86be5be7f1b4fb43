"""What only large machines need, as far as a small one can show it."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from sut.engine.kernels.cpu import CpuKernels
from sut.system import host
from tests.engine.operations import random_matrix

HERE = Path(__file__).parent
NUMA_MAPS = Path("/proc/self/numa_maps")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("setarch"), reason="needs Linux")
def test_the_pool_keeps_its_promises_under_the_thread_sanitizer(tmp_path):
    flags = [
        "-std=c++17",
        "-O1",
        "-pthread",
        "-fsanitize=thread",
        f"-I{HERE.parents[1]}/sut/engine/kernels/cpu",
    ]
    subprocess.run(["g++", *flags, HERE / "pool_stress.cpp", "-o", tmp_path / "stress"], check=True)
    # The sanitizer cannot start where addresses are randomised as widely as recent kernels do it.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    allowed = subprocess.run([*fixed, "true"]).returncode == 0
    subprocess.run([*fixed * allowed, tmp_path / "stress"], check=True, timeout=300)


def test_threads_that_span_numa_nodes_interleave_their_weights(monkeypatch):
    if " default" not in host.read(NUMA_MAPS) or "Seccomp:\t0" not in host.read(Path("/proc/self/status")):
        pytest.skip("needs a system that lets a process place its memory")
    node = min(host.numa_nodes())
    for nodes in ([], [node]):
        monkeypatch.setattr(host, "nodes_spanned", lambda _, nodes=nodes: nodes)
        kernels = CpuKernels("int8", 2)
        kernels.pack(random_matrix(64, 64))
        assert (f" interleave:{node} " in NUMA_MAPS.read_text()) == bool(nodes)
