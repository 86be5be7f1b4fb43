"""Every name, command and flag that was released."""

import importlib
import json

import pytest

from tests.released import interface
from tests.released.comparing import INTERFACE


@pytest.mark.parametrize(("package", "names"), INTERFACE["names"].items())
def test_a_package_exports_what_the_manual_showed(package, names):
    assert set(names) <= set(importlib.import_module(package).__all__)


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_command_takes_what_it_did(name):
    current = interface.describe_command(name)
    assert list(interface.broken_command_lines(INTERFACE["commands"][name], current)) == []


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help_has_both_spellings(command, flag):
    code, printed, _ = command("explain", flag)
    assert code == 0
    assert "Usage" in printed


def test_flags_take_underscores_and_values_any_case(command, stored):
    flags = ["--model_path=model", "--dataset_path=prepared.pkl", "--total_sample_count=5"]
    code, printed, _ = command(
        "check", *flags, "--scenario=singlestream", "--device=words_sut:FirstWords", "--json"
    )
    found = json.loads(printed)
    assert (code, found["rows"], found["scenario"]) == (0, 5, "SingleStream")
