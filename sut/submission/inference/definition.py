"""An Inference submission as its YAML file states it. docs/submitting.md describes each key."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat
from typing_extensions import Self

from sut.options import SCENARIOS, RunOptions
from sut.options.run import round_name
from sut.submission.definition import FOLDER_NAME, BaseDefinition, Hardware, Techniques, any_case, flag_keys
from sut.workloads.rounds import bundled_rounds
from sut.yaml_files import Section

Scenario = Annotated[str, any_case(*SCENARIOS)]
_TopKeys: Any = flag_keys(lambda flag: flag.submission == "top")


class Overrides(Section):
    """The keys that have other values in one scenario."""

    hardware: Hardware = Hardware()
    techniques: Techniques = Techniques()


class Bandwidth(Section):
    """What the rules want to know of a datacenter system's way to the network."""

    nics: str | None = None
    data_path: str | None = None
    evidence: str | None = None


class Definition(BaseDefinition, _TopKeys):
    division: Annotated[str, any_case("open", "closed")]
    round: str = Field(default_factory=lambda: list(bundled_rounds())[-1])
    scenarios: list[Scenario] = []
    model_name: str | None = Field(default=None, pattern=FOLDER_NAME)
    accuracy_dataset: Path | None = None
    test07_dataset: Path | None = None
    target_qps: dict[Scenario, PositiveFloat] = {}
    per_scenario: dict[Scenario, Overrides] = {}
    bandwidth: Bandwidth = Bandwidth()
    scorer: Path | None = None
    scorer_python: Path | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        definition = super().read(path)
        definition.round = round_name(definition.round, path.absolute().parent)
        return definition

    def all_hardware(self) -> list[Hardware]:
        return [self.hardware, *(each.hardware for each in self.per_scenario.values())]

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
