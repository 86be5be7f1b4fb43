"""Every name, parameter, field and flag that 82d8c5a offered."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest

import sut
from sut.model_files import ModelFiles
from tests.released import interface
from tests.released.comparing import INTERFACE

OBJECTS = INTERFACE["objects"]
ALL_NAMES = [
    *OBJECTS,
    *(name for released in OBJECTS.values() for name in released.get("also", [])),
    *INTERFACE["imported_by_scripts"],
]


@pytest.mark.parametrize("package", INTERFACE["exports"])
def test_a_package_exports_what_it_did(package):
    assert set(INTERFACE["exports"][package]) <= set(importlib.import_module(package).__all__)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_function_or_class_can_be_used_as_before(name):
    assert list(interface.broken_uses(OBJECTS[name], interface.imported(name))) == []


@pytest.mark.parametrize("name", [name for name in OBJECTS if "also" in OBJECTS[name]])
def test_every_module_that_had_a_name_gives_the_same_object(name):
    for other in OBJECTS[name]["also"]:
        assert interface.imported(other) is interface.imported(name), other


@pytest.mark.parametrize("name", sorted({*INTERFACE["named_in_docs"], *INTERFACE["imported_by_scripts"]}))
def test_what_the_manual_and_the_scripts_named_imports(name):
    assert interface.imported(name) is not None


@pytest.mark.slow
@pytest.mark.parametrize("module", sorted({name.rpartition(".")[0] for name in ALL_NAMES}))
def test_a_module_can_be_a_programs_first_import(module):
    """Imports that came before can hide a cycle, or an alias that is set up too late."""
    names = [name for name in ALL_NAMES if name.rpartition(".")[0] == module and name != "sut.host"]
    program = "\n".join([f"import {module}", *names])
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_a_subclass_of_sut_inherits_the_same_settings(stored):
    setup = sut.Setup(sut.RunOptions(), ModelFiles("model"), sut.StopRules(4), np.array([3]))
    own = type("Own", (sut.SUT,), {})(setup)
    assert own.setup is setup
    assert (own.needs_weights, own.sorts_by_length, own.batch_size) == (False, True, 16)
    assert (own.decodings, own.flags, own.accelerator) == (("greedy",), (), None)
    assert (own.engine, own.dtype) == ("custom", "unknown")


def test_model_files_keep_the_attributes_of_an_instance(stored):
    files = ModelFiles("model")
    assert (files.name, files.folder.absolute()) == (str(stored / "model"), stored / "model")
    assert (files.is_local, files.trust_remote_code) == (True, False)
    assert (files.vocab_size, files.context, files.eos) == (211, 512, {2, 7, 11})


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
