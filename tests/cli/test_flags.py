"""A flag's one declaration gives its help, its check and its key in a submission file."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import typer

import sut
from sut.cli import app, main
from sut.options import flags_of
from sut.submission.definition import Hardware
from sut.submission.inference.definition import Definition

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands

NEW_FLAG = """
    lanes: Annotated[int | None, _hardware("How many to use.", within=(1, 4), special=True)] = None
"""
USE_NEW_FLAG = """
import contextlib, io, json, pathlib
import sut, sut.cli, sut.backends
from sut.submission.inference.definition import Definition

def printed(*arguments):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text), contextlib.suppress(SystemExit):
        sut.cli.main(list(arguments))
    return text.getvalue()

commands = [["run"], ["check"], ["tune"], ["compliance", "TEST06"], ["generate"], ["bench"]]
print(json.dumps({
    "help": [printed(*command, "--help") for command in commands],
    "too many": [printed(*command, "--lanes", "5") for command in commands],
    "submitted": Definition.read(pathlib.Path("submission.yaml")).options("Offline").lanes,
    "special": sut.backends.base.SPECIAL_FLAGS,
}))
"""


def test_a_new_flag_is_one_line(tmp_path):
    shutil.copytree(ROOT / "sut", tmp_path / "sut")
    source = tmp_path / "sut/options/run.py"
    source.write_text(re.sub(r"class RunOptions:", lambda line: line[0] + NEW_FLAG, source.read_text()))
    (tmp_path / "submission.yaml").write_text(
        "{submitter: Example, division: open, benchmark: demo, hardware: {lanes: 3}}"
    )
    command, environment = [sys.executable, "-c", USE_NEW_FLAG], os.environ | {"COLUMNS": "200"}
    found = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    for text in found["help"]:
        assert re.search(r"─ Hardware ─[^╰]*--lanes .*How many to use\.", re.sub(r"\x1b\[[\d;]*m", "", text))
    assert found["too many"] == ["Error: --lanes must be at most 4, not 5.\n"] * 6
    assert found["submitted"] == 3
    assert "lanes" in found["special"]


def spellings(command):
    options = (each for each in COMMANDS[command].params if each.param_type_name == "option")
    return {name for each in options for name in (*each.opts, *each.secondary_opts)}


def flag_table(page, heading):
    """The flags in the first column of the first table of flags after this heading."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    table = section.split("| Flag | Meaning |\n")[1].split("\n\n")[0]
    return {name for row in table.splitlines() for name in re.findall(r"--\w[\w-]*", row.split(" | ")[0])}


def test_the_manual_has_a_row_for_every_flag_and_no_other():
    of_run = flag_table("running.md", "Flags") | flag_table("reference.md", "Flags")
    assert of_run == spellings("run")
    for command in ("generate", "bench"):
        own = flag_table("generating.md", f"sut {command}")
        assert spellings(command) - of_run <= own <= spellings(command)
    assert spellings("serve") - of_run <= flag_table("serving.md", "sut serve") <= spellings("serve")


def test_the_manual_names_every_key_of_a_submission_file():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/submitting.md").read_text()))
    assert {*Definition.model_fields, *Hardware.model_fields} <= named


@pytest.mark.parametrize("options_class", [sut.RunOptions, sut.GenerateOptions, sut.BenchOptions])
def test_every_declared_check_holds_in_python(options_class):
    for flag in flags_of(options_class):
        if flag.within:
            with pytest.raises(sut.InputError, match=f"{flag.spelling} must be at least"):
                options_class(**{flag.name: flag.within[0] - 1})
        if flag.choices:
            with pytest.raises(sut.InputError, match=f"{flag.spelling} must be one of {flag.choices[0]}, "):
                options_class(**{flag.name: "nothing"})


def test_values_take_their_one_form_and_keep_it():
    options = sut.GenerateOptions(dtype="BF16", round=6.0, prompts_file="a.txt", endpoint="http://127.0.0.1")
    assert (options.dtype, options.round, options.endpoint) == ("bfloat16", "v6.0", ["http://127.0.0.1"])
    assert options.prompts_file == Path.cwd() / "a.txt"
    assert pickle.loads(pickle.dumps(options)) == replace(options) == options


def test_only_loadgen_needs_two_new_tokens():
    assert sut.GenerateOptions(max_new_tokens=1).max_new_tokens == 1
    assert sut.BenchOptions(max_new_tokens=1).max_new_tokens == 1
    with pytest.raises(sut.InputError, match="at least 2"):
        sut.RunOptions(max_new_tokens=1)


def test_a_subclass_with_another_default_keeps_the_check():
    @dataclass
    class Mine(sut.RunOptions):
        dtype: str = "bf16"
        note: "NotImportedHere" = None  # noqa: F821

    assert Mine().dtype == "bfloat16"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_no_help_shows_a_value_after_a_switch(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    shown = capsys.readouterr().out
    assert "verbose" in shown
    assert "<bool>" not in shown
