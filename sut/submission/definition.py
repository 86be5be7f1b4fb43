"""The keys that a submission's YAML file has in either suite. docs/submitting.md describes each."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, create_model
from typing_extensions import Self

from qsl import InputError
from qsl.files import user_path
from sut.backends.base import SUT
from sut.options import Flag, RunOptions, flags_of
from sut.options.flag import Pairs
from sut.options.launch import SERVER_ENGINES, split_command
from sut.options.run import BUILT_IN_DRAFTS
from sut.submission.questions import NOT_STATED
from sut.yaml_files import Section, read_yaml

FOLDER_NAME = r"^[A-Za-z0-9][\w.-]*$"
MODEL_KEYS = ("model", "revision", "trust_remote_code")


def any_case(*choices: str) -> BeforeValidator:
    spellings = {choice.lower(): choice for choice in choices}

    def choose(value: Any) -> str:
        if (spelling := str(value).lower()) not in spellings:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return spellings[spelling]

    return BeforeValidator(choose)


def _key(flag: Flag) -> tuple[Any, Any]:
    """Its type and its default."""
    if flag.type == Pairs:
        return Annotated[dict[str, str], BeforeValidator(partial(_flat_pairs, flag))], {}
    if flag.or_auto:  # the system's description states the number
        return int | None, None
    return (str | list[str], []) if flag.type == Sequence[str] else (flag.type, flag.default)


def _flat_pairs(flag: Flag, given: Any) -> dict[str, str]:
    values = given.values() if isinstance(given, dict) else given if isinstance(given, list) else ()
    if any(isinstance(value, dict | list) for value in values):
        raise ValueError("it takes `KEY: VALUE` lines, and each value is one text. Put a list in quotes")
    return flag.checked(given)


def flag_keys(is_key: Callable[[Flag], bool]) -> Any:
    """A model with a key for each such flag of `sut run`."""
    keys: dict[str, Any] = {flag.name: _key(flag) for flag in flags_of(RunOptions) if is_key(flag)}
    return create_model("Flags", __base__=Section, **keys)


_SharedKeys: Any = flag_keys(lambda flag: flag.name in (*MODEL_KEYS, "dataset", "min_duration"))
_HardwareKeys: Any = flag_keys(lambda flag: flag.submission == "hardware")


class Hardware(_HardwareKeys):
    """The flags of `sut run` with the same names."""

    @property
    def is_served(self) -> bool:
        return bool(self.endpoint or self.launch) or self.chosen_engine in SERVER_ENGINES

    @property
    def chosen_engine(self) -> str:
        """As the flag spells it."""
        return next(flag for flag in flags_of(RunOptions) if flag.name == "engine").checked(self.engine)


def _with_files_found(command: str, subject: str, folder: Path) -> str:
    """A word that looks like a path, and is one from the YAML file's folder, means that file."""

    def found(word: str) -> str:
        is_file = ("/" in word or "." in word.strip(".")) and os.path.exists(folder / word)  # noqa: PTH110
        return str(folder / word) if is_file else word

    return shlex.join(map(found, split_command(command, subject)))


def unless_denied(text: str | None) -> str | None:
    return "" if text and text.lower() in ("no", "none", "false") else text


Declared = Annotated[str | None, AfterValidator(unless_denied)]  # empty if denied, None if not stated


class Techniques(Section):
    """What cannot be seen from outside a backend, and so is declared."""

    pruned: bool = False
    speculation: Declared = None  # the draft model
    retraining: Declared = None
    quantisation: Declared = None  # how the weights were made, if not at load
    weight_dtype: str | None = None  # of a server or a SUT that does not report it

    def precision(self, run_dtype: str | None) -> str:
        """What the submitter states never hides what the run records."""
        stated = None if self.weight_dtype == NOT_STATED else self.weight_dtype
        reported = None if run_dtype == SUT.dtype else run_dtype
        if stated and reported and stated.lower() != reported.lower():
            return f"{stated} (the run records {reported})"
        return stated or reported or NOT_STATED


Suite = Annotated[str, any_case("inference", "endpoints")]


class BaseDefinition(_SharedKeys):
    suite: Suite = "inference"
    submitter: str = Field(pattern=FOLDER_NAME)
    benchmark: str
    hardware: Hardware = Hardware()
    techniques: Techniques = Techniques()
    system_id: str | None = Field(default=None, pattern=FOLDER_NAME)
    system: dict[str, Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]] = {}

    def all_hardware(self) -> list[Hardware]:
        return [self.hardware]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Paths inside the file are relative to it."""
        definition, folder = read_yaml(path, cls, "submission"), path.absolute().parent
        hardware = definition.all_hardware()
        sections: list[Section] = [definition, *hardware]
        for section in sections:
            for name, value in section:
                if isinstance(value, Path):
                    setattr(section, name, found := folder / user_path(value))
                    if not (found.exists() if name == "livecodebench" else found.is_file()):
                        raise InputError(f"{path}: {name} is {found}, which is no file.")
        if definition.model and (folder / definition.model).exists():
            definition.model = str(folder / definition.model)
        for keys in hardware:
            if keys.draft not in (None, "", *BUILT_IN_DRAFTS) and (folder / keys.draft).exists():
                keys.draft = str(folder / keys.draft)
            for name in ("launch", "engine_args"):
                if text := getattr(keys, name):
                    setattr(keys, name, _with_files_found(text, f"{path}: {name}", folder))
        return definition
