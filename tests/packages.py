"""Libraries and programs that only some slow tests need. Each is installed once, into the cache."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests import cache

_PIP = ["-m", "pip", "install", "--quiet", "--no-compile"]


def install(*requirements):
    """Their folder. It lacks the libraries that they ask for, which would replace this environment's."""

    def make(folder):
        subprocess.run([sys.executable, *_PIP, "--no-deps", "--target", folder, *requirements], check=True)

    return cache.folder_of(make, "pip", requirements)


def install_with_dependencies(requirement):
    """Its folder. pip sees this environment's libraries, so it fetches only the rest, and no second torch."""

    def make(folder):
        venv.create(folder, symlinks=True)
        (ours := next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(
            sysconfig.get_path("purelib")
        )
        subprocess.run([folder / "bin/python", *_PIP, requirement], check=True)
        ours.unlink()

    return next(cache.folder_of(make, "venv", requirement).glob("lib/*/site-packages"))


def conda_program(name, package):
    """The program on PATH, or else conda-forge's."""
    if found := shutil.which(name):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"neither {name} nor micromamba, which would install it, is on PATH")

    def make(folder):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package], check=True
        )

    return cache.folder_of(make, "conda", package) / "bin" / name
