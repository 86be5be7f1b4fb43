"""The Arm kernels without the hardware: cross-compiled, and run by QEMU as several processors."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

from tests.engine.sanitized import FLAGS, KERNEL_TEST_FILES, KERNELS, ROOT, compile_to

SYSTEM = Path(sys.prefix, "arm64")
LIBRARIES = SYSTEM / "usr/lib/aarch64-linux-gnu"
COMPILER = ["aarch64-linux-gnu-g++", *FLAGS, "-fPIC", "-fno-math-errno"]
PROCESSORS = {
    "cortex-a72": ["neon", "portable"],
    "neoverse-n1": ["neon-dot", "neon", "portable"],
    "max,sve=off,sme=off": ["neon-i8mm", "neon-dot", "neon", "portable"],
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("arm"),
    pytest.mark.skipif(not SYSTEM.exists(), reason="needs what `make test-all` installs on x86 Debian"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Every source file, as setup.py takes them. Only Arm's own are worth the time to optimise."""
    folder = tmp_path_factory.mktemp("arm")
    includes = [
        f"-I{pybind11.get_include()}",
        f"-I{next(SYSTEM.glob('usr/include/python3*'))}",
        f"-idirafter{SYSTEM}/usr/include",
    ]
    for source in (ROOT / KERNELS).rglob("*.cpp"):
        level = "-O3" if source.parent.name == "arm" else "-O0"
        compile_to(folder, [*COMPILER, *includes, level], source)
    subprocess.run([*COMPILER, "-shared", *folder.glob("*.o"), "-o", folder / "_native.so"], check=True)
    return folder


def python_on(processor, built):
    settings = ["-E", f"PYTHONPATH={built}", "-E", f"LD_LIBRARY_PATH={LIBRARIES}/blas:{LIBRARIES}/lapack"]
    return ["qemu-aarch64", "-cpu", processor, "-L", str(SYSTEM), *settings, f"{SYSTEM}/usr/bin/python3"]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_processor_gets_the_kernels_that_it_can_run(built, processor):
    command = [*python_on(processor, built), "-c", "import _native; print(*_native.supported_isas())"]
    assert subprocess.check_output(command, text=True).split() == PROCESSORS[processor]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_processors_best_kernels_pass_their_tests(built, processor):
    """With SUT_TEST_ARM=all they all run, which takes several minutes for each processor."""
    guest = shlex.join([*python_on(processor, built), "tests/engine/emulated/guest.py"])
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "tests.engine.emulated.plugin"]
    environment = os.environ | {"SUT_TEST_GUEST": guest}
    subprocess.run([*command, *KERNEL_TEST_FILES], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("flag", ["-march=armv8.2-a+crypto", "-mcpu=neoverse-v1"])
def test_the_kernels_compile_for_a_named_processor(flag, tmp_path):
    compile_to(tmp_path, [*COMPILER, flag], KERNELS / "isa/arm/neon_i8mm.cpp")
