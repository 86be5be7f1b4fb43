"""A submission as its YAML file states it. docs/submitting.md describes each key."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, create_model

from qsl import InputError
from qsl.files import user_path
from sut.options import ROUNDS, SCENARIOS, RunOptions, flags_of
from sut.yaml_files import Section, read_yaml

FOLDER_NAME = r"^[A-Za-z0-9][\w.-]*$"


def _any_case(*choices: str) -> BeforeValidator:
    spellings = {spelling.lower(): choice for choice in choices for spelling in (choice, choice.lstrip("v"))}

    def choose(value: Any) -> str:
        if (spelling := str(value).lower()) not in spellings:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return spellings[spelling]

    return BeforeValidator(choose)


Scenario = Annotated[str, _any_case(*SCENARIOS)]


def _keys(section: str) -> Any:
    """A model with a key for each flag that is declared for this section of the file."""
    keys: dict[str, Any] = {
        flag.name: (str | list[str], []) if flag.type == Sequence[str] else (flag.type, flag.default)
        for flag in flags_of(RunOptions)
        if flag.submission == section
    }
    return create_model(section, __base__=Section, **keys)


_TopKeys: Any = _keys("top")
_HardwareKeys: Any = _keys("hardware")


class Hardware(_HardwareKeys):
    """The flags of `sut run` with the same names."""


def _unless_denied(text: str | None) -> str | None:
    return None if text and text.lower() in ("no", "none", "false") else text


Declared = Annotated[str | None, AfterValidator(_unless_denied)]


class Techniques(Section):
    """What cannot be seen from outside a backend, and so is declared."""

    pruned: bool = False
    speculation: Declared = None  # the draft model
    retraining: Declared = None
    quantisation: Declared = None  # how the weights were made, if not at load


class Definition(_TopKeys):
    submitter: str = Field(pattern=FOLDER_NAME)
    division: Annotated[Literal["open", "closed"], _any_case("open", "closed")]
    round: Annotated[str, _any_case(*ROUNDS)] = ROUNDS[-1]
    benchmark: str
    scenarios: list[Scenario] = []
    hardware: Hardware = Hardware()
    model_name: str | None = Field(default=None, pattern=FOLDER_NAME)
    accuracy_dataset: Path | None = None
    test07_dataset: Path | None = None
    target_qps: dict[Scenario, PositiveFloat] = {}
    techniques: Techniques = Techniques()
    system_id: str | None = Field(default=None, pattern=FOLDER_NAME)
    system: dict[str, str] = {}
    scorer: Path | None = None
    scorer_python: Path | None = None

    @classmethod
    def read(cls, path: Path) -> Definition:
        """Paths inside the file are relative to it."""
        definition, folder = read_yaml(path, cls, "submission"), path.absolute().parent
        for section in (definition, definition.hardware):
            for name, value in section:
                if isinstance(value, Path):
                    setattr(section, name, found := folder / user_path(value))
                    if not found.is_file():
                        raise InputError(f"{path}: {name} is {found}, which is no file.")
        if definition.model and (folder / definition.model).exists():
            definition.model = str(folder / definition.model)
        return definition

    def options(self, scenario: str, accuracy: bool = False) -> RunOptions:
        flags = self.model_dump(include=set(_TopKeys.model_fields)) | self.hardware.model_dump()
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
