"""The AMX kernels without the hardware: on a stand-in for its tiles, and compiled with real intrinsics."""

import platform
import subprocess
import sys

import pytest

from tests.engine.sanitized import FLAGS, KERNEL_TESTS, KERNELS, ROOT, build, compile_to

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("amx"),
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86 Linux"),
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in a copy of the project whose tiles are the stand-in's, under the address sanitizer."""
    every_feature = "-D__builtin_cpu_supports(name)=1"  # so that sparse weights are tested too
    plain = [*(ROOT / KERNELS).glob("*.cpp"), KERNELS / "isa/portable.cpp"]
    sources = {source: [every_feature, "-Og"] for source in plain}
    sources["tests/engine/amx_stand_in.cpp"] = [every_feature, "-O1", "-fsanitize=address"]
    return build(tmp_path_factory.mktemp("amx") / "source", sources)


def test_the_kernels_pass_their_tests_on_the_stand_in(python):
    summary = python(*KERNEL_TESTS, "-k", "amx and not trellis").splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", "amx"),
        ("refusal", "does not let this process use it"),
        ("product", "products differ"),
        ("grouped product", "products differ"),
    ],
)
def test_a_fault_at_load_gives_the_next_kernels_and_a_note(python, fault, expected):
    script = """
from sut.engine.devices.cpu import Cpu
from sut.progress import Watcher
watcher = Watcher()
watcher.notice = print
print(Cpu().kernels(None, "int8", "int8", False, True, watcher).isa)
"""
    lines = python("-c", script, AMX_FAULT=fault).splitlines()
    assert expected in lines[0] and lines[-1] == ("amx" if fault == "none" else "portable")


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_real_intrinsics_compile(compiler):
    command = [compiler, *FLAGS, "-O1", "-S", "-o", "-", ROOT / KERNELS / "isa/x86/amx.cpp"]
    assembly = subprocess.check_output(command, text=True)
    for instruction in ("ldtilecfg", "tileloadd", "tdpbusd", "tdpbsud", "tdpbf16ps", "tilestored"):
        assert instruction in assembly


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_avx2s_assembly_holds_where_the_compiler_may_use_avx512s_registers(compiler, tmp_path):
    compile_to(tmp_path, [compiler, *FLAGS, "-O2", "-march=x86-64-v4"], KERNELS / "isa/x86/avx2.cpp")
