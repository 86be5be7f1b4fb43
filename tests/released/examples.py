"""The examples of today's manual, and those of the released one in manual.md."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("manual.md")
_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [textwrap.dedent(text) for _, language, text in _BLOCK.findall(page) if language in languages]


def programs(page):
    return blocks(page, "python")


def definitions(page):
    return blocks(page, "yaml")


def command_lines(page):
    """Within a sentence, `sut run` and `sut run --endpoint` only name a command or a flag."""
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", "").splitlines()
    typed = [line for line in (line.removeprefix("$ ") for line in lines) if line.startswith("sut ")]
    quoted = [span for span in re.findall(r"`(sut [a-z]+\s[^`]+)`", page) if span.split()[-1][:2] != "--"]
    return [shlex.join(shlex.split(line, comments=True)) for line in typed + quoted]


def each(find, marks=lambda example: ()):
    """A test's parameters. An example that has not changed since the release comes once."""
    found = {}
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), RELEASED):
        for number, example in enumerate(find(path.read_text(encoding="utf-8")), 1):
            found.setdefault(example, f"{path.stem}-{number}")
    assert found
    return [pytest.param(example, id=name, marks=marks(example)) for example, name in found.items()]
