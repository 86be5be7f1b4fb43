import shutil
import sys
from pathlib import Path

import pytest

from sut.cli import main

MADE_IN = "/tmp/released"

pytest.register_assert_rewrite("tests.released.comparing")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the stored files as the working folder, as if they had been made there."""
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(MADE_IN.encode(), bytes(folder)))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --device adds the working folder to it
    return folder


@pytest.fixture
def command(capfd):
    """Runs `sut`, and gives its exit code, stdout and stderr."""

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capfd.readouterr()

    return call
