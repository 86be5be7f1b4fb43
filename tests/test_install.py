"""Building the package, with and without a compiler."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pip(command, *arguments, environment=None):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", command, *offline, *arguments], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "engine"), [({}, "native"), ({"CC": "no-cc", "CXX": "no-c++"}, "transformers")]
)
def test_a_wheel_of_the_sdist_runs_outside_the_checkout(tiny_llama, tiny_dataset, tmp_path, compiler, engine):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "results")
    )
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    pip("wheel", "--wheel-dir", tmp_path, *(source / "dist").iterdir(), environment=os.environ | compiler)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    data = [*ROOT.glob("user_confs/[!_]*/*"), *ROOT.glob("sut/pages/templates/*")]
    assert {str(path.relative_to(ROOT)) for path in data} <= names
    assert any(name.endswith("/LICENSE") for name in names)
    pip("install", "--target", site, wheel)

    # -S leaves out the hook through which an editable install would supply the checkout's own kernels.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    command = [
        sys.executable,
        "-S",
        site / "bin/sut",
        "run",
        "--model",
        tiny_llama,
        "--dataset",
        tiny_dataset,
    ]
    printed = subprocess.check_output(
        [*command, "--samples", "3", "--dtype", "int8", "--json"], cwd=tmp_path, env=environment
    )
    result = json.loads(printed)
    assert (result["status"], result["engine"]) == ("trial", engine)
    assert any("C++17 compiler" in note for note in result["notes"]) == (engine == "transformers")
