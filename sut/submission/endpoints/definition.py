"""An Endpoints submission as its YAML file states it. docs/endpoints.md describes each key."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sut.options.serve import ServeOptions
from sut.submission.definition import MODEL_KEYS, BaseDefinition, any_case
from sut.yaml_files import Section


def _typed(value: Any, verbatim: bool = False) -> Any:
    """The file's values are text until a schema says more, and these go into files that have none here.

    `verbatim` leaves as text what a number would spell otherwise, such as the version 1.10.
    """
    if isinstance(value, dict):
        return {key: _typed(each, verbatim) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, verbatim) for each in value]
    with suppress(ValueError, AttributeError):
        plain = json.loads(text := value.lower())
        if isinstance(plain, int | float) and (json.dumps(plain) == text or not verbatim):
            return plain
    return value


Free = Annotated[dict[str, Any], BeforeValidator(_typed)]


class Seeds(Section):
    """A published seed set, in its own words."""

    id: str = Field(min_length=1)
    scheduler_rng_seed: NonNegativeInt
    sample_index_rng_seed: NonNegativeInt
    model_seed: NonNegativeInt


class Serving(Section):
    """The flags of `sut serve` with the same names."""

    max_model_len: int | None = None
    max_new_tokens: int | None = None
    tpot: float | None = None
    prefix_cache: bool | None = None  # on where the benchmark allows it


class Power(Section):
    """The rated power of a system of one node."""

    watts: PositiveFloat
    source: str = Field(pattern="^https?://")
    source_type: Literal["vendor_spec", "publication", "public_statement"] = "vendor_spec"


class ClientDefinition(BaseDefinition):
    """The keys of any submission that MLCommons' client measures. It also needs `seeds` and `min_passes`."""

    client: Path
    client_settings: Free = {}
    client_timeout: PositiveFloat = 3600
    scorer_settings: Free = {}
    serving: Serving = Serving()

    def serve_options(self) -> ServeOptions:
        flags = self.model_dump(include=set(MODEL_KEYS)) | self.hardware.model_dump()
        flags |= self.serving.model_dump(exclude_none=True)
        if flags["draft"] not in (None, "", "ngram") and flags["draft_policy"] == "auto":
            flags["draft_policy"] = "alone"  # ngram is no approved drafter
        return ServeOptions(benchmark=self.benchmark, port=0, **flags)


class CurveDefinition(ClientDefinition):
    division: Annotated[str, any_case("Standardized", "Serviced", "RDI")]
    seeds: Seeds
    target_cohort: str = Field(pattern=r"^20\d\d-(0[1-9]|1[0-2])-C[01]$")
    min_concurrency: PositiveInt = 1
    max_concurrency: PositiveInt | None = Field(default=None, le=10**6)
    concurrencies: list[Annotated[int, Field(ge=1, le=10**6)]] = []
    min_passes: int = Field(default=1, ge=1, le=10**6)
    point: Annotated[dict[str, Any], BeforeValidator(partial(_typed, verbatim=True))] = {}
    power: Power | None = None
    system_power: Path | None = None

    @model_validator(mode="after")
    def _consistent(self) -> CurveDefinition:
        has_both = {"concurrencies", "min_concurrency"} <= self.model_fields_set
        if has_both or bool(self.concurrencies) == bool(self.max_concurrency):
            raise ValueError(
                "give either max_concurrency, from which the points are planned, or concurrencies"
            )
        if self.power and self.system_power:
            raise ValueError("give either power or system_power")
        return self
