"""Building the package, with and without a compiler."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import cache
from tests.submission.made_up import write_dataset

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
    environment = cache.with_ccache() | compiler
    pip("wheel", "--wheel-dir", tmp_path, *(source / "dist").iterdir(), environment=environment)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    data = [
        *ROOT.glob("user_confs/[!_]*/*"),
        *ROOT.glob("sut/report/templates/*"),
        ROOT / "sut/serving/families.yaml",
        *ROOT.glob("*/*.pyi"),
    ]
    assert {str(path.relative_to(ROOT)) for path in data} <= names
    assert any(name.endswith("/LICENSE") for name in names)
    pip("install", "--target", site, wheel)

    flags = ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", "3"]
    result = run_from(site, "run", *flags, cwd=tmp_path)
    assert (result["status"], result["engine"]) == ("trial", engine)
    assert any("C++17 compiler" in note for note in result["notes"]) == (engine == "transformers")


def run_from(site, *arguments, cwd, own=()):
    """-S leaves out the hook through which an editable install would supply the checkout's code."""
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [site, *own, *libraries]))}
    command = [sys.executable, "-S", site / "bin/sut", *arguments, "--json"]
    return json.loads(subprocess.check_output(command, cwd=cwd, env=environment))


@pytest.mark.slow
def test_the_source_in_a_submission_installs_and_holds_the_users_sut(tiny_llama, tmp_path):
    no_compiler = os.environ | {"CC": "no-cc", "CXX": "no-c++"}  # the test above compiles the kernels
    source, work = tmp_path / "source", tmp_path / "work"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "results")
    )
    pip("install", "--target", tmp_path / "first", source, environment=no_compiler)
    (work / "vendor").mkdir(parents=True)
    (work / "vendor/__init__.py").touch()
    (work / "vendor/tokens.py").write_text(
        "import importlib.util, pathlib, sys\n"
        "path = pathlib.Path(__file__).with_name('by-path.py')\n"
        "spec = importlib.util.spec_from_file_location('table', path)\n"
        "spec.loader.exec_module(sys.modules.setdefault('table', importlib.util.module_from_spec(spec)))\n"
        "from table import ANSWER\n"
    )
    (work / "vendor/by-path.py").write_text("ANSWER = [20, 21, 2]")
    (work / "vendor/card.py").write_text(
        "import sut\n"
        "class Card(sut.SUT):\n"
        "    def generate(self, batch):\n"
        "        from vendor.tokens import ANSWER\n"
        "        for request in batch:\n"
        "            request.extend(ANSWER)\n"
    )
    dataset, device = write_dataset(tmp_path / "rows.json", 4), "vendor.card:Card"
    definition = {"submitter": "Example", "division": "open", "benchmark": "llama3.1-8b", "min_duration": 0}
    definition |= {"scenarios": ["Offline"], "model": str(tiny_llama), "dataset": str(dataset)}
    (work / "submission.yaml").write_text(json.dumps(definition | {"hardware": {"device": device}}))
    outcome = run_from(tmp_path / "first", "submit", "submission.yaml", "--rehearsal", cwd=work)
    shutil.rmtree(work / "vendor")

    folder = Path(outcome["results"][0]["folder"])
    install, own, performance, _ = (folder / "README.md").read_text().split("```")[1].splitlines()[1:]
    code = (folder / install.removeprefix("pip install ")).resolve()
    assert code.parent == work / "rehearsal/open/Example/src/llama3.1-8b"
    assert own.endswith(f'{code.name}/own_sut"')
    for path in ROOT.glob("sut/engine/kernels/cpu/**/*"):
        if path.suffix in (".cpp", ".h", ".inl"):
            assert (code / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    pip("install", "--target", tmp_path / "second", code, environment=no_compiler)
    result = run_from(tmp_path / "second", *shlex.split(performance)[1:], cwd=folder, own=[code / "own_sut"])
    assert (result["status"], result["device"], result["output_tokens"]) == (
        "valid",
        device,
        3 * result["samples"],
    )
