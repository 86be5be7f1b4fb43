import json
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import packages

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# Every run imports optimum-habana again, so its bytecode is kept. Spinning threads crawl on a busy machine.
QUICK = {"PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    """An interpreter with optimum-habana and transformers 4.55, and this one's torch and other libraries."""
    folder = tmp_path_factory.mktemp("gaudi-environment")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    requirements = re.findall(r"^\w.*", (HERE / "requirements.txt").read_text(), re.MULTILINE)
    for entry in packages.install(*requirements).iterdir():
        (site / entry.name).symlink_to(entry)
    # transformers imports these two if it finds them, and they need a newer huggingface-hub.
    left_out = {"datasets", "kernels"} | {entry.name.split("-")[0] for entry in site.iterdir()}
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.split("-")[0] not in left_out and entry.suffix != ".pth":
            (site / entry.name).symlink_to(entry)
    (site / "checkout.pth").write_text(str(ROOT))
    # optimum-habana looks for the bridge's version in `pip list`.
    (folder / "bin" / "pip").write_text("#!/bin/sh\necho habana-torch-plugin 1.24.0\n")
    (folder / "bin" / "pip").chmod(0o755)
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def old_models(old_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaudi-models")
    subprocess.run([old_python, HERE / "make_models.py", folder], env=os.environ | QUICK, check=True)
    return folder


@pytest.fixture(scope="session")
def stock_answers(old_models):
    return json.loads((old_models / "answers.json").read_text())


class Gaudi:
    """Runs commands in that environment, with the stand-ins for Intel's software."""

    def __init__(self, python, folder, inputs):
        self.python, self.folder, self.out, self.inputs = python, folder, folder / "out", inputs

    def run(self, *arguments, **environment):
        (self.folder / "calls.jsonl").write_text("")
        stand_in = {"PYTHONPATH": str(HERE / "stand_in"), "STAND_IN_FOLDER": str(self.folder)}
        return subprocess.run(
            [self.python, *map(str, arguments)],
            env=os.environ | QUICK | stand_in | environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
        )

    def sut(self, command, exit_code=0, **environment):
        flags = ["--device", "hpu", "--threads", 1, "--out", self.out, "--overwrite", "--json"]
        ran = self.run("-m", "sut", *command.split(), *self.inputs, *flags, **environment)
        assert ran.returncode == exit_code, ran.stdout
        return json.loads(ran.stdout)

    def records(self, call=None):
        records = map(json.loads, (self.folder / "calls.jsonl").read_text().splitlines())
        return [record for record in records if call in (None, record["call"])]

    def calls(self, rank=0):
        """In order, with each stretch of compiling as one."""
        names = [record["call"] for record in self.records() if record["rank"] == rank]
        return [now for last, now in zip([None, *names], names, strict=False) if not last == now == "compile"]


@pytest.fixture
def gaudi(old_python, old_models, tmp_path, tiny_dataset):
    return Gaudi(old_python, tmp_path, ["--model", old_models / "llama3", "--dataset", tiny_dataset])
