"""Builds the CPU kernels. Without a compiler the install still succeeds, and runs use transformers."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_py import build_py

KERNELS = Path("sut/engine/kernels/cpu")
QUIET = ["-Wno-uninitialized"]  # GCC 12 prints thousands of these about its own AVX-512 headers


class BuildWithOwnRecipe(build_py):
    """A submission must hold source that installs, so a wheel carries the files that built it."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            folder = Path(self.build_lib, "sut/submission/build-files")
            self.mkpath(str(folder))
            for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "LICENSE"):
                self.copy_file(name, str(folder / name))


ParallelCompile().install()
setup(
    cmdclass={"build_py": BuildWithOwnRecipe},
    ext_modules=[
        Pybind11Extension(
            "sut.engine.kernels.cpu._native",
            sources=sorted(map(str, KERNELS.rglob("*.cpp"))),
            depends=sorted(str(path) for pattern in ("*.h", "*.inl") for path in KERNELS.rglob(pattern)),
            cxx_std=17,
            # Fusing multiplies and adds at the compiler's whim would make a row's result depend on its tile.
            extra_compile_args=[
                "-O3",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-strict-aliasing",
                *QUIET,
            ],
            optional=True,
        )
    ],
)
