"""A round of MLPerf Inference is one YAML file: its name, its seeds and the benchmarks that it accepts."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

import user_confs
from qsl import InputError
from sut.yaml_files import Section, read_yaml

Seed = Annotated[int, Field(ge=0, lt=2**64)]


class Seeds(Section):
    qsl_rng_seed: Seed
    sample_index_rng_seed: Seed
    schedule_rng_seed: Seed


class Round(Section):
    name: str = Field(pattern=r"^v\d+\.\d+$")
    seeds: Seeds
    benchmarks: list[str]  # as the checker names them


@cache
def bundled_rounds() -> dict[str, Round]:
    """From the oldest to the newest."""
    files = sorted(Path(user_confs.__file__).with_name("rounds").glob("*.yaml"))
    return {file.stem: read_yaml(file, Round, "round") for file in files}


def load_round(name: str) -> Round:
    """A bundled round by its name, or the user's own by path."""
    bundled = bundled_rounds()
    if name in bundled:
        return bundled[name]
    if not Path(name).is_file():
        raise InputError(f"The round {name} is neither a YAML file nor one of: {', '.join(bundled)}.")
    own = read_yaml(Path(name), Round, "round")
    for known in bundled.values():  # a copied file that was only half edited
        if own.name == known.name and (
            own.seeds != known.seeds or set(own.benchmarks) - set(known.benchmarks)
        ):
            raise InputError(f"{name} is called {own.name}, but that round has other seeds or benchmarks.")
        if own.name != known.name and any(seed in known.seeds for seed in own.seeds):
            raise InputError(f"{name} has seeds of {known.name}. Each round draws its own.")
    return own
