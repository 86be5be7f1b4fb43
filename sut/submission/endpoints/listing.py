"""A bundled benchmark's endpoints.yaml, which says how MLCommons' client runs it."""

from __future__ import annotations

from qsl import InputError
from sut.submission.endpoints.definition import Free
from sut.workloads.benchmark import BUNDLED, Benchmark, load_benchmark
from sut.yaml_files import Section, read_yaml


class Engine(Section):
    flags: str = ""  # with which a server reads the model's calls and reasoning
    draft: str = ""  # the allowed one: the name of the checkpoint's own head, or a hub id
    draft_revision: str = ""  # of that hub id
    draft_flags: str = ""


class Listing(Section):
    model_name: str  # as the checker spells it, and so is `dataset`
    dataset: str
    dataset_link: str
    context: int = 0  # the most tokens of a prompt with its answer
    needs_dataset: bool = False  # the submitter gives the performance rows. The client fetches all others
    sends_template: bool = False
    averaged: list[str] = []  # the metrics whose bounds hold for their mean over the curve
    head_key: str = ""  # of config.json, in a checkpoint that has a draft head of its own
    engines: dict[str, Engine] = {}
    client: Free

    @classmethod
    def of(cls, benchmark: Benchmark) -> Listing:
        path = BUNDLED / benchmark.name / "endpoints.yaml"
        if not (path.exists() and benchmark == load_benchmark(benchmark.name)):
            names = ", ".join(sorted(each.parent.name for each in BUNDLED.glob("*/endpoints.yaml")))
            raise InputError(f"MLCommons' client takes the benchmarks {names}, and not {benchmark.name}.")
        return read_yaml(path, cls, "listing")
