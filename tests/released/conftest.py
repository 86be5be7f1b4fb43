import html
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from sut.cli import main

MADE_IN = "/tmp/released"

pytest.register_assert_rewrite("tests.released.comparing")


def _relocate(folder, root):
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(MADE_IN.encode(), bytes(root)))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the stored files as the working folder, as if they had been made there."""
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    _relocate(folder, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --device adds the working folder to it
    return folder


@pytest.fixture
def unpacked(stored):
    """The results of d2612e9, in the working folder."""
    with tarfile.open((folder := stored / "d2612e9") / "results.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    _relocate(folder, stored)
    return folder


@pytest.fixture
def command(capfd):
    """Runs `sut`, and gives its exit code, stdout and stderr."""

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def report(command):
    """The text of the page that `sut report` writes."""

    def write(*folders):
        assert command("report", *folders, "--out", "page.html")[0] == 0
        page = Path("page.html").read_text(encoding="utf-8")
        return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())

    return write
