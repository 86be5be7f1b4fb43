"""A copy of the project whose kernels are built for the sanitizers, and Python run in it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

from tests import cache

ROOT, KERNELS = Path(__file__).parents[2], Path("sut/engine/kernels/cpu")
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing"]
KERNEL_TEST_FILES = [
    "tests/engine/test_kernels.py",
    "tests/engine/test_matmul_kernels.py",
    "tests/engine/test_attention_kernels.py",
    "tests/engine/test_expert_kernels.py",
    "tests/engine/test_delta_net.py",
]
KERNEL_TESTS = ["-m", "pytest", "--quiet", "--capture=sys", *KERNEL_TEST_FILES]


def compile_to(folder, command, source):
    """`source` is a path from the checkout's root, or an absolute one within it."""
    source = (ROOT / source).relative_to(ROOT)
    arguments = ["-c", source, "-o", folder / source.with_suffix(".o").name]
    subprocess.run([*command, *arguments], cwd=ROOT, env=cache.with_ccache(), check=True)


def build(copy, sources):
    """`sources` has each file's own flags. Returns what runs Python there and gives its output."""
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "build", "results"))
    includes = [f"-I{folder}" for folder in (KERNELS, pybind11.get_include(), sysconfig.get_path("include"))]
    for source, flags in sources.items():
        compile_to(copy, ["g++", *FLAGS, *includes, "-fPIC", "-Wno-psabi", *flags], source)
    library = copy / KERNELS / "_native.so"
    subprocess.run(["g++", "-shared", *copy.glob("*.o"), "-o", library], check=True)
    assert b"__asan_report" in library.read_bytes()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    sanitizer = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(copy)}

    def python(*arguments, **settings):
        environment = os.environ | sanitizer | settings
        done = subprocess.run(
            [sys.executable, *arguments], cwd=copy, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    return python
