"""A submission as its YAML file states it. docs/submitting.md describes each key."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, create_model

from qsl import InputError
from qsl.files import user_path
from sut.options import ROUNDS, SCENARIOS, Flag, RunOptions, flags_of
from sut.options.flag import Pairs
from sut.options.launch import SERVER_ENGINES, split_command
from sut.yaml_files import Section, read_yaml

FOLDER_NAME = r"^[A-Za-z0-9][\w.-]*$"


def any_case(*choices: str) -> BeforeValidator:
    spellings = {spelling.lower(): choice for choice in choices for spelling in (choice, choice.lstrip("v"))}

    def choose(value: Any) -> str:
        if (spelling := str(value).lower()) not in spellings:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return spellings[spelling]

    return BeforeValidator(choose)


Scenario = Annotated[str, any_case(*SCENARIOS)]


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


def _keys(section: str) -> Any:
    """A model with a key for each flag that is declared for this section of the file."""
    flags = (flag for flag in flags_of(RunOptions) if flag.submission == section)
    keys: dict[str, Any] = {flag.name: _key(flag) for flag in flags}
    return create_model(section, __base__=Section, **keys)


_TopKeys: Any = _keys("top")
_HardwareKeys: Any = _keys("hardware")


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


class Overrides(Section):
    """The keys that have other values in one scenario."""

    hardware: Hardware = Hardware()
    techniques: Techniques = Techniques()


class Bandwidth(Section):
    """What the rules want to know of a datacenter system's way to the network."""

    nics: str | None = None
    data_path: str | None = None
    evidence: str | None = None


Suite = Annotated[str, any_case("inference", "endpoints")]


class _AnySuite(Section, extra="ignore"):
    suite: Suite = "inference"


def suite_of(path: Path) -> str:
    """It decides which keys the rest of the file may have."""
    return read_yaml(path, _AnySuite, "submission").suite


class Definition(_TopKeys):
    suite: Suite = "inference"
    submitter: str = Field(pattern=FOLDER_NAME)
    division: Annotated[Literal["open", "closed"], any_case("open", "closed")]
    round: Annotated[str, any_case(*ROUNDS)] = ROUNDS[-1]
    benchmark: str
    scenarios: list[Scenario] = []
    hardware: Hardware = Hardware()
    model_name: str | None = Field(default=None, pattern=FOLDER_NAME)
    accuracy_dataset: Path | None = None
    test07_dataset: Path | None = None
    target_qps: dict[Scenario, PositiveFloat] = {}
    techniques: Techniques = Techniques()
    per_scenario: dict[Scenario, Overrides] = {}
    bandwidth: Bandwidth = Bandwidth()
    system_id: str | None = Field(default=None, pattern=FOLDER_NAME)
    system: dict[str, Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]] = {}
    scorer: Path | None = None
    scorer_python: Path | None = None

    @classmethod
    def read(cls, path: Path) -> Definition:
        """Paths inside the file are relative to it."""
        definition, folder = read_yaml(path, cls, "submission"), path.absolute().parent
        hardware = [definition.hardware, *(each.hardware for each in definition.per_scenario.values())]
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
            if keys.draft not in (None, "", "ngram") and (folder / keys.draft).exists():
                keys.draft = str(folder / keys.draft)
            for name in ("launch", "engine_args"):
                if text := getattr(keys, name):
                    setattr(keys, name, _with_files_found(text, f"{path}: {name}", folder))
        return definition

    def for_scenario(self, scenario: str) -> Definition:
        """With this scenario's own `hardware` and `techniques` laid over the file's, key by key."""
        sections = {
            name: getattr(self, name).model_copy(update=own.model_dump(exclude_unset=True))
            for name, own in self.per_scenario.get(scenario, Overrides())
        }
        sections["hardware"].sut_option = self.hardware.sut_option | sections["hardware"].sut_option
        return self.model_copy(update=sections | {"per_scenario": {}})

    def options(self, scenario: str, accuracy: bool = False) -> RunOptions:
        flags = self.model_dump(include=set(_TopKeys.model_fields))
        flags |= self.for_scenario(scenario).hardware.model_dump()
        if accuracy and self.accuracy_dataset:
            flags["dataset"] = self.accuracy_dataset
        return RunOptions(
            benchmark=self.benchmark,
            scenario=scenario,
            accuracy=accuracy,
            round=self.round,
            target_qps=None if accuracy else self.target_qps.get(scenario),
            **flags,
        )
